import pytest
from hypothesis import given
from hypothesis import strategies as st

from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.errors import UserError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('classes = ["a", "A"]', "'a' is listed twice"),
        ('classes = ["a"]', "at least 2"),
        ('clases = ["a", "b"]', "unknown key 'clases'. Did you mean 'classes'"),
        (
            'classes = ["road", "b"]\n[merges]\nraod = ["c"]',
            "'raod' is not in `classes`. Did you mean 'road'",
        ),
        ('classes = ["a", "b"]\n[colours]\na = "pinkish"', "pinkish"),
        ("classes = [a, b]", "not valid TOML.*line 1"),
    ],
)
def test_invalid_class_file_raises_user_error(tmp_path, text, message):
    (tmp_path / "classes.toml").write_text(text)
    with pytest.raises(UserError, match=f"classes.toml.*{message}"):
        load_classes("classes.toml", tmp_path)


def test_class_file_with_bom_and_crlf_is_parsed(tmp_path):
    (tmp_path / "classes.toml").write_bytes('\ufeffclasses = [\r\n"Straße", "b "]\r\n'.encode())
    assert load_classes("classes.toml", tmp_path).classes == ("Straße", "b")


@given(
    st.dictionaries(
        st.sampled_from(["classes", "merges", "colours", "x"]), st.from_type(list[str] | int | dict[str, str])
    )
)
def test_parse_returns_class_set_or_raises_user_error_for_any_table(table):
    try:
        classes = ClassSet.parse(table, "config name")
    except UserError as error:
        assert str(error).startswith("config name: ")
    else:
        assert len(classes.build_palette()) == len(table["classes"])


def test_find_ids_matches_composed_and_decomposed_accents():
    assert ClassSet(classes=["cafe", "caf\u00e9"]).find_ids("Cafe\u0301") == [1]


@pytest.mark.parametrize(
    "names",
    [("truck 3.5t", "truck 35t"), ("<3.5t", ">3.5t"), ("lane 1-2", "lane 12"), ("कार", "कर"), ("ป่า", "ปา")],
)
def test_names_that_differ_in_meaning_do_not_match(names):
    classes = ClassSet(classes=names)
    assert [classes.find_ids(name) for name in names] == [[0], [1]]


def test_decimal_comma_and_decomposed_accents_match():
    classes = ClassSet(classes=["truck 3.5t", "piéton"])
    assert [classes.find_ids(name) for name in ("Truck_3,5 t", "PIE\u0301TON.")] == [[0], [1]]
