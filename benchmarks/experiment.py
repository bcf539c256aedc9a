"""Runs of one task that share a feature cache, and can reuse the stages of an earlier run."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

import ucda
from benchmarks.tasks import Task
from ucda.common.atomic_io import open_atomic, write_json
from ucda.common.data.classes import ClassSet, load_classes
from ucda.common.data.images import convert_to_tensor, read_image
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.pairing import pair_masks
from ucda.common.models.device import Device
from ucda.common.models.serialisation import load_model
from ucda.common.store import Store
from ucda.server.inputs.derived_run import FinetuneRequest, create_or_resume_derived_run
from ucda.server.inputs.new_run import AdaptRequest, create_or_resume_run
from ucda.server.method.confusion import ConfusionMatrix
from ucda.server.report.stored_predictions import open_cached_features
from ucda.server.run.manifest import ImageRecord
from ucda.server.run.overrides import read_overrides
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.validation import upsample_argmax
from ucda.simulation.runner import check_sources

CLASSES = load_classes("camvid11")

ReusedStages = Literal["predictions", "rounds"]
"""The owners' predictions before refinement, or every stage before distillation."""


@dataclass(frozen=True)
class Experiment:
    """Each run is a subdirectory of `directory`. A finished run is not repeated."""

    task: Task
    directory: Path
    device: Device
    classes: ClassSet = CLASSES
    is_blurred: bool = False

    def run_adaptation(
        self,
        run_name: str,
        settings: Mapping[str, Any],
        base_run: StoredRun | None = None,
        reused_stages: ReusedStages = "predictions",
        source_files: Sequence[Path] = (),
    ) -> StoredRun:
        """`reused_stages` are copied from `base_run`, so `settings` must not affect their results."""
        run_directory = self.directory / run_name
        image_directory = self.task.directory / "train" / "images"
        source_files = source_files or self.task.source_files
        overrides = read_overrides(settings)
        if not run_directory.exists():
            request = AdaptRequest(
                image_directory, self.classes, check_sources(source_files, self.classes), overrides
            )
            with create_or_resume_run(run_directory, request, self.device.kind, _skip_cost_check) as run:
                self._link_feature_cache(run)
                if base_run:
                    _copy_stages(base_run, run, reused_stages)
        ucda.run_adaptation(
            image_directory,
            classes=self.classes,
            output_directory=run_directory,
            sources=source_files,
            settings=overrides,
            blur=self.is_blurred,
            device=self.device.name,
        )
        return StoredRun.open(run_directory)

    def run_default_recipe(self, seed: int) -> StoredRun:
        """The predictions before refinement do not depend on `seed`, so those of seed 0 are reused."""
        base_directory = self.directory / "default-0"
        base_run = StoredRun.open(base_directory) if seed and base_directory.exists() else None
        return self.run_adaptation(f"default-{seed}", {"seed": seed}, base_run)

    def run_finetuning(
        self,
        run_name: str,
        parent_run: StoredRun,
        settings: Mapping[str, Any],
        labelled_ids: Sequence[int] = (),
        answers_files: Sequence[Path] = (),
    ) -> StoredRun:
        """Derive a run from `parent_run`, with the train split's masks for the images `labelled_ids`."""
        run_directory = self.directory / run_name
        label_directory = None
        encoding = None
        if labelled_ids:
            label_directory = self.directory / "masks" / run_name
            encoding = self.task.encoding
            label_directory.mkdir(parents=True, exist_ok=True)
            for image_id in labelled_ids:
                mask_name = Path(parent_run.manifest.images[image_id].name).with_suffix(".png")
                shutil.copyfile(
                    self.task.directory / "train" / "labels" / mask_name, label_directory / mask_name
                )
        overrides = read_overrides(settings)
        if not run_directory.exists():
            request = FinetuneRequest(
                parent_run.directory.path, overrides, label_directory, encoding, answers_files=answers_files
            )
            with create_or_resume_derived_run(
                run_directory, request, self.device.kind, _skip_cost_check
            ) as run:
                self._link_feature_cache(run)
        ucda.finetune_model(
            parent_run.directory.path,
            output_directory=run_directory,
            labels=list(filter(None, [label_directory, *answers_files])),
            encoding=encoding,
            settings=overrides,
            device=self.device.name,
        )
        return StoredRun.open(run_directory)

    def _link_feature_cache(self, run: StoredRun) -> None:
        """A run never evicts features from a cache behind a symlink."""
        cache_directory = self.directory / "features"
        cache_directory.mkdir(exist_ok=True)
        run.directory.features.symlink_to(cache_directory.resolve())

    def score_models(self, model_paths: Sequence[Path], split: str) -> list[ucda.Score]:
        return evaluate_on_split(model_paths, self.task, split, self.classes, self.device)

    def score_student(self, run: StoredRun, split: str, image_count: int | None = None) -> ucda.Score:
        """Like `score_models`, but the features of a frozen backbone are cached across runs.

        With a frozen backbone, `image_count` limits the score to the split's first images.
        """
        if not run.manifest.settings.student.frozen:
            return self.score_models([run.directory.path], split)[0]
        return self.score_frozen_model(run.directory.model, split, image_count)

    @torch.no_grad()
    def score_frozen_model(
        self, model_directory: Path, split: str, image_count: int | None = None
    ) -> ucda.Score:
        model = load_model(model_directory).move_to(self.device)
        mask_reader = MaskReader.create(self.task.encoding, self.classes)
        confusion = ConfusionMatrix(self.classes)
        cache = Store(self.directory / f"{split}-features" / str(model.preprocessing.longest_side))
        pairs = pair_masks(self.task.directory / split / "images", self.task.directory / split / "labels")
        for index, (image_path, mask_path) in enumerate(pairs[:image_count]):
            pixels = convert_to_tensor(read_image(image_path))[None]
            if index not in cache:
                with open_atomic(cache.get_path(index)) as file:
                    torch.save([level.bfloat16() for level in model.compute_features(pixels)], file)
            class_ids = model.predict_class_ids(pixels, features=torch.load(cache.get_path(index)))
            confusion.add(mask_reader.read(mask_path), class_ids[0])
        return ucda.Score(str(model_directory), confusion.compute_miou(), confusion.compute_iou())

    def _read_train_mask(self, record: ImageRecord) -> torch.Tensor:
        mask_path = (self.task.directory / "train" / "labels" / record.name).with_suffix(".png")
        return MaskReader.create(self.task.encoding, self.classes).read(mask_path)

    @torch.no_grad()
    def score_on_own_frames(self, run: StoredRun) -> ucda.Score:
        """Score the student against the train masks, with the features that the run has cached."""
        model = load_model(run.directory.model).move_to(self.device)
        features = open_cached_features(run, model)
        confusion = ConfusionMatrix(self.classes)
        for image_id in run.target.ids:
            levels = features.read_batch(image_id) if features else []
            class_ids = model.predict_class_ids(run.target.read_pixels(image_id)[None], features=levels)
            confusion.add(self._read_train_mask(run.manifest.images[image_id]), class_ids[0])
        return ucda.Score(str(run.directory.path), confusion.compute_miou(), confusion.compute_iou())

    def score_pseudo_labels(self, run: StoredRun, round_index: int = 0) -> ConfusionMatrix:
        """Compare a round's pseudo-labels, upsampled as a model's output is, with the train masks."""
        confusion = ConfusionMatrix(self.classes)
        store = run.directory.get_supervision_store(round_index)
        for image_id in run.target.ids:
            record = run.manifest.images[image_id]
            probabilities = run.target.read_supervision(store, image_id).compute_probabilities()
            confusion.add(self._read_train_mask(record), upsample_argmax(probabilities, record.size))
        return confusion


def evaluate_on_split(
    model_paths: Sequence[Path], task: Task, split: str, classes: ClassSet, device: Device
) -> list[ucda.Score]:
    return ucda.evaluate_models(
        model_paths,
        images=task.directory / split / "images",
        labels=task.directory / split / "labels",
        encoding=task.encoding,
        classes=classes,
        device=device.name,
    )


def list_refined_sources(run: StoredRun) -> list[Path]:
    """Return the source files of the owners' refined models, sorted by owner name."""
    return sorted(run.directory.local_owners.glob("*/*/refined/source.toml"))


def read_summary(run: StoredRun) -> ucda.Summary:
    return ucda.Summary.load(run.directory.summary_file)


def _skip_cost_check(run: StoredRun) -> None:
    """The API call that resumes `run` checks its cost."""


def _copy_stages(base_run: StoredRun, run: StoredRun, reused_stages: ReusedStages) -> None:
    """Hard-link the stored results of `reused_stages` from `base_run` into the new `run`."""
    reuses_rounds = reused_stages == "rounds"
    for store_directory in base_run.directory.path.glob("*/*"):
        kind, revision = store_directory.parts[-2:]
        # A revision that is not a number is a scale trial of the unrefined model.
        is_unrefined = kind in ("logits", "prototypes") and (revision == "0" or not revision.isdigit())
        if is_unrefined or (reuses_rounds and kind == "supervision"):
            shutil.copytree(store_directory, run.directory.path / kind / revision, copy_function=os.link)
    if reuses_rounds:
        state = base_run.state.model_dump()
        for name in ("distil", "assess the student"):
            state["stages"].pop(name, None)
        write_json(run.directory.state_file, state)
