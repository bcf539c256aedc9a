"""Estimating a run's time, disk use and traffic before it starts."""

import shutil
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import prod
from statistics import median_low

import torch
from rich.filesize import decimal

from ucda.common.data.grid import STRIDE, Size, compute_working_size
from ucda.common.errors import UserError
from ucda.common.models.device import Device
from ucda.common.models.segmenter import Segmenter
from ucda.common.models.serialisation import load_model
from ucda.common.models.student import Architecture
from ucda.common.progress import logger
from ucda.common.training.trainer import TrainingConfig
from ucda.server.run.manifest import Parent
from ucda.server.run.stored_run import StoredRun
from ucda.server.stages.denoise_labels import list_denoising_sample
from ucda.server.stages.feature_cache import FeatureCache, FeatureCacheConfig
from ucda.server.stages.learn_answers import build_answers_config
from ucda.server.stages.model_factory import create_guide, create_student

# Per value, which is one class in one cell, as measured on street scenes.
_LOGIT_BYTES = 0.31
_SUPERVISION_BYTES = 0.1
_FUSION_SECONDS = 4e-8
_DENOISING_SECONDS = 2.5e-8

_FORWARD_PASSES_PER_STEP = 3
# The disk that a model takes with its optimiser state and checkpoints, in copies of its weights.
_OWNER_WEIGHT_COPIES = 6
_STUDENT_WEIGHT_COPIES = 7
_ASSUMED_REMOTE_MODEL = Architecture(backbone="resnet18", pretrained=False)


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    disk_bytes: float = 0
    traffic_bytes: float = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(
            self.seconds + other.seconds,
            self.disk_bytes + other.disk_bytes,
            self.traffic_bytes + other.traffic_bytes,
        )


def check_cost_estimate(run: StoredRun, device: Device, local_sources: Iterable[Segmenter] = ()) -> Cost:
    """Time the run's models briefly, and log the expected cost. Raises UserError if the disk is too small."""
    path = run.directory.path
    parent = run.manifest.parent
    estimator = _CostEstimator(run, device)
    stored_bytes = sum(file.stat().st_size for file in path.rglob("*.bin"))
    cost = Cost(disk_bytes=stored_bytes)
    cost += estimator.estimate_derived_run(parent) if parent else estimator.estimate_first_run(local_sources)
    free_bytes = shutil.disk_usage(path).free + stored_bytes
    allowed_bytes = int(run.manifest.settings.disk_gb * 10**9)
    disk_size = decimal(int(cost.disk_bytes))
    if cost.disk_bytes > min(free_bytes, allowed_bytes):
        if free_bytes < allowed_bytes:
            problem = f"{decimal(free_bytes)} is free. Free some disk space"
        else:
            problem = f"{decimal(allowed_bytes)} is allowed. Raise disk_gb"
        alternative = "" if parent else ", or lower --max-images, --size or guide.cache_gb"
        raise UserError(f"{path}: the run needs about {disk_size} of disk, and {problem}{alternative}.")
    assumption = ", if each owner is as fast as a ResNet-18 is here" if run.manifest.federation else ""
    traffic = f", {decimal(int(cost.traffic_bytes))} of traffic" if cost.traffic_bytes else ""
    logger.info(
        f"Expect about {disk_size} of disk{traffic} and {_format_duration(cost.seconds)}{assumption}."
    )
    _report_reduced_frames(run)
    return cost


def _report_reduced_frames(run: StoredRun) -> None:
    """Small objects vanish from frames that are reduced, so the user is told before the run starts."""
    manifest = run.manifest
    settings = manifest.settings
    if manifest.parent:
        return
    original_side = median_low(max(record.original or record.size) for record in manifest.images)
    limits = {"--size": settings.size}
    if settings.guide.enabled or settings.student.frozen:
        limits["guide.longest_side"] = settings.guide.longest_side
    if names := [name for name, side in limits.items() if side < original_side]:
        logger.warning(
            f"The student sees these frames reduced from {original_side} to {min(limits.values())} pixels, "
            f"and may miss small objects. To keep their scale, raise {' and '.join(names)}."
        )


def _format_duration(seconds: float) -> str:
    return f"{max(1, seconds / 60):.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def _count_weight_bytes(model: Segmenter) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)


class _CostEstimator:
    def __init__(self, run: StoredRun, device: Device) -> None:
        self._run = run
        self._manifest = run.manifest
        self._settings = run.manifest.settings
        self._target = run.target
        self._device = device
        self._frame_size = median_low(run.manifest.sent_sizes)
        self._cache_config = FeatureCacheConfig.create(run.directory, self._settings.guide, device)

    def estimate_first_run(self, local_sources: Iterable[Segmenter]) -> Cost:
        manifest = self._manifest
        settings = self._settings
        image_ids = self._target.ids
        owner_count = len(manifest.owners)
        value_count = len(manifest.classes) * sum(map(prod, map(self._target.get_grid_size, image_ids)))
        pass_count = settings.rounds + 1.0
        pass_count += len(manifest.sample_view_scales) * len(self._target.sample_ids) / len(image_ids)
        logit_count = owner_count * value_count * pass_count
        bytes_per_owner = int(_SUPERVISION_BYTES * value_count * settings.rounds)
        for image_set in self._run.image_sets:
            bytes_per_owner += sum(map(image_set.images.get_byte_count, image_set.ids))
        cost = Cost(
            _FUSION_SECONDS * logit_count,
            _LOGIT_BYTES * logit_count + _SUPERVISION_BYTES * value_count * (settings.rounds + 1),
            _LOGIT_BYTES * logit_count + owner_count * bytes_per_owner,
        )

        if manifest.anonymiser:
            cost += Cost(disk_bytes=bytes_per_owner)
        if manifest.federation:  # remote owners work in parallel, and use their own disks
            cost += Cost(
                self._estimate_owner(_ASSUMED_REMOTE_MODEL.create_model(manifest.classes, [0], None)).seconds
            )
        else:
            costs = (
                self._estimate_owner(model) + Cost(disk_bytes=bytes_per_owner) for model in local_sources
            )
            total = sum(costs, Cost())
            cost += Cost(
                total.seconds / min(owner_count, len(self._device.list_replicas())), total.disk_bytes
            )

        if settings.guide.enabled:
            guide = create_guide(manifest, self._run.directory.path)
            sample_count = len(list_denoising_sample(self._target))
            read_count = (settings.guide.passes + 1) * sample_count + len(image_ids)
            denoised_value_count = settings.guide.passes * value_count * sample_count / len(image_ids)
            cost += self._estimate_caching(guide, settings.guide.architecture, image_ids)
            cost += self._estimate_cache_misses(guide, image_ids, read_count)
            cost += Cost(_DENOISING_SECONDS * denoised_value_count)

        if settings.student.enabled:
            first_settings = manifest.teacher_manifest.settings
            architecture = first_settings.student
            student = create_student(manifest.teacher_manifest, self._run.directory.path, [0])
            training_cost = self._estimate_training(student, architecture, first_settings.distil)
            cost += training_cost
            if not (settings.guide.enabled and settings.guide.shares_features_with(architecture)):
                cost += self._estimate_caching(student, architecture, image_ids)
            if spare_ids := manifest.student_ids[len(image_ids) :]:
                cost += self._estimate_inference(student, spare_ids)
                cost += self._estimate_caching(student, architecture, manifest.student_ids, image_ids)
            if settings.teacher or spare_ids:
                cost += self._estimate_final_student() if settings.teacher else training_cost
        return cost

    def estimate_derived_run(self, parent: Parent) -> Cost:
        settings = self._settings
        student_ids = self._manifest.student_ids
        model = load_model(self._run.directory.inputs.parent_model)
        cost = Cost()
        if parent.learns:
            architecture = parent.architecture.model_copy(update={"adapters": settings.labels.adapters})
            # A step has four branches.
            config = settings.tune.model_copy(update={"batch_size": 4 * settings.tune.batch_size})
            cost += self._estimate_caching(model, architecture, self._target.ids)
            cost += self._estimate_training(model, architecture, config)
        if parent.learns_answers:
            cost += self._estimate_training(model, parent.architecture, build_answers_config(settings.tune))
            if not parent.learns:
                cost += self._estimate_caching(model, parent.architecture, self._target.ids)
        if parent.distils:
            cost += self._estimate_inference(model, student_ids) + self._estimate_final_student()
        return cost

    def _estimate_final_student(self) -> Cost:
        """Estimate the student that learns from another one's pseudo-labels."""
        settings = self._settings
        student_ids = self._manifest.student_ids
        student = create_student(self._manifest, self._run.directory.path, [0])
        cost = self._estimate_caching(student, settings.student, student_ids)
        if settings.student.context:
            cost += self._estimate_inference(student, student_ids)
        return cost + self._estimate_training(student, settings.student, settings.distil)

    def _estimate_owner(self, model: Segmenter) -> Cost:
        settings = self._settings
        scales = self._manifest.sample_view_scales
        pass_count = sum(view.scale**2 for view in settings.fusion.views) * (settings.rounds + 1)
        pixel_count = pass_count * self._count_pixels(self._target.ids)
        pixel_count += settings.rounds * self._count_training_pixels(settings.refine)
        pixel_count += sum(scale**2 for scale in scales) * self._count_pixels(self._target.sample_ids)
        disk_bytes = _OWNER_WEIGHT_COPIES * _count_weight_bytes(model) if settings.rounds else 0
        return Cost(self._measure_seconds_per_pixel(model) * pixel_count, disk_bytes)

    def _create_cache(self, model: Segmenter, image_ids: range) -> FeatureCache:
        frame_sizes = self._target.list_sizes(image_ids)
        return FeatureCache(self._cache_config, self._target.images, frame_sizes, lambda: model)

    def _estimate_caching(
        self,
        model: Segmenter,
        architecture: Architecture,
        image_ids: range,
        replaced_ids: range | None = None,
    ) -> Cost:
        """Estimate filling the feature cache for `image_ids`, beyond the cache for `replaced_ids`."""
        if not architecture.has_cacheable_features:
            return Cost()
        cache = self._create_cache(model, image_ids)
        replaced_count = len(self._create_cache(model, replaced_ids).cached_ids) if replaced_ids else 0
        new_ids = cache.cached_ids[replaced_count:]
        if not new_ids or cache.reader.is_cached(new_ids[-1]):
            return Cost(disk_bytes=cache.count_bytes(new_ids))
        return Cost(self._estimate_inference(model, new_ids).seconds, cache.count_bytes(new_ids))

    def _estimate_cache_misses(self, model: Segmenter, image_ids: range, read_count: int) -> Cost:
        """The backbone runs again for each read of an image whose features exceed `guide.cache_gb`."""
        miss_rate = 1 - len(self._create_cache(model, image_ids).cached_ids) / len(image_ids)
        if not miss_rate:
            return Cost()
        return Cost(miss_rate * read_count * self._estimate_inference(model, image_ids[:1]).seconds)

    def _estimate_inference(self, model: Segmenter, image_ids: range) -> Cost:
        frame = torch.zeros(1, 3, *self._frame_size, dtype=torch.uint8)
        model.move_to(self._device).eval()
        seconds = self._measure_seconds(lambda: model.compute_grid_logits(frame))
        value_count = len(self._manifest.classes) * self._count_pixels(image_ids) / STRIDE**2
        return Cost(seconds * len(image_ids), _SUPERVISION_BYTES * value_count)

    def _estimate_training(
        self, model: Segmenter, architecture: Architecture, config: TrainingConfig
    ) -> Cost:
        student_ids = self._manifest.student_ids
        is_head_only = (
            architecture.has_cacheable_features and self._create_cache(model, student_ids).use_cached_features
        )
        skips_vit = is_head_only or bool(architecture.context)
        seconds = self._measure_seconds_per_pixel(model, skips_vit) * self._count_training_pixels(config)
        cost = Cost(seconds, _STUDENT_WEIGHT_COPIES * _count_weight_bytes(model))
        if is_head_only:
            cost += self._estimate_cache_misses(model, student_ids, config.steps * config.batch_size)
        return cost

    def _count_pixels(self, image_ids: range) -> int:
        return sum(map(prod, self._target.list_sizes(image_ids)))

    def _count_training_pixels(self, config: TrainingConfig) -> int:
        """Return the number of forward-pass pixels that cost as much as the training."""
        crop_pixels = prod(map(min, config.crop, self._frame_size))
        return _FORWARD_PASSES_PER_STEP * config.steps * config.batch_size * crop_pixels

    @torch.no_grad()
    def _measure_seconds_per_pixel(self, model: Segmenter, is_head_only: bool = False) -> float:
        """Time a forward pass over a batch of crops."""
        frame_size: Size = self._frame_size
        if is_head_only:
            frame_size = compute_working_size(frame_size, self._cache_config.longest_side)
        batch_size = 8 if self._device.is_cuda else 2
        crop_size = map(min, self._settings.refine.crop, frame_size)
        crops = torch.zeros(batch_size, 3, *crop_size, dtype=torch.uint8)
        model.move_to(self._device).eval()
        levels = model.compute_features(crops[:1]) if is_head_only else []
        features = [level.repeat(batch_size, 1, 1, 1) for level in levels]
        seconds = self._measure_seconds(
            lambda: model.compute_grid_logits(crops, None if is_head_only else frame_size, features=features)
        )
        return seconds / crops[:, 0].numel()

    @torch.no_grad()
    def _measure_seconds(self, run_forward: Callable[[], torch.Tensor]) -> float:
        """Time a second call, since the first prepares kernels. On a CPU, a slow first call is enough."""
        for _ in range(2):
            start_time = time.perf_counter()
            run_forward().cpu()
            seconds = time.perf_counter() - start_time
            if seconds > 2 and not self._device.is_cuda:
                break
        return seconds
