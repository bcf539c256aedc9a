"""Training a source model on labelled data (Eq. 4), and writing its source file."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field

from ucda.api.arguments import (
    ClassesSource,
    DeviceName,
    StrPath,
    create_dataset,
    isolate_call,
    list_paths,
    resolve_classes,
    select_training_device,
)
from ucda.clients.source_file import SOURCE_FILE
from ucda.clients.train import train_supervised
from ucda.common.atomic_io import ensure_private_directory, read_versioned_json, write_json, write_toml
from ucda.common.config import Config, merge_tables
from ucda.common.data.classes import ClassSet
from ucda.common.data.images import compute_file_digest, read_stored_size
from ucda.common.data.labelled_dataset import LabelledDataset, has_digest, store_pairs
from ucda.common.errors import UserError
from ucda.common.locks import acquire_exclusive_lock
from ucda.common.models.device import DeviceClass
from ucda.common.models.model_card import write_provenance_and_card
from ucda.common.models.provenance import Provenance, describe_backbones
from ucda.common.models.serialisation import save_model
from ucda.common.models.student import Architecture
from ucda.common.progress import logger
from ucda.common.protocol.messages import derive_owner_name
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.common.training.objective import compute_class_weights
from ucda.common.training.trainer import Trainer, TrainingConfig
from ucda.server.inputs.new_run import inspect_student
from ucda.server.run.overrides import Overrides, SettingsSource, read_overrides
from ucda.server.run.recipe import Workload, resolve_settings

_JOB_FORMAT = 1


class TrainSettings(Config):
    seed: int = Field(0, ge=0, lt=2**63)
    size: int = Field(1024, ge=16, le=4096)
    """Images are reduced until their longer side is at most this."""
    budget: DeviceClass
    checkpoint_steps: int = Field(ge=1)
    balance: float = Field(0.25, ge=0, le=1)
    model: Architecture
    training: TrainingConfig


def resolve_train_settings(overrides: Overrides, workload: Workload) -> TrainSettings:
    """The defaults are those of a run's student with the same backbone, with four fifths of its steps."""
    values = overrides.values
    config_name = overrides.config_name

    def apply_run_defaults(run_overrides: Mapping[str, Any], workload: Workload) -> TrainSettings:
        run_settings = resolve_settings(run_overrides, workload, config_name)
        steps = max(1, run_settings.distil.steps * 4 // 5)
        defaults = run_settings.model_dump(include={"budget", "checkpoint_steps"}) | {
            "model": run_settings.student.model_dump(exclude={"enabled"}),
            "training": run_settings.distil.model_dump() | {"steps": steps},
        }
        return TrainSettings.parse(merge_tables(defaults, values), config_name)

    # The first pass validates the user's values, from which the second derives the other defaults.
    draft = apply_run_defaults({"recipe": "paper"}, workload)
    run_overrides = {
        "budget": draft.budget,
        "student": {"backbone": draft.model.backbone, "frozen": False} | dict(values.get("model", {})),
        "distil": draft.training.model_dump(include={"batch_size", "crop"} & set(values.get("training", ()))),
    }
    workload = inspect_student(resolve_settings(run_overrides, workload, config_name), workload)
    return apply_run_defaults(run_overrides, workload)


@isolate_call
def train_source_model(
    images: StrPath | Sequence[StrPath],
    labels: StrPath | Sequence[StrPath],
    *,
    encoding: StrPath,
    classes: ClassesSource,
    output_directory: StrPath,
    model: str | None = None,
    settings: SettingsSource = None,
    device: DeviceName = "auto",
) -> Path:
    """Train a source model on labelled images, and return its source file. The same call again resumes.

    Args:
        images: One or several directories of images.
        labels: A directory of masks for each of those.
        encoding: What the masks' values mean: a data set's name or a class file.
        classes: The name of a class set, a class file, or a list of class names.
        output_directory: Gets source.toml, model/ and settings.toml.
        model: The backbone, which takes precedence over `settings`. The default is "resnet18".
        settings: A mapping shaped like the config file of `ucda train`, or the path of that file.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    image_directories = list_paths(images)
    label_directories = list_paths(labels)
    if not image_directories or len(image_directories) != len(label_directories):
        raise UserError(
            f"Got {len(image_directories)} image and {len(label_directories)} label directories. "
            "Give one --labels for each --images."
        )
    datasets = [
        create_dataset(*pair, encoding) for pair in zip(image_directories, label_directories, strict=True)
    ]
    overrides = read_overrides(settings, model=None if model is None else {"backbone": model})
    class_set = resolve_classes(classes)
    selected_device = select_training_device(device)
    draft = resolve_train_settings(overrides, Workload(selected_device.kind))
    directory = Path(output_directory)
    job = _TrainingDirectory(directory / ".ucda-training")
    if directory.exists() and (directory.is_file() or (any(directory.iterdir()) and not job.path.exists())):
        raise UserError(f"{directory}: is not empty. Give a new or empty directory.")
    ensure_private_directory(job.path)  # it holds copies of the images
    lock_message = f"{directory}: another ucda is training here. Wait for it, or stop it."
    with acquire_exclusive_lock(job.path / "lock", lock_message):
        cell_counts, workload = job.create_or_resume(
            datasets, class_set, overrides, draft, selected_device.kind
        )
        resolved = resolve_train_settings(overrides, workload)
        taught_class_ids = [class_id for class_id, count in enumerate(cell_counts) if count]
        if absent_names := [
            name for name, count in zip(class_set.classes, cell_counts, strict=True) if not count
        ]:
            logger.warning(
                f"No mask holds these classes, so the model will not predict them: {', '.join(absent_names)}."
            )
        if len(taught_class_ids) < 2:
            shutil.rmtree(job.path)
            raise UserError("The masks hold only one class. Check --encoding and --classes.")
        longest_side = max(map(max, workload.frame_sizes))
        network = resolved.model.create_model(class_set, taught_class_ids, longest_side, resolved.seed)
        train_supervised(
            Trainer(network, resolved.training, selected_device),
            CropDataset(job.images, job.labels, len(class_set), resolved.training, resolved.seed),
            compute_class_weights([count / sum(cell_counts) for count in cell_counts], resolved.balance),
            job.path / "checkpoint.pt",
            resolved.checkpoint_steps,
        )
        save_model(network, resolved.model, directory / "model")
        provenance = Provenance.describe_model(network, describe_backbones(resolved.model))
        provenance.labelled_count = len(job.labels.list_ids())
        write_provenance_and_card(provenance, directory / "model")
        write_toml(directory / "settings.toml", resolved.model_dump(exclude_none=True))
        name = derive_owner_name(directory.resolve().name) or "source"
        write_toml(directory / SOURCE_FILE, {"name": name, "model": {"loader": "ucda", "weights": "model"}})
        shutil.rmtree(job.path)
    return directory / SOURCE_FILE


class _TrainingDirectory:
    """The files of an unfinished training: its images, labels and checkpoint, and a record of its inputs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.images = Store(path / "images")
        self.labels = Store(path / "labels")

    def create_or_resume(
        self,
        datasets: Sequence[LabelledDataset],
        classes: ClassSet,
        overrides: Overrides,
        draft: TrainSettings,
        device_class: DeviceClass,
    ) -> tuple[list[int], Workload]:
        """Store the data, or check that it is unchanged. Return each class's cell count, and the workload."""
        job_file = self.path / "job.json"
        inputs: dict[str, Any] = {"classes": classes.model_dump(mode="json"), "choices": overrides.values}
        if draft.model.weights:
            weights_digest = compute_file_digest(Path(draft.model.weights))
            inputs["choices"] = merge_tables(overrides.values, {"model": {"weights": weights_digest}})
        if not job_file.exists():
            for store in (self.images, self.labels):
                shutil.rmtree(store.directory, ignore_errors=True)
            cell_counts = store_pairs(datasets, classes, draft.size, self.images, self.labels).tolist()
            digests = [dataset.compute_digest() for dataset in datasets]
            record = {"format": _JOB_FORMAT, "data": digests, "cells": cell_counts, "device": device_class}
            write_json(job_file, record | inputs)
        stored = read_versioned_json(job_file, _JOB_FORMAT)
        if "device" not in stored:  # ucda 0.1.0 stored no device, and the weights' path
            inputs["choices"] = overrides.values
        changes = [
            name
            for name, key in (("classes", "classes"), ("settings", "choices"))
            if inputs[key] != stored[key]
        ]
        if len(datasets) != len(stored["data"]) or not all(map(has_digest, datasets, stored["data"])):
            changes.insert(0, "data")
        if changes:
            raise UserError(
                f"{self.path.parent}: holds a training with other {changes[0]}. "
                "Give the same, or use another output directory (--out)."
            )
        frame_sizes = [
            read_stored_size(self.images.get_path(image_id)) for image_id in self.images.list_ids()
        ]
        # The defaults remain those of the first device.
        return stored["cells"], Workload(stored.get("device", device_class), frame_sizes)
