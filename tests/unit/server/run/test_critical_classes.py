import pytest

from ucda.common.data.classes import ClassSet
from ucda.common.errors import UserError
from ucda.server.run.critical_classes import resolve_critical_classes


def test_defaults_apply_where_the_class_set_has_or_merges_them(camvid11):
    assert resolve_critical_classes(None, camvid11) == ["traffic sign", "person", "rider"]
    classes = ClassSet(classes=["road", "living things"], merges={"living things": ["pedestrian"]})
    assert resolve_critical_classes(None, classes) == ["living things"]


def test_given_names_replace_the_defaults_and_must_exist(camvid11):
    assert resolve_critical_classes(["Car"], camvid11) == ["car"]
    with pytest.raises(UserError, match=r"'persn' is not one of.*Did you mean 'person'"):
        resolve_critical_classes(["persn"], camvid11)
