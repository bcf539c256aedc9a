from functools import cache

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import interpolate

from ucda.server.serving.onnx_resize import expand_antialiased_resizes

sizes = st.tuples(st.integers(2, 40), st.integers(2, 40))


@cache
def create_session(mode):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        resize (float[1, 2, h, w] input, int64[4] sizes) => (float[1, 2, a, b] output) {{
            output = Resize <mode = "{mode}", antialias = 1> (input, , , sizes)
        }}"""
    )
    model = expand_antialiased_resizes(model, 18)
    assert "Resize" not in {node.op_type for node in model.graph.node}
    return onnxruntime.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@given(input_size=sizes, output_size=sizes)
def test_expansion_matches_pytorch(mode, input_size, output_size):
    planes = torch.rand(1, 2, *input_size, generator=torch.Generator().manual_seed(0))
    (actual,) = create_session(mode).run(
        None, {"input": planes.numpy(), "sizes": np.array([1, 2, *output_size])}
    )
    expected = interpolate(planes, output_size, mode=f"bi{mode}", antialias=True)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
