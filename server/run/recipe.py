"""The recipes, which derive a run's default settings from its data and hardware."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import ceil, prod, sqrt
from statistics import median_low
from typing import Any

from ucda.common.config import match_choice, merge_tables
from ucda.common.data.grid import TOKEN_PIXELS, Size, compute_working_size
from ucda.common.models.device import DeviceClass
from ucda.common.models.student import DEFAULT_CONTEXT_STRIDE, Architecture
from ucda.server.method.settings import DEFAULT_VIT
from ucda.server.run.hardware_profiles import HARDWARE_PROFILES
from ucda.server.run.settings import Settings, TeacherSettings


@dataclass(frozen=True)
class Workload:
    """The properties of the hardware, the data and the model that the default settings depend on."""

    device: DeviceClass
    frame_sizes: Sequence[Size] = ((1024, 1024),)
    """The (height, width) of each frame that is sent to owners, at the working size."""
    spare_count: int = 0
    """The number of frames in excess of `max_images`."""
    requires_low_lr: bool = False
    """Whether the backbone is pretrained and lacks batch normalisation, so that a high learning rate
    would destroy its pretrained features."""
    is_plain_transformer: bool = False
    labelled_count: int = 0
    finetuned_architecture: Architecture | None = None
    """The architecture of the model that is fine-tuned on the labels."""
    is_continuation: bool = False
    """Whether the student starts from an earlier run's."""


_DISTIL_BATCH_SIZE = 8
_DISTIL_EPOCHS = 60
_REFINE_BATCH_SIZE = 4
_HEAD_BATCH_SIZE = 16
_HEAD_EPOCHS = 20
_MIN_CNN_PIXELS = 170_000
_CONTINUATION_STEP_FRACTION = 0.4

REALTIME = "realtime"
"""As `student.backbone`, it selects the real-time architecture and its training."""
_REALTIME_BACKBONE = "mobilenetv3_large_100.ra_in1k"
_MAX_CONTEXT_TOKENS = 600


def resolve_settings(overrides: Mapping[str, Any], workload: Workload, config_name: object) -> Settings:
    """Return the recipe's settings for `workload`, with the user's `overrides` applied.

    `config_name` identifies the source of the overrides in error messages.
    """
    match overrides.get("student"):
        case {"backbone": str(name)} if match_choice(name, [REALTIME]) == REALTIME:
            return _resolve_realtime_settings(overrides, workload, config_name)
    # The first pass validates the user's values, from which the second derives the other defaults.
    defaults = _build_paper_defaults(workload, {}) | _build_finetune_defaults(workload, {})
    draft = Settings.parse(merge_tables(defaults, overrides), config_name)
    validated_overrides = {
        table: getattr(draft, table).model_dump(include=set(overrides.get(table, ())))
        for table in ("refine", "distil", "tune", "guide")
    }
    defaults = _build_paper_defaults(workload, validated_overrides)
    defaults |= _build_finetune_defaults(workload, validated_overrides)
    settings = Settings.parse(merge_tables(defaults, overrides), config_name)
    if settings.budget != workload.device:
        return resolve_settings(overrides, replace(workload, device=settings.budget), config_name)
    if settings.recipe == "paper":
        return settings
    defaults = merge_tables(
        defaults, _build_default_recipe(workload, settings, overrides, validated_overrides)
    )
    return Settings.parse(merge_tables(defaults, overrides), config_name)


def _resolve_realtime_settings(
    overrides: Mapping[str, Any], workload: Workload, config_name: object
) -> Settings:
    """[student] and [distil] describe the real-time student, and [teacher] the recipe's usual one."""
    teacher_overrides = {
        key: value for key, value in overrides.items() if key not in ("student", "distil", "teacher")
    }
    if "pretrained" in overrides["student"]:
        teacher_overrides["student"] = {"pretrained": overrides["student"]["pretrained"]}
    if isinstance(overrides.get("teacher"), Mapping):
        teacher_overrides = merge_tables(teacher_overrides, overrides["teacher"])
    base = resolve_settings(teacher_overrides, workload, config_name)
    profile = HARDWARE_PROFILES[base.budget]
    frame_size = compute_working_size(median_low(workload.frame_sizes), base.guide.longest_side)
    context_stride = max(DEFAULT_CONTEXT_STRIDE, ceil(sqrt(prod(frame_size) / _MAX_CONTEXT_TOKENS)))
    distil = {"optimiser": "adamw", "backbone_lr": 2e-3, "head_lr": 4e-3, "weight_decay": 0.05, "jitter": 0.3}
    distil |= {
        "steps": _limit_steps(workload, profile.max_realtime_steps),
        "batch_size": _DISTIL_BATCH_SIZE,
        "crop": profile.realtime_crop,
    }
    defaults = base.model_dump() | {
        "student": {"context": DEFAULT_VIT, "context_stride": context_stride},
        "distil": distil,
        "balance": 0.25,
        "rare_class_sampling": base.rare_class_sampling or 0.5,
    }
    if not workload.finetuned_architecture:  # a derived run's teacher is its parent's model
        defaults["teacher"] = base.model_dump(include=set(TeacherSettings.model_fields))
    values = merge_tables(
        defaults, {key: overrides[key] for key in ("student", "distil", "balance") if key in overrides}
    )
    return Settings.parse(merge_tables(values, {"student": {"backbone": _REALTIME_BACKBONE}}), config_name)


def _compute_schedule(
    workload: Workload, epochs: float, batch_size: int, max_steps: int, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `steps`, `batch_size` and `crop` that make `epochs` passes over the frames' pixels.

    A batch size or crop in `overrides` takes precedence. Steps are clamped to [max_steps // 8, max_steps].
    """
    batch_size = overrides.get("batch_size", batch_size)
    crop = overrides.get("crop", HARDWARE_PROFILES[workload.device].crop)
    steps = ceil(epochs * sum(map(prod, workload.frame_sizes)) / (batch_size * prod(crop)))
    max_steps = _limit_steps(workload, max_steps)
    return {"steps": min(max_steps, max(steps, max_steps // 8)), "batch_size": batch_size, "crop": crop}


def _limit_steps(workload: Workload, max_steps: int) -> int:
    return round(_CONTINUATION_STEP_FRACTION * max_steps) if workload.is_continuation else max_steps


def _compute_longest_side(frame_size: Size, token_count: float) -> int:
    """Return the longer side of a frame of this aspect ratio that has `token_count` tokens."""
    return round(TOKEN_PIXELS * sqrt(token_count * max(frame_size) / min(frame_size)))


def _build_guide_resolution(
    workload: Workload, frame_count: int, overrides: Mapping[str, Any]
) -> dict[str, int]:
    """Return the guide's `longest_side` and `tiles`: the frames' own scale, if `frame_count` allows it."""
    profile = HARDWARE_PROFILES[workload.device]
    frame_size = median_low(workload.frame_sizes)
    # The margin keeps frames that are slightly larger than the median at their own scale too.
    affordable_count = min(1.05 * prod(frame_size) / TOKEN_PIXELS**2, profile.total_tokens / frame_count)
    longest_side = _compute_longest_side(frame_size, max(profile.tokens_per_frame, affordable_count))
    longest_side = overrides.get("longest_side", longest_side)
    token_count = prod(compute_working_size(frame_size, longest_side)) / TOKEN_PIXELS**2
    tiles = overrides.get("tiles", ceil(sqrt(token_count / profile.tokens_per_tile) - 0.1))
    return {"longest_side": longest_side, "tiles": max(1, tiles)}


def _build_paper_defaults(workload: Workload, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paper recipe's values for the settings that have no default in `Settings`."""
    profile = HARDWARE_PROFILES[workload.device]
    frame_size = median_low(workload.frame_sizes)
    refine = {"optimiser": "sgd", "backbone_lr": 2.5e-4, "head_lr": 2.5e-3, "weight_decay": 5e-4}
    refine |= _compute_schedule(
        workload, 5, profile.refine_batch_size, profile.max_refine_steps, overrides.get("refine", {})
    )
    refine["freeze_batch_norm"] = True
    backbone_lr = 5e-5 if workload.requires_low_lr else 1e-3
    distil = {"optimiser": "adamw", "backbone_lr": backbone_lr, "head_lr": 3e-3, "weight_decay": 0.01}
    distil |= _compute_schedule(
        workload, _DISTIL_EPOCHS, _DISTIL_BATCH_SIZE, profile.max_distil_steps, overrides.get("distil", {})
    )
    return {
        "budget": workload.device,
        "checkpoint_steps": profile.checkpoint_steps,
        "guide": {"longest_side": _compute_longest_side(frame_size, profile.tokens_per_frame)},
        "refine": refine,
        "distil": distil,
    }


def _build_finetune_defaults(workload: Workload, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the `tune` and `labels` tables, which both recipes share."""
    profile = HARDWARE_PROFILES[workload.device]
    is_frozen = not workload.finetuned_architecture or workload.finetuned_architecture.frozen
    steps = min(profile.max_distil_steps, profile.max_distil_steps * (208 + workload.labelled_count) // 400)
    steps = overrides.get("tune", {}).get("steps", steps)
    tune = {"optimiser": "adamw", "backbone_lr": 3e-4 if is_frozen else 5e-5, "head_lr": 2e-3, "jitter": 0.3}
    tune |= {"steps": steps, "batch_size": 2, "crop": profile.crop, "weight_decay": 0.01}
    # Adapters prevent feature caching, and training without the cache is too slow on a CPU.
    adapter_rank = 16 if workload.device == "cuda" else 0
    labelled_only_fraction = _compute_opening(workload, 0.7)
    return {
        "tune": tune | {"freeze_batch_norm": True},
        "labels": {"adapters": adapter_rank, "opening": labelled_only_fraction, "ema": _compute_ema(steps)},
    }


def _compute_ema(step_count: int) -> float:
    return round(min(0.999, max(0, 1 - 5 / step_count)), 4)


def _build_head_finetune_defaults(workload: Workload, tune_overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default recipe's `tune` and `labels` values for a head that trains on cached features."""
    profile = HARDWARE_PROFILES[workload.device]
    steps = tune_overrides.get("steps", profile.max_head_steps * 3 // 4)
    return {
        "tune": {
            "steps": steps,
            "crop": profile.head_crop,
            "batch_size": _HEAD_BATCH_SIZE // 2,
            "head_lr": 5e-3,
        },
        "labels": {"opening": _compute_opening(workload, 0.5), "ema": _compute_ema(steps)},
    }


def _compute_opening(workload: Workload, max_fraction: float) -> float:
    return round(min(max_fraction, max(0.3, (workload.labelled_count - 3) / 30)), 2)


def _build_default_recipe(
    workload: Workload,
    paper_settings: Settings,
    overrides: Mapping[str, Any],
    validated_overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the default recipe's differences from `paper_settings`, which already include `overrides`."""
    profile = HARDWARE_PROFILES[workload.device]
    student = paper_settings.student
    student_overrides = overrides.get("student", {})
    # A user who disables the student's download does not expect the guide's download either.
    is_offline = not student.pretrained and not student.weights
    backbone = student.backbone if "backbone" in student_overrides or is_offline else DEFAULT_VIT
    guide: dict[str, Any] = {
        "enabled": validated_overrides["guide"].get("enabled", not is_offline or "guide" in overrides)
    }
    if backbone == paper_settings.guide.backbone:
        guide["weights"] = student.weights
    is_frozen = student_overrides.get("frozen", workload.is_plain_transformer and not is_offline)
    refine = {"optimiser": "adamw", "backbone_lr": 3e-4, "head_lr": 1e-3, "weight_decay": 0.01, "jitter": 0.3}
    refine |= _compute_schedule(
        workload, 4, _REFINE_BATCH_SIZE, profile.max_refine_steps, validated_overrides["refine"]
    )
    student_images = (
        paper_settings.student_images if "student_images" in overrides else profile.student_images
    )
    frame_count = len(workload.frame_sizes)
    student_frame_count = max(frame_count, min(frame_count + workload.spare_count, student_images))
    guide |= _build_guide_resolution(workload, student_frame_count, validated_overrides["guide"])
    dataset_growth = student_frame_count / frame_count
    if is_frozen:
        distil = _compute_schedule(
            workload,
            dataset_growth * _HEAD_EPOCHS,
            _HEAD_BATCH_SIZE,
            profile.max_head_steps,
            {"crop": profile.head_crop} | validated_overrides["distil"],
        )
    else:
        distil = _compute_schedule(
            workload,
            dataset_growth * _DISTIL_EPOCHS,
            _DISTIL_BATCH_SIZE,
            profile.max_distil_steps,
            validated_overrides["distil"],
        )
    # A CNN's coarse feature maps miss thin objects in small frames. A smaller crop offsets the zoom's cost.
    required_zoom = sqrt(_MIN_CNN_PIXELS / prod(median_low(workload.frame_sizes)))
    zoom = 1 if is_frozen or is_offline else round(min(1.5, max(1, required_zoom)), 1)
    zoom = student.zoom if "zoom" in student_overrides else zoom
    crop = [int(side / zoom / TOKEN_PIXELS) * TOKEN_PIXELS for side in profile.crop]
    finetuned = workload.finetuned_architecture
    finetune = {}
    if (finetuned.frozen if finetuned else is_frozen) and not paper_settings.labels.adapters:
        finetune = _build_head_finetune_defaults(workload, validated_overrides["tune"])
    return {
        "size": 2048,
        "fusion": {
            "rule": "blend",
            "views": [{}, {"flip": True}],
            "augment_refined": False,
            "normalise": True,
            "scales": [0.18, 0.25, 0.35, 0.5, 0.7, 1.4, 2],
            "screen": True,
            "trust": 10,
            "memory": 0.9 if guide["enabled"] else 0,  # preserves the denoising's corrections
        },
        "guide": guide | {"stability": True},
        "student_images": student_images,
        "loss": {"cross_entropy": 1, "positive": 1, "negative": 0.1},
        "balance": 0.15,
        "rare_class_sampling": 0.5,
        "feature_dropout": 0.5,
        "labels": {"retain": True, "balance": 0.25} | finetune.get("labels", {}),
        "tune": finetune.get("tune", {}),
        "student": {
            "backbone": backbone,
            "frozen": is_frozen,
            "zoom": zoom,
            "tiles": guide["tiles"] if is_frozen else 1,
            "edge_filter": is_frozen,
        },
        "refine": refine,
        "distil": distil if is_frozen else distil | {"jitter": 0.3, "crop": crop},
    }
