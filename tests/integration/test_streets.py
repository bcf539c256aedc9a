"""Scores on the real street scenes. Skipped unless shared/streets is next to the checkout."""

import pytest

import ucda
from benchmarks.fusion import score_fusion_rules
from benchmarks.tasks import list_tasks
from ucda.common.models.device import select_device

# Each source once, on the smallest test set that it was not trained on.
EXPECTED_MIOU = {
    "to-camvid": {"kitti": 44.2},
    "to-kitti": {"camvid": 41.5, "idda-town12": 38.9, "idda-town3": 31.6},
}


@pytest.mark.parametrize("task_name", EXPECTED_MIOU)
def test_source_miou_matches_the_original_libraries(streets, camvid11, task_name):
    (task,) = list_tasks(streets, task_name)
    expected_mious = EXPECTED_MIOU[task_name]
    scores = ucda.evaluate_models(
        [path for path in task.source_files if path.stem in expected_mious],
        images=task.directory / "test" / "images",
        labels=task.directory / "test" / "labels",
        encoding=task.encoding,
        classes=camvid11,
    )
    assert [score.miou for score in scores] == pytest.approx(list(expected_mious.values()), abs=0.3)


def test_cosine_fusion_has_the_highest_miou_on_camvid_and_codec_loss_is_small(streets):
    (task,) = list_tasks(streets, "to-camvid")
    miou = score_fusion_rules(task, "test", select_device(), image_stride=10)
    assert miou["cosine"] > max(miou["mean"], miou["softmax"])
    assert miou["cosine, original images and exact logits"] - miou["cosine, original images"] <= 0.2
