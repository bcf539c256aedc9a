import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ucda.common.data.class_map import ClassMap, list_taught_classes
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError

CITYSCAPES = load_classes("cityscapes19")


def create_class_set(*names):
    return ClassSet(classes=names)


def get_cityscapes_names(groups):
    return [[CITYSCAPES.classes[class_id] for class_id in group] for group in groups]


def test_finer_model_classes_merge_into_one_target_class(camvid11):
    class_map = ClassMap.match_classes(CITYSCAPES, camvid11)
    assert class_map.groups == tuple((class_id,) for class_id in range(11))
    assert get_cityscapes_names(class_map.channels)[8] == ["car", "truck", "bus", "train"]


def test_merges_of_the_model_class_set_take_precedence_over_name_matches(camvid11):
    class_map = ClassMap.match_classes(camvid11, CITYSCAPES)
    assert ["car", "truck", "bus", "train"] in get_cityscapes_names(class_map.groups)


COARSE_MERGES = {
    "drivable": ("road",),
    "non-drivable": ("sidewalk", "terrain"),
    "living things": ("person", "rider"),
    "vehicles": ("car", "truck", "bus", "train", "motorcycle", "bicycle"),
    "roadside objects": ("wall", "fence", "pole", "traffic light", "traffic sign"),
    "far objects": ("building", "vegetation"),
}


def test_model_merges_do_not_chain_through_coarse_target_classes(camvid11):
    target = ClassSet(classes=(*COARSE_MERGES, "sky"), merges=COARSE_MERGES)
    class_map = ClassMap.match_classes(camvid11, target)
    assert class_map.groups == tuple((class_id,) for class_id in range(7))
    assert class_map.build_id_table()[:11].tolist() == [target.find_ids(name)[0] for name in camvid11.classes]
    description = class_map.describe_matching(camvid11, target)
    assert description.startswith("it predicts 7 of the 7 classes separately; road → drivable; ")
    assert "building, vegetation → far objects" in description


@given(assignment=st.lists(st.integers(0, 6), min_size=19, max_size=19))
def test_model_class_that_the_target_lists_is_never_grouped_with_another_listed_class(camvid11, assignment):
    merges = {"sky": (), "road": ()}
    for name, index in zip(CITYSCAPES.classes, assignment, strict=True):
        if name not in ("sky", "road"):
            merges[f"class {index}"] = (*merges.get(f"class {index}", ()), name)
    target = ClassSet(classes=tuple(merges), merges=merges)
    id_table = ClassMap.match_classes(camvid11, target).build_id_table()
    assert id_table[:11].tolist() == [target.find_ids(name)[0] for name in camvid11.classes]


def test_matching_description_names_groups_and_missing_classes(camvid11):
    description = ClassMap.match_classes(camvid11, CITYSCAPES).describe_matching(camvid11, CITYSCAPES)
    assert "6 of the 19 classes separately" in description and "building → building or wall" in description
    two_classes = create_class_set("road", "sky")
    assert "it lacks building, pole" in ClassMap.match_classes(two_classes, camvid11).describe_matching(
        two_classes, camvid11
    )


def test_classes_that_no_owner_distinguishes_are_not_taught(camvid11):
    missing_names = ["truck", "bus", "train"]
    partial_classes = create_class_set(*(name for name in CITYSCAPES.classes if name not in missing_names))
    coarse_groups = ClassMap.match_classes(camvid11, CITYSCAPES).groups
    partial_groups = ClassMap.match_classes(partial_classes, CITYSCAPES).groups
    untaught_ids = set(range(19)) - set(list_taught_classes([coarse_groups, partial_groups]))
    assert get_cityscapes_names([sorted(untaught_ids)]) == [missing_names]
    [taught_names] = get_cityscapes_names([list_taught_classes([coarse_groups])])
    assert sorted(taught_names) == sorted(camvid11.classes)


def test_classes_match_by_normalised_name_and_by_synonym():
    model_classes = create_class_set("TrafficLight", " traffic_sign", "Pavement")
    class_map = ClassMap.match_classes(model_classes, CITYSCAPES)
    assert get_cityscapes_names(class_map.groups) == [["sidewalk"], ["traffic light"], ["traffic sign"]]


def test_name_match_takes_precedence_over_synonym():
    classes = create_class_set("tree", "vegetation")
    assert ClassMap.match_classes(classes, classes).groups == ((0,), (1,))


def test_overlapping_groups_are_merged():
    model_classes = create_class_set("vehicle", "road", "bus")
    class_map = ClassMap.match_classes(model_classes, CITYSCAPES, {"vehicle": ["car", "bus"]})
    assert get_cityscapes_names(class_map.groups) == [["road"], ["car", "bus"]]
    assert class_map.channels == ((1,), (0, 2))


def test_class_id_is_void_where_an_ignored_class_has_the_highest_logit():
    model_classes = create_class_set("bonnet", "sky", "road")
    class_map = ClassMap.match_classes(model_classes, CITYSCAPES, {"bonnet": ["ignore"]})
    assert class_map.compute_class_ids(torch.eye(3)[:, None]).tolist() == [[VOID, 10, 0]]


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ({}, "class 'buildng' matches no target class. Did you mean 'building'"),
        ({"buildng": ["wal"]}, "maps 'buildng' to 'wal'.*Did you mean 'wall'"),
        ({"buildng": ["ignore"]}, "fewer than two"),
    ],
)
def test_unmatched_class_raises_user_error(mapping, message):
    with pytest.raises(UserError, match=message):
        ClassMap.match_classes(create_class_set("road", "buildng"), CITYSCAPES, mapping)


@given(names=st.permutations(CITYSCAPES.classes))
def test_merge_logits_sums_probabilities_for_any_class_order(camvid11, names):
    logits = torch.randn(19, 2, 2)
    class_map = ClassMap.match_classes(create_class_set(*names), camvid11)
    merged_probabilities = class_map.merge_logits(logits).softmax(0)
    for class_id, name in enumerate(camvid11.classes):
        channels = [names.index(member) for member in camvid11.list_members(name)]
        torch.testing.assert_close(merged_probabilities[class_id], logits.softmax(0)[channels].sum(0))
