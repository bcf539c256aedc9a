"""Replaces antialiased and cubic Resize nodes, which TensorRT rejects, with equal sums of gathered rows."""

from typing import Any

from ucda.common.errors import import_optional

_DOMAIN = "ucda"
# Each maps `distance`, in units of the filter's scale, to `raw_weights`. They are Pillow's filters.
_KERNELS = {
    "linear": (
        1,
        """falling = Sub (one, distance)
           raw_weights = Relu (falling)""",
    ),
    "cubic": (
        2,
        """c15 = Constant <value_float = 1.5> ()
           c25 = Constant <value_float = 2.5> ()
           two = Add (one, one)
           squared = Mul (distance, distance)
           scaled = Mul (distance, c15)
           factor = Sub (scaled, c25)
           product = Mul (factor, squared)
           inner = Add (product, one)
           to_end = Sub (two, distance)
           clipped = Relu (to_end)
           clipped_squared = Mul (clipped, clipped)
           falling = Sub (one, distance)
           slope = Mul (falling, half)
           outer = Mul (slope, clipped_squared)
           is_inner = Less (distance, one)
           raw_weights = Where (is_inner, inner, outer)""",
    ),
}
# Resamples axis 2 of a 4-D tensor to `length`, and swaps it with axis 3.
_RESAMPLE_ROWS = """
<domain: "{domain}", opset_import: ["" : {opset}]>
resample_{mode} (input, length) => (output) {{
    zero = Constant <value_float = 0.0> ()
    half = Constant <value_float = 0.5> ()
    one = Constant <value_float = 1.0> ()
    radius = Constant <value_float = {radius}.0> ()
    zero_index = Constant <value_int = 0> ()
    one_index = Constant <value_int = 1> ()
    two_index = Constant <value_int = 2> ()
    axis_1 = Constant <value_ints = [1]> ()
    axis_3 = Constant <value_ints = [3]> ()
    shape = Shape (input)
    input_length = Gather (shape, two_index)
    input_extent = Cast <to = 1> (input_length)
    output_extent = Cast <to = 1> (length)
    step = Div (input_extent, output_extent)
    scale = Max (step, one)
    support = Mul (scale, radius)
    span = Add (support, support)
    whole_span = Ceil (span)
    tap_count = Cast <to = 7> (whole_span)

    output_indices = Range (zero_index, length, one_index)
    output_rows = Cast <to = 1> (output_indices)
    output_centres = Add (output_rows, half)
    edge_positions = Mul (output_centres, step)
    flat_positions = Sub (edge_positions, half)
    positions = Unsqueeze (flat_positions, axis_1)
    starts = Sub (positions, support)
    first_rows = Ceil (starts)
    tap_indices = Range (zero_index, tap_count, one_index)
    taps = Cast <to = 1> (tap_indices)
    rows = Add (first_rows, taps)
    offsets = Sub (rows, positions)
    absolute_offsets = Abs (offsets)
    distance = Div (absolute_offsets, scale)
    {kernel}
    last_row = Sub (input_extent, one)
    lower_bounded_rows = Max (rows, zero)
    clamped_rows = Min (lower_bounded_rows, last_row)
    is_inside = Equal (rows, clamped_rows)
    inside_weights = Where (is_inside, raw_weights, zero)
    weight_sums = ReduceSum (inside_weights, axis_1)
    weights = Div (inside_weights, weight_sums)

    row_indices = Cast <to = 7> (clamped_rows)
    gathered = Gather <axis = 2> (input, row_indices)
    weight_rows = Unsqueeze (weights, axis_1)
    typed_weights = CastLike (weight_rows, input)
    sums = MatMul (typed_weights, gathered)
    resampled = Squeeze (sums, axis_3)
    output = Transpose <perm = [0, 1, 3, 2]> (resampled)
}}
"""
_RESIZE = """
<domain: "{domain}", opset_import: ["" : {opset}, "{domain}" : 1]>
resize_{mode} (input, sizes) => (output) {{
    height_index = Constant <value_int = -2> ()
    width_index = Constant <value_int = -1> ()
    height = Gather (sizes, height_index)
    width = Gather (sizes, width_index)
    transposed = {domain}.resample_{mode} (input, height)
    output = {domain}.resample_{mode} (transposed, width)
}}
"""


def expand_antialiased_resizes(model: Any, opset: int) -> Any:
    """Return `model` with standard operators in place of each Resize node that has `antialias` set."""
    onnx = import_optional("onnx", "onnx")
    for node in model.graph.node:
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Resize" and "antialias" in attributes and attributes["antialias"].i:
            node.op_type = f"resize_{attributes['mode'].s.decode()}"
            node.domain = _DOMAIN
            node.input[:] = [node.input[0], node.input[3]]
            del node.attribute[:]
    for mode, (radius, kernel) in _KERNELS.items():
        for template in (_RESAMPLE_ROWS, _RESIZE):
            text = template.format(domain=_DOMAIN, opset=opset, mode=mode, radius=radius, kernel=kernel)
            model.functions.append(onnx.parser.parse_function(text))
    model.opset_import.append(onnx.helper.make_opsetid(_DOMAIN, 1))
    model = import_optional("onnx.inliner", "onnx").inline_local_functions(model)
    keep_standard_opset(model, opset)
    return model


def keep_standard_opset(model: Any, opset: int) -> None:
    del model.opset_import[:]
    model.opset_import.add(domain="", version=opset)
