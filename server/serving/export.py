"""`ucda export`: converts a model to ONNX, and checks it against the original before writing the file."""

import json
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import torch
from PIL import Image
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from ucda.common.atomic_io import write_bytes
from ucda.common.data.grid import Size
from ucda.common.data.images import convert_to_tensor
from ucda.common.errors import UserError, import_optional
from ucda.common.models.onnx_model import CLASS_SET_KEY, CLASSES_KEY, PROVENANCE_KEY, OnnxModel
from ucda.common.models.provenance import Provenance
from ucda.common.models.segmenter import Segmenter
from ucda.common.progress import logger
from ucda.server.serving.export_checks import Predict, check_parity, measure_agreement, measure_latency
from ucda.server.serving.onnx_graph import convert_to_onnx
from ucda.server.serving.quantisation import generate_int8_models

_MIN_PARITY = 0.999
_MIN_FLOAT16_PARITY = 0.99
_MIN_INT8_MIOU = 0.95


@dataclass(frozen=True)
class ExportOptions:
    precision: Literal["float32", "float16", "int8"] = "float32"
    shape: Size | None = None
    confidence: bool = False


@dataclass(frozen=True)
class ExportReport:
    parameter_count: int
    flops: int
    """Floating-point operations for one frame, counting a multiply-add as two."""
    image_size: tuple[int, int]
    """The (width, height) of the frame on which FLOPs and latency were measured."""
    parity: dict[tuple[int, int], float]
    """For each (width, height), the fraction of pixels on which the float export and the original agree."""
    latency_ms: dict[str, float]
    int8_agreement: tuple[float, float] | None
    """The int8 model's pixel agreement and mIoU, both against the PyTorch model's predictions."""
    int8_weight_fraction: float | None
    """The fraction of the weights that are in int8. The layers that are too sensitive stay in float32."""
    byte_count: int


def export_onnx(
    model: Segmenter,
    provenance: Provenance,
    frames: Sequence[Image.Image],
    output_path: Path,
    options: ExportOptions,
    device: torch.device,
) -> ExportReport:
    """Write `model` to `output_path` as ONNX if it passes the parity checks on `frames`.

    `model` is on the CPU in float32, and ONNX Runtime runs the export on `device`.
    """
    onnx = import_optional("onnx", "onnx")
    is_float16 = options.precision == "float16"
    if options.shape:
        frames = [frame.resize(options.shape[::-1]) for frame in frames]
    with TemporaryDirectory() as temporary_directory, torch.no_grad():

        def predict_with_torch(image: Image.Image) -> Tensor:
            return model.predict_class_ids(convert_to_tensor(image)[None])[0]

        logger.info("Exporting.")
        model_proto = convert_to_onnx(model.eval(), options.shape, is_float16, options.confidence)
        metadata = {
            CLASSES_KEY: json.dumps(model.classes.classes),
            CLASS_SET_KEY: model.classes.model_dump_json(),
            PROVENANCE_KEY: provenance.model_dump_json(),
        }
        onnx.helper.set_model_props(model_proto, metadata)
        path = Path(temporary_directory, "float.onnx")
        onnx.save(model_proto, path)
        float_model = OnnxModel(path, device)
        predictors: dict[str, Predict] = {
            "PyTorch float32": predict_with_torch,
            "ONNX float16" if is_float16 else "ONNX float32": float_model,
        }
        parity = check_parity(
            predict_with_torch, float_model, frames, _MIN_FLOAT16_PARITY if is_float16 else _MIN_PARITY
        )
        int8_agreement = None
        int8_weight_fraction = None
        if options.precision == "int8":
            logger.info("Quantising.")
            path, int8_weight_fraction, int8_agreement = _select_int8_model(
                generate_int8_models(model_proto, frames[::2], path.parent),
                predict_with_torch,
                frames[1::2] or frames,
                device,
            )
            predictors["ONNX int8"] = OnnxModel(path, device)
        report = ExportReport(
            parameter_count=sum(parameter.numel() for parameter in model.parameters()),
            flops=_count_flops(model, frames[0]),
            image_size=frames[0].size,
            parity=parity,
            latency_ms=measure_latency(predictors, frames[0]),
            int8_agreement=int8_agreement,
            int8_weight_fraction=int8_weight_fraction,
            byte_count=path.stat().st_size,
        )
        write_bytes(output_path, path.read_bytes())
        return report


def _count_flops(model: Segmenter, frame: Image.Image) -> int:
    """On meta tensors nothing is computed, and no faster kernel hides the network's own operations."""
    with FlopCounterMode(display=False) as flop_counter:
        deepcopy(model).to("meta")(convert_to_tensor(frame)[None])
    return flop_counter.get_total_flops()


def _select_int8_model(
    candidates: Iterable[tuple[Path, float]],
    predict_with_torch: Predict,
    frames: Sequence[Image.Image],
    device: torch.device,
) -> tuple[Path, float, tuple[float, float]]:
    """Return the first candidate that keeps the predictions, followed by its agreement with them."""
    expected_masks = list(map(predict_with_torch, frames))
    for path, weight_fraction in candidates:
        int8_model = OnnxModel(path, device)
        pixel_agreement, miou = measure_agreement(expected_masks, int8_model, frames, len(int8_model.classes))
        logger.info(
            f"With {weight_fraction:.0%} of the weights in int8: {100 * miou:.1f} mIoU against float32."
        )
        if miou >= _MIN_INT8_MIOU:
            return path, weight_fraction, (pixel_agreement, miou)
    raise UserError(
        f"No int8 model has {100 * _MIN_INT8_MIOU:.0f} mIoU against the predictions in float32, "
        "so none was written. Use --float16 instead of --int8."
    )
