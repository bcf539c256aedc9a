"""ONNX Runtime sessions, and the models that `ucda export` wrote."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import Size
from ucda.common.errors import UserError, get_first_line, import_optional

CLASSES_KEY = "classes"
CLASS_SET_KEY = "ucda.class_set"
PROVENANCE_KEY = "ucda.provenance"

LOG_ONLY_FATAL_ERRORS = 4


def open_session(path: Path, device: torch.device) -> Any:
    """Open an inference session on `device`, or on the CPU if ONNX Runtime has no CUDA provider."""
    runtime = import_optional("onnxruntime", "onnx")
    if not path.is_file():
        raise UserError(f"{path}: no such weights file. Check the path.")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    # PyTorch needs the cores between calls.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[object] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in runtime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
    try:
        return runtime.InferenceSession(path, options, providers)
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise UserError(f"{path}: damaged, or not an ONNX model ({get_first_line(error)[-80:]}).") from error


class OnnxModel:
    """An exported student, with its preprocessing and classes inside."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.session = open_session(path, device)
        class_set_json = self.session.get_modelmeta().custom_metadata_map.get(CLASS_SET_KEY)
        if not class_set_json:
            raise UserError(f"{path}: not from `ucda export`. Give a source file; `ucda check` drafts one.")
        self.classes = ClassSet.parse(json.loads(class_set_json), path)
        height, width, _ = self.session.get_inputs()[0].shape
        self.fixed_size = (height, width) if isinstance(height, int) else None

    def check_frame_size(self, frame_size: Size) -> None:
        if self.fixed_size and frame_size != self.fixed_size:
            raise UserError(
                f"is {frame_size[1]}×{frame_size[0]}, but the model was exported for "
                f"{self.fixed_size[1]}×{self.fixed_size[0]} only. "
                f"Resize it, or export with --shape {frame_size[0]}x{frame_size[1]} or without --shape."
            )

    def __call__(self, image: Image.Image) -> Tensor:
        """Return the class ids, (H, W) uint8."""
        return torch.from_numpy(self.session.run(["labels"], {"image": np.asarray(image)})[0])
