"""`train_source_model` on synthetic scenes in the layouts of the public data sets."""

from contextlib import suppress

import pytest

import ucda
from tests.support.constants import STUDENT_WEIGHTS
from tests.support.dataset_layouts import CITYSCAPES, write_dataset
from tests.support.interruption import interrupt_after_each_checkpoint
from ucda.api import train as train_api
from ucda.common.errors import UserError
from ucda.server.run.overrides import read_overrides
from ucda.server.run.recipe import Workload

SETTINGS = {
    "checkpoint_steps": 20,
    "model": {"backbone": "test_resnet", "pretrained": False, "width": 16},
    "training": {"steps": 40, "batch_size": 4, "crop": [96, 64], "backbone_lr": 0.01, "head_lr": 0.02},
}


def train_on_datasets(datasets, output_directory):
    return ucda.train_source_model(
        [dataset.images for dataset in datasets],
        [dataset.labels for dataset in datasets],
        encoding=datasets[0].encoding,
        classes=CITYSCAPES,
        output_directory=output_directory,
        settings=SETTINGS,
    )


def test_training_converges_resumes_and_is_scored_under_each_protocol(tmp_path, monkeypatch):
    datasets = [write_dataset(tmp_path / name, "synthia", 4)[0] for name in ("first", "second")]
    test_set, _ = write_dataset(tmp_path, "cityscapes", 4)
    source_file = train_on_datasets(datasets, tmp_path / "my model")
    ious_by_class_count = {}
    for class_count in (19, 16, 13):
        score = ucda.evaluate_model(
            source_file,
            images=test_set.images,
            labels=test_set.labels,
            encoding="cityscapes",
            classes=f"cityscapes{class_count}",
        )
        assert len(score.iou) == class_count
        assert min(score.iou["road"], score.iou["sky"]) > 50
        assert score.iou["bus"] is None
        ious_by_class_count[class_count] = score.iou
    assert ious_by_class_count[13].items() < ious_by_class_count[16].items()

    interrupt_after_each_checkpoint(monkeypatch)
    resumed_directory = tmp_path / "resumed"
    for attempt in range(3):
        with suppress(KeyboardInterrupt):
            train_on_datasets(datasets, resumed_directory)
        if attempt == 0:
            with pytest.raises(UserError, match="other data"):
                train_on_datasets(datasets[:1], resumed_directory)
    expected_weights = (source_file.parent / STUDENT_WEIGHTS).read_bytes()
    assert (resumed_directory / STUDENT_WEIGHTS).read_bytes() == expected_weights
    with pytest.raises(UserError, match="is not empty"):
        train_on_datasets(datasets, resumed_directory)


def test_default_source_model_is_an_unfrozen_resnet18(monkeypatch):
    # `inspect_student` would download the pretrained backbone.
    monkeypatch.setattr(train_api, "inspect_student", lambda _, workload: workload)
    architecture = train_api.resolve_train_settings(read_overrides({}), Workload("cpu-bfloat16")).model
    assert (architecture.backbone, architecture.frozen) == ("resnet18", False)
