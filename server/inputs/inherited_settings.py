"""The settings of a derived run: the parent's, the user's earlier overrides, and the new ones."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ucda.common.config import flatten_table, merge_tables
from ucda.common.errors import UserError, format_truncated_list
from ucda.common.models.device import DeviceClass
from ucda.common.models.serialisation import read_architecture
from ucda.common.models.student import Architecture
from ucda.server.run.backbone_weights import list_weights_changes, locate_weights
from ucda.server.run.manifest import Manifest, Parent
from ucda.server.run.overrides import Overrides
from ucda.server.run.recipe import Workload, resolve_settings
from ucda.server.run.settings import Settings
from ucda.server.run.stored_run import StoredRun

_CHANGEABLE_KEYS = {
    "seed",
    "budget",
    "checkpoint_steps",
    "balance",
    "rare_class_sampling",
    "critical_classes",
    "loss",
    "student",
    "distil",
    "tune",
    "labels",
    "report_frames",
    "student_images",
    "disk_gb",
}
_FIXED_KEYS = set(Settings.model_fields) - _CHANGEABLE_KEYS - {"owners", "teacher"}


def _select_keys(table: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


def inspect_student(settings: Settings, workload: Workload) -> Workload:
    """Add the properties of the student's backbone. Raises UserError if it cannot be built."""
    student = settings.teacher.student if settings.teacher else settings.student
    if not student.enabled:
        return workload
    backbone = student.create_backbone()
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in backbone.modules())
    requires_low_lr = (student.pretrained or bool(student.weights)) and not has_batch_norm
    return replace(
        workload, requires_low_lr=requires_low_lr, is_plain_transformer=backbone.is_plain_transformer
    )


def read_model_architecture(run: StoredRun) -> Architecture:
    """Return the architecture of the run's model, with the source of its backbone's initial weights."""
    parent = run.manifest.parent
    initial = parent.architecture if parent and not parent.distils else run.manifest.settings.student
    weights_source = initial.model_dump(include={"pretrained", "weights"})
    return read_architecture(run.directory.model).model_copy(update=weights_source)


def drop_unchanged_keys(parent: StoredRun, overrides: Overrides, may_drop_student: bool) -> Overrides:
    """Remove what a run's own settings.toml repeats. Raises UserError if a fixed key has another value."""
    stored = parent.manifest.settings.model_dump()
    requested = Settings.parse(
        merge_tables(stored, _select_keys(overrides.values, _FIXED_KEYS)), overrides.config_name
    )
    stored_values = dict(flatten_table(stored))
    changed_keys = [
        key for key, value in flatten_table(requested.model_dump()) if stored_values[key] != value
    ]
    if "guide.weights" in changed_keys and not list_weights_changes(parent.manifest, requested, ["guide"]):
        changed_keys.remove("guide.weights")  # the same file at another path
    if changed_keys:
        raise UserError(
            f"{overrides.config_name}: {format_truncated_list(changed_keys)} cannot change with --from: "
            "the first run used them."
        )
    dropped_keys = _FIXED_KEYS | {"owners", "teacher"}
    if may_drop_student and _describes_model(parent, overrides.values.get("student")):
        dropped_keys |= {"student"}
    return replace(overrides, values=_select_keys(overrides.values, overrides.values.keys() - dropped_keys))


def _describes_model(run: StoredRun, table: object) -> bool:
    """Whether `table` is the complete [student] that settings.toml has for the run's existing model."""
    expected = read_model_architecture(run).model_dump(exclude={"weights", "zoom"}) | {"enabled": True}
    if not isinstance(table, Mapping):
        return False
    optional_keys = {"tiles", "edge_filter", "context", "context_stride"}
    values = Architecture().model_dump(include=optional_keys) | dict(table)
    return all(values.get(key) == value for key, value in expected.items())


def inherit_overrides(parent: StoredRun, overrides: Overrides) -> Overrides:
    """Merge `overrides` over the parent's. Another backbone does not inherit [student] and [distil]."""
    manifest = parent.manifest
    stored = _infer_overrides(parent) if manifest.overrides is None else manifest.overrides
    inherited = _select_keys(stored, _CHANGEABLE_KEYS)
    if isinstance(student := overrides.values.get("student"), Mapping):
        parent_backbone = stored.get("student", {}).get("backbone", manifest.settings.student.backbone)
        if student.get("backbone", parent_backbone) != parent_backbone:
            inherited = _select_keys(inherited, _CHANGEABLE_KEYS - {"student", "distil"})
        elif "weights" not in student and inherited.get("student", {}).get("weights"):
            weights = locate_weights(manifest, parent.directory.path, "student")
            inherited = merge_tables(inherited, {"student": {"weights": weights}})
    return replace(overrides, values=merge_tables(inherited, overrides.values))


def _infer_overrides(run: StoredRun) -> dict[str, Any]:
    """For a manifest without `overrides`, return the stored settings that differ from their defaults."""
    manifest = run.manifest
    stored = manifest.settings.model_dump(mode="json", exclude_unset=True)
    workload = Workload(
        manifest.device,
        manifest.sent_sizes,
        manifest.spare,
        labelled_count=len(run.directory.inputs.masks.list_ids()),
        finetuned_architecture=manifest.parent.architecture if manifest.parent else None,
    )
    base_values = _select_keys(stored, ("recipe", "student", "budget"))
    defaults = resolve_settings(base_values, workload, run.directory.path).model_dump(mode="json")
    # When such a manifest was written, both recipes had the paper's defaults for fine-tuning.
    paper_settings = resolve_settings(base_values | {"recipe": "paper"}, workload, run.directory.path)
    defaults |= paper_settings.model_dump(mode="json", include={"tune", "labels"})
    return _diff_tables(stored, defaults | {"budget": manifest.device}) | {"student": stored["student"]}


def _diff_tables(table: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _diff_tables(value, defaults[key]) if isinstance(value, Mapping) else value
        for key, value in table.items()
        if value != defaults[key]
    }


def resolve_derived_settings(
    parent_manifest: Manifest, lineage: Parent, overrides: Overrides, device_class: DeviceClass
) -> Settings:
    config_name = overrides.config_name
    values = parent_manifest.settings.model_dump(include=_FIXED_KEYS | {"report_frames", "disk_gb"})
    values |= overrides.values
    workload = Workload(
        device_class,
        parent_manifest.sent_sizes,
        parent_manifest.spare,
        labelled_count=len(lineage.masks),
        finetuned_architecture=lineage.architecture,
    )
    if not lineage.distils:
        return resolve_settings(
            values | {"student": lineage.architecture.model_dump()}, workload, config_name
        )
    draft_settings = resolve_settings(values, workload, config_name)
    if not draft_settings.student.enabled:
        raise UserError(f"{config_name}: with --from, student.enabled cannot be false.")
    return resolve_settings(values, inspect_student(draft_settings, workload), config_name)
