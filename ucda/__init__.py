"""Federated, source-free adaptation of segmentation models. docs/api.md describes these names."""

import os
import random
import warnings
from importlib import import_module
from typing import TYPE_CHECKING

from ucda.common.version import VERSION

__version__ = VERSION

# Each dependency reads its variable on import. This is the package's only process-wide change.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", HF_HUB_DISABLE_TELEMETRY="1", ORT_DISABLE_TELEMETRY="1")

_NAMES_BY_MODULE = {
    "api.adapt": ("distil_model", "finetune_model", "run_adaptation"),
    "api.clean": ("delete_features",),
    "api.evaluate": ("Score", "evaluate_model", "evaluate_models"),
    "api.export": ("export_model",),
    "api.predict": ("predict_files",),
    "api.predictor": ("Predictor", "load_model"),
    "api.review": ("review_run",),
    "api.runs": ("Run", "load_run"),
    "api.select": ("Selection", "select_images"),
    "api.serve": ("start_server",),
    "api.train": ("train_source_model",),
    "common.errors": ("UserError",),
    "server.run.summary_schema": ("ReviewSummary", "Summary"),
    "server.serving.export": ("ExportReport",),
}
__all__ = [
    "ExportReport",
    "Predictor",
    "ReviewSummary",
    "Run",
    "Score",
    "Selection",
    "Summary",
    "UserError",
    "delete_features",
    "distil_model",
    "evaluate_model",
    "evaluate_models",
    "export_model",
    "finetune_model",
    "load_model",
    "load_run",
    "predict_files",
    "review_run",
    "run_adaptation",
    "select_images",
    "start_server",
    "train_source_model",
]

if TYPE_CHECKING:
    from ucda.api.adapt import distil_model, finetune_model, run_adaptation
    from ucda.api.clean import delete_features
    from ucda.api.evaluate import Score, evaluate_model, evaluate_models
    from ucda.api.export import export_model
    from ucda.api.predict import predict_files
    from ucda.api.predictor import Predictor, load_model
    from ucda.api.review import review_run
    from ucda.api.runs import Run, load_run
    from ucda.api.select import Selection, select_images
    from ucda.api.serve import start_server
    from ucda.api.train import train_source_model
    from ucda.common.errors import UserError
    from ucda.server.run.summary_schema import ReviewSummary, Summary
    from ucda.server.serving.export import ExportReport
else:

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that `import ucda` and `--help` do not wait for PyTorch."""
        for module_name, names in _NAMES_BY_MODULE.items():
            if name in names:
                # On import, some dependencies add warning filters or draw from the global generator.
                random_state = random.getstate()
                with warnings.catch_warnings():
                    globals()[name] = getattr(import_module(f"ucda.{module_name}"), name)
                random.setstate(random_state)
                return globals()[name]
        raise AttributeError(f"module 'ucda' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
