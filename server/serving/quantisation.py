"""Static int8 quantisation in the form that TensorRT and OpenVINO accept: symmetric Q/DQ pairs."""

import copy
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ucda.common.errors import import_optional
from ucda.common.models.onnx_model import LOG_ONLY_FATAL_ERRORS
from ucda.server.serving.onnx_graph import suppress_library_warnings

# Each attempt quantises this fraction of the layers: those whose inputs get the least rounding noise.
_LAYER_FRACTIONS = (1, 0.9, 0.75, 0.5, 0.25)
_STATISTICS_FRAME_COUNT = 4
_MIN_MAGNITUDE = 1e-5


class _CalibrationReader:
    def __init__(self, frames: Sequence[Image.Image]) -> None:
        self._frames = iter(frames)

    def get_next(self) -> dict[str, np.ndarray] | None:
        frame = next(self._frames, None)
        return None if frame is None else {"image": np.asarray(frame)}


def generate_int8_models(
    float_model: Any, frames: Sequence[Image.Image], directory: Path
) -> Iterator[tuple[Path, float]]:
    """Write int8 models, each with fewer quantised layers than the one before, calibrated on `frames`.

    Yield the path, and the fraction of the weights that are in int8.
    """
    quantisation = import_optional("onnxruntime.quantization", "onnx")
    onnx_ir = import_optional("onnxscript.ir", "onnx")
    model = copy.deepcopy(float_model)
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    all_layers = [
        node for node in model.graph.node if node.op_type in ("Conv", "MatMul") and node.input[1] in weights
    ]
    weight_counts = {node.name: prod(weights[node.input[1]].dims) for node in all_layers}
    # Beside a transformer, the convolutions hold few weights. In a CNN, the classifier stays in float.
    layers = [node for node in all_layers if node.op_type == "MatMul"] or all_layers[:-1]
    statistics = _measure_inputs(model, layers, frames[:: 1 + (len(frames) - 1) // _STATISTICS_FRAME_COUNT])
    noise_by_name = {}
    for node, (maxima, deviations) in zip(layers, statistics, strict=True):
        scales = (
            _equalise_channels(model, node, weights[node.input[1]], maxima) if node.op_type == "MatMul" else 1
        )
        noise_by_name[node.name] = (maxima / scales).max() / (deviations / scales).mean()
    float_path = directory / "equalised.onnx"
    int8_path = directory / "int8.onnx"
    sorted_model = onnx_ir.from_proto(model)
    sorted_model.graph.sort()
    onnx_ir.save(sorted_model, float_path)
    ranked_names = sorted(noise_by_name, key=noise_by_name.__getitem__)
    for fraction in _LAYER_FRACTIONS:
        names = ranked_names[: max(1, round(fraction * len(ranked_names)))]
        with suppress_library_warnings():
            quantisation.quantize_static(
                float_path,
                int8_path,
                _CalibrationReader(frames),
                per_channel=True,
                reduce_range=True,  # 8-bit weights overflow the accumulators of processors without VNNI
                nodes_to_quantize=names,
                activation_type=quantisation.QuantType.QInt8,
                weight_type=quantisation.QuantType.QInt8,
                extra_options={
                    "ActivationSymmetric": True,
                    "QuantizeBias": False,
                    "OpTypesToExcludeOutputQuantization": ["MatMul"],
                },
            )
        yield int8_path, sum(map(weight_counts.__getitem__, names)) / sum(weight_counts.values())


def _measure_inputs(
    model: Any, layers: Sequence[Any], frames: Sequence[Image.Image]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each channel of each layer's input, the largest magnitude and the standard deviation."""
    runtime = import_optional("onnxruntime", "onnx")
    probe_model = copy.deepcopy(model)
    names = [node.input[0] for node in layers]
    for name in set(names):
        probe_model.graph.output.add(name=name)
    options = runtime.SessionOptions()
    options.log_severity_level = LOG_ONLY_FATAL_ERRORS
    session = runtime.InferenceSession(probe_model.SerializeToString(), options, ["CPUExecutionProvider"])
    statistics: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in layers]
    for frame in frames:
        inputs = session.run(names, {"image": np.asarray(frame)})
        for node, values, layer_statistics in zip(layers, inputs, statistics, strict=True):
            values = np.moveaxis(values, 1 if node.op_type == "Conv" else -1, 0)
            channels = values.reshape(len(values), -1)
            layer_statistics.append((np.abs(channels).max(1), channels.std(1)))
    return [tuple(np.max(layer_statistics, 0).clip(_MIN_MAGNITUDE)) for layer_statistics in statistics]


def _equalise_channels(model: Any, node: Any, weight: Any, input_maxima: np.ndarray) -> np.ndarray:
    """Divide a MatMul's input channels by scales, multiply its weights by them, and return them.

    A few of a transformer's channels are far larger than the rest. This moves half of that disparity into the
    weights, which have a range for each output channel (SmoothQuant).
    """
    onnx = import_optional("onnx", "onnx")
    values = onnx.numpy_helper.to_array(weight)
    scales: np.ndarray = np.sqrt(input_maxima / np.abs(values).max(1).clip(_MIN_MAGNITUDE))
    weight.CopyFrom(onnx.numpy_helper.from_array(values * scales[:, None], weight.name))
    factor_name = f"{node.name}/factors"
    input_name = f"{node.name}/equalised"
    model.graph.initializer.append(onnx.numpy_helper.from_array(1 / scales, factor_name))
    model.graph.node.append(
        onnx.helper.make_node("Mul", [node.input[0], factor_name], [input_name], input_name)
    )
    node.input[0] = input_name
    return scales
