"""Builds one ONNX graph from RGB pixels to class ids. The parity check compares it to `Segmenter`."""

import copy
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ucda.common.data.grid import Size
from ucda.common.errors import UserError, get_first_line, import_optional
from ucda.common.models.edge_filter import align_to_edges
from ucda.common.models.segmenter import Net, Segmenter
from ucda.common.models.student import Student
from ucda.server.serving.onnx_resize import expand_antialiased_resizes, keep_standard_opset

_OPSET = 18
_MAX_FOLDED_SIZE = 2**28
NETWORK_PREFIX = "net/"

# `axes` on Resize and Pad would be shorter, but ONNX Runtime's layout changes for int8 break on them.
# TensorRT accepts uint8 only as the input of a Cast.
_PREPROCESSING_GRAPH = """
before (uint8[height, width, 3] image)
    => (float[1, 3, rows, columns] pixels, int64[2] size, int64[2] fed, int64[2] padded)
<double longest = {{{longest}}}, double zoom = {{{zoom}}}, double unit = {{1}},
 double multiple = {{{multiple}}}, double two = {{2}},
 int64[1] first = {{0}}, int64[2] none = {{0, 0}}, int64[2] colours = {{1, 3}},
 float[1, 3, 1, 1] mean = {{{mean}}}, float[1, 3, 1, 1] std = {{{std}}}>
{{
    size = Shape <end = 2> (image)
    exact = Cast <to = 11> (size)
    long_side = ReduceMax (exact)
    reduced = Min (long_side, longest)
    zoomed = Mul (zoom, reduced)
    scale = Div (zoomed, long_side)
    scaled = Mul (exact, scale)
    rounded = Round (scaled)
    fed_exact = Max (rounded, unit)
    cells = Div (fed_exact, multiple)
    whole_cells = Ceil (cells)
    enough_cells = Max (whole_cells, two)
    padded_exact = Mul (enough_cells, multiple)
    fed = Cast <to = 7> (fed_exact)
    padded = Cast <to = 7> (padded_exact)
    extra = Sub (padded, fed)
    pads = Concat <axis = 0> (none, none, none, extra)

    floats = Cast <to = 1> (image)
    planes = Transpose <perm = [2, 0, 1]> (floats)
    values = Unsqueeze (planes, first)
    fed_shape = Concat <axis = 0> (colours, fed)
    resized = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (values, , , fed_shape)
    centred = Sub (resized, mean)
    normalised = Div (centred, std)
    pixels = Pad <mode = "edge"> (normalised, pads)
}}
"""
_POSTPROCESSING_GRAPH = """
after (float[1, classes, a, b] coarse, int64[2] size_, int64[2] fed_, int64[2] padded_)
    => (uint8[height, width] labels, float[height, width] confidence)
<int64[2] corner = {0, 0}, int64[2] plane = {2, 3}, int64[1] only = {0}, int64[2] leading = {1, CLASSES},
 int64[2] leading_axes = {0, 1}>
{
    padded_shape = Concat <axis = 0> (leading, padded_)
    full_shape = Concat <axis = 0> (leading, size_)
    enlarged = Resize <mode = "linear"> (coarse, , , padded_shape)
    cropped = Slice (enlarged, corner, fed_, plane)
    full = Resize <mode = "linear"> (cropped, , , full_shape)
    best = ArgMax <axis = 1, keepdims = 0> (full)
    ids = Squeeze (best, only)
    labels = Cast <to = 2> (ids)
    probabilities = Softmax <axis = 1> (full)
    confidence = ReduceMax <keepdims = 0> (probabilities, leading_axes)
}
"""


def convert_to_onnx(model: Segmenter, shape: Size | None, float16: bool, confidence: bool) -> Any:
    """Return an ONNX model that maps `image` (H, W, 3) uint8 RGB to `labels` (H, W) uint8.

    With `confidence`, a second output has each label's probability. With `shape`, (H, W) is fixed.
    The names of the network's nodes, unlike those of pre- and postprocessing, start with 'net/'.
    """
    onnx = import_optional("onnx", "onnx")
    preprocessing = model.preprocessing
    network = onnx.compose.add_prefix(_export_network(model, float16), NETWORK_PREFIX)

    def parse_model(graph_text: str) -> Any:
        graph = onnx.parser.parse_graph(graph_text)
        return onnx.helper.make_model(
            graph, opset_imports=network.opset_import, ir_version=network.ir_version
        )

    mean, std = (", ".join(map(repr, values.flatten().tolist())) for values in (model.mean, model.std))
    preprocessing_text = _PREPROCESSING_GRAPH.format(
        mean=mean,
        std=std,
        longest=preprocessing.longest_side or 2**31,
        zoom=preprocessing.zoom,
        multiple=model.net.size_multiple,
    )
    merged_model = onnx.compose.merge_models(
        parse_model(preprocessing_text), network, [("pixels", "net/pixels")]
    )
    io_map = [("net/logits", "coarse"), *((name, f"{name}_") for name in ("size", "fed", "padded"))]
    postprocessing_text = _POSTPROCESSING_GRAPH.replace("CLASSES", str(len(model.classes)))
    merged_model = onnx.compose.merge_models(merged_model, parse_model(postprocessing_text), io_map)
    keep_standard_opset(merged_model, _OPSET)  # each merged part added the same opset
    if not confidence:
        del merged_model.graph.output[-1]
        del merged_model.graph.node[-2:]
    merged_model = _fold_constants(expand_antialiased_resizes(merged_model, _OPSET), shape)
    merged_model.producer_name = "ucda"
    return merged_model


def _fold_constants(model_proto: Any, shape: Size | None) -> Any:
    """Precompute what does not depend on the pixels. With `shape`, that includes all shape arithmetic."""
    graph = model_proto.graph
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        for dimension, length in zip(value.type.tensor_type.shape.dim, shape or (), strict=False):
            dimension.dim_value = length
    with suppress_library_warnings():
        return import_optional("onnxscript.optimizer", "onnx").optimize(
            model_proto,
            num_iterations=4,
            input_size_limit=_MAX_FOLDED_SIZE,
            output_size_limit=_MAX_FOLDED_SIZE,
        )


@contextmanager
def suppress_library_warnings() -> Iterator[None]:
    """The exporter and the quantiser log and warn about details that a user cannot act on."""
    disabled_level = logging.root.manager.disable
    # Without a handler on the root logger, the quantiser's logging calls would install one permanently.
    null_handler = logging.NullHandler()
    logging.root.addHandler(null_handler)
    logging.disable(max(disabled_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)
        logging.root.removeHandler(null_handler)


class _ExportedNet(nn.Module):
    """A copy of the network in `dtype`. Its input, its output and its edge filter stay in float32."""

    def __init__(self, net: Net, dtype: torch.dtype) -> None:
        super().__init__()
        self.net = copy.deepcopy(net).to(dtype)
        self.dtype = dtype

    def forward(self, images: Tensor) -> Tensor:
        logits = self.net(images.to(self.dtype)).float()
        return align_to_edges(logits, images) if self.net.edge_filter else logits


def _export_network(model: Segmenter, float16: bool) -> Any:
    """Export `model.net` to ONNX with a dynamic height and width."""
    import_optional("onnxscript", "onnx")
    net = model.net
    # Tiles of one token would make the exporter specialise their size.
    unit = net.size_multiple * (net.backbone.tiles if isinstance(net, Student) else 1)
    example_input = torch.zeros(1, 3, 5 * unit, 7 * unit)
    dynamic_axes = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    try:
        with suppress_library_warnings():
            program = torch.onnx.export(
                _ExportedNet(net, torch.float16 if float16 else torch.float32).eval(),
                (example_input,),
                dynamic_shapes=(dynamic_axes,),
                opset_version=_OPSET,
                input_names=["pixels"],
                output_names=["logits"],
                verbose=False,
            )
    except Exception as error:  # the exporter raises many exception types
        raise UserError(
            f"PyTorch cannot export this backbone for every image size: {get_first_line(error)}"
        ) from error
    assert program
    network: Any = program.model_proto
    for proto in (network, network.graph, *network.graph.node, *network.graph.value_info):
        del proto.metadata_props[:]  # they contain stack traces with this machine's paths
    return network
