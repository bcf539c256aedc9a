"""Comparing an export's predictions and latency with those of the PyTorch model."""

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

import torch
from PIL import Image
from torch import Tensor

from ucda.common.errors import UserError
from ucda.common.models.onnx_model import OnnxModel
from ucda.server.method.confusion import Agreement

Predict = Callable[[Image.Image], Tensor]

_PARITY_FRAME_COUNT = 2
_TIMING_REPEAT_COUNT = 5


def check_parity(
    predict_with_torch: Predict, onnx_model: OnnxModel, frames: Sequence[Image.Image], min_parity: float
) -> dict[tuple[int, int], float]:
    """Return the pixel agreement at each tested (width, height). Raise UserError if any is too low."""
    width, height = frames[0].size
    sizes = [(width, height)]
    if not onnx_model.fixed_size:
        sizes += [((2 * width // 3) | 1, (3 * height // 5) | 1), (3 * width // 2, 3 * height // 2)]
    frame_stride = 1 + (len(frames) - 1) // _PARITY_FRAME_COUNT
    parity = {}
    for size in sizes:
        resized_frames = [frame.resize(size) for frame in frames[::frame_stride]]
        try:
            matches = [predict_with_torch(frame) == onnx_model(frame) for frame in resized_frames]
            parity[size] = float(torch.stack(matches).float().mean())
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise UserError(
                f"The export fails at {size[0]}×{size[1]}, so it was not written: {error}"
            ) from error
        if parity[size] < min_parity:
            raise UserError(
                f"At {size[0]}×{size[1]} the export agrees on only {parity[size]:.2%} of the pixels, "
                f"expected at least {min_parity:.1%}, so it was not written. "
                "Omit any --float16, or distil into another --student, such as realtime."
            )
    return parity


def measure_agreement(
    expected_masks: Sequence[Tensor], predict: Predict, frames: Sequence[Image.Image], class_count: int
) -> tuple[float, float]:
    """Return the pixel agreement and the mIoU of `predict` against `expected_masks`, both 0-1."""
    agreement = Agreement(class_count)
    for expected_mask, frame in zip(expected_masks, frames, strict=True):
        agreement.add(expected_mask, predict(frame))
    return float(agreement.counts.trace() / agreement.counts.sum()), float(agreement.iou.nanmean())


def measure_latency(
    predictors: Mapping[str, Predict], frame: Image.Image, repeat_count: int = _TIMING_REPEAT_COUNT
) -> dict[str, float]:
    """Return each predictor's median latency in ms. Calls are interleaved, so load affects all equally."""
    latencies_ms: dict[str, list[float]] = {name: [] for name in predictors}
    for _ in range(repeat_count):
        for name, predict in predictors.items():
            start_time = time.perf_counter()
            predict(frame)
            latencies_ms[name].append(1000 * (time.perf_counter() - start_time))
    return {name: median(samples) for name, samples in latencies_ms.items()}
