import tomllib

from hypothesis import given
from hypothesis import strategies as st

from ucda.common.terminal import escape_text


@given(st.text(st.characters(max_codepoint=0x2100, exclude_characters='"\\\n')))
def test_escaped_text_is_valid_toml_for_the_same_string(text):
    assert tomllib.loads(f'key = "{escape_text(text)}"')["key"] == text
