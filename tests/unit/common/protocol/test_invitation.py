import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucda.common.errors import UserError
from ucda.common.protocol.invitation import Address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("FL.example.org", "fl.example.org:443"),
        (" https://fl.example.org:8443/ ", "fl.example.org:8443"),
        ("[::1]:9", "[::1]:9"),
    ],
)
def test_valid_address_is_normalised(text, expected):
    assert str(Address.parse(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "http://a:1", "a:0", "a:99999", "a:b", "a b", "a;b:1", "u@a", "a/b", "::1"]
)
def test_invalid_address_is_rejected(text):
    with pytest.raises(UserError, match="not an address"):
        Address.parse(text)


@given(st.text("ab1.:[]/@% ;\n", max_size=12))
def test_parsed_address_round_trips_and_contains_no_config_delimiter(text):
    try:
        address = Address.parse(text)
    except UserError:
        return
    assert Address.parse(str(address)) == address
    assert not set(str(address)) & set(" ;\n/")
