import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ucda.common.data.array_ops import compute_argmax_uint8


@given(arrays(np.float32, (3, 4, 5), elements=st.sampled_from([-np.inf, -1.0, 0.0, 2.5])), st.integers(-3, 2))
def test_argmax_uint8_matches_numpy_including_ties(scores, dim):
    assert np.array_equal(compute_argmax_uint8(torch.from_numpy(scores), dim), scores.argmax(dim))
