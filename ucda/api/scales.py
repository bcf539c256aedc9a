"""The input scale of each model in an evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

from ucda.api.arguments import format_parameter
from ucda.api.predictor import Predictor
from ucda.common.errors import UserError
from ucda.common.models.model_digest import is_same_model
from ucda.common.models.onnx_model import OnnxModel
from ucda.common.models.segmenter import MAX_SCALE, MIN_SCALE
from ucda.common.progress import logger
from ucda.server.run.directory import RunDirectory
from ucda.server.run.manifest import Manifest
from ucda.server.run.summary_schema import Summary

ScaledModel = tuple[Predictor, str | None]
"""A model, and a phrase that says where its scale comes from."""


def apply_scales(predictors: Sequence[Predictor], scale: float | None) -> list[ScaledModel]:
    """Without `scale`, a source gets the scale of a run among `predictors`, so that they compare fairly."""
    if scale is None:
        directories = [RunDirectory(predictor.path) for predictor in predictors]
        runs = [directory for directory in directories if directory.is_finished]
        scaled_models = [_apply_run_scale(predictor, runs) for predictor in predictors]
    else:
        if isinstance(scale, bool) or not (isinstance(scale, Real) and MIN_SCALE <= scale <= MAX_SCALE):
            raise UserError(f"{format_parameter('scale')} is {scale!r}, expected {MIN_SCALE} to {MAX_SCALE}.")
        has_sources = any(predictor.source for predictor in predictors)
        scaled_models = [
            _apply_scale(predictor, scale) if predictor.source or not has_sources else (predictor, None)
            for predictor in predictors
        ]
    for predictor, note in scaled_models:
        if note:
            logger.info(f"{predictor.path} is scored {note}.")
    return scaled_models


def _apply_scale(predictor: Predictor, scale: float) -> ScaledModel:
    if isinstance(predictor.model, OnnxModel):
        raise UserError(f"{predictor.path}: an exported model rescales its own input. Drop --scale.")
    return replace(predictor, scale=scale), f"at scale {scale:g}"


def _apply_run_scale(predictor: Predictor, runs: Sequence[RunDirectory]) -> ScaledModel:
    if not (predictor.source and runs):
        return predictor, None
    digest = predictor.compute_model_digest()
    for directory in runs:
        manifest = Manifest.load(directory)
        for name, owner in Summary.load(directory.summary_file).owners.items():
            # A federation knows its owners' keys, and not their models.
            if (
                name == predictor.source.config.name
                if manifest.federation
                else is_same_model(manifest.owners[name], digest)
            ):
                scaled = replace(predictor, scale=owner.scale, working_side=manifest.settings.size)
                return scaled, f"at scale {owner.scale:g}, which the run {directory.path} selected for it"
    return predictor, None
