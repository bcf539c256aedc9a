import struct
from contextlib import suppress

import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from tests.support.random_supervision import create_random_supervision
from ucda.common.data import codec
from ucda.common.data.supervision import VOID
from ucda.common.errors import MalformedError

GRID_SIZES = st.tuples(st.integers(1, 12), st.integers(1, 12))
CLASS_COUNTS = st.sampled_from([2, 11, 150])
VALID_HEADER = struct.pack("<dd", 0, 1)
VALID_FRAME = zstandard.compress(bytes(7 * 16))  # 3 classes on a 4×4 grid


@given(CLASS_COUNTS, GRID_SIZES, st.sampled_from([1e-3, 1, 1e4]), st.sampled_from([0, 20, -1000]))
def test_logits_round_trip_within_half_a_step_for_any_scale_and_offset(class_count, grid_size, scale, offset):
    torch.manual_seed(0)
    logits = scale * (torch.randn(class_count, *grid_size) + offset)
    abstentions = torch.rand(grid_size) < 0.3
    data = codec.encode_logits(logits, abstentions, 0.1)
    decoded_logits, decoded_abstentions = codec.decode_logits(data, class_count, grid_size)
    assert len(data) <= codec.compute_max_logits_bytes(class_count, grid_size)
    assert (decoded_logits - logits).abs().max() <= 0.051 * logits.var(0, correction=0).mean().sqrt()
    assert torch.equal(decoded_abstentions, abstentions)


@pytest.mark.parametrize("logits", [torch.full((2, 3, 3), 7.0), torch.tensor([0, 1e6]).repeat(2, 1, 1)])
def test_logits_with_zero_variance_across_classes_round_trip(logits):
    grid_size = tuple(logits.shape[1:])
    data = codec.encode_logits(logits, torch.zeros(grid_size, dtype=torch.bool), 0.1)
    torch.testing.assert_close(codec.decode_logits(data, 2, grid_size)[0], logits)


@given(CLASS_COUNTS, GRID_SIZES, st.sampled_from([0, 0.3, 1]))
def test_supervision_round_trips_with_exact_ids_and_approximate_probabilities(
    class_count, grid_size, uncertain_fraction
):
    torch.manual_seed(0)
    supervision = create_random_supervision(class_count, grid_size, uncertain_fraction)
    data = codec.encode_supervision(supervision)
    decoded = codec.decode_supervision(data, class_count, grid_size)
    assert len(data) <= codec.compute_max_supervision_bytes(class_count, grid_size)
    assert torch.equal(decoded.label, supervision.label)
    assert torch.equal(decoded.uncertain, supervision.uncertain)
    torch.testing.assert_close(decoded.positive, supervision.positive, atol=0.005, rtol=0.2)
    torch.testing.assert_close(decoded.negative, supervision.negative, atol=0.005, rtol=0.2)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        pytest.param(b"", "without a header", id="empty"),
        pytest.param(struct.pack("<dd", float("nan"), 1) + VALID_FRAME, "not finite", id="nan-offset"),
        pytest.param(struct.pack("<dd", 0, 1e300) + VALID_FRAME, "not finite", id="overflowing-step"),
        pytest.param(VALID_HEADER + zstandard.compress(bytes(10)), "wrong shape", id="short-payload"),
        pytest.param(VALID_HEADER + zstandard.compress(bytes(10**7)), "exceeds 112 bytes", id="long-payload"),
        pytest.param(VALID_HEADER + VALID_FRAME[:-2], "not one complete zstd frame", id="truncated"),
        pytest.param(
            VALID_HEADER + VALID_FRAME + b"trailing", "not one complete zstd frame", id="trailing-bytes"
        ),
    ],
)
def test_malformed_logits_are_rejected(data, message):
    with pytest.raises(MalformedError, match=message):
        codec.decode_logits(data, 3, (4, 4))


@pytest.mark.parametrize(
    "payload",
    [
        pytest.param([3, 0], id="class-id-out-of-range"),
        pytest.param([VOID, 1, 0, 0, 0, 0, 0, 0], id="uncertain-void-cell"),
        pytest.param([0, 1], id="missing-probabilities"),
        pytest.param([0, 1, 0, 0, 0, 0, 0, 99], id="code-out-of-range"),
        pytest.param([], id="empty"),
    ],
)
def test_malformed_supervision_is_rejected(payload):
    with pytest.raises(MalformedError):
        codec.decode_supervision(zstandard.compress(bytes(payload)), 3, (1, 1))


@given(st.integers(0, 10_000), st.integers(0, 255))
def test_corrupted_byte_decodes_to_finite_logits_or_is_rejected(byte_index, byte_value):
    torch.manual_seed(0)
    data = bytearray(codec.encode_logits(torch.randn(3, 4, 4), torch.zeros(4, 4, dtype=torch.bool), 0.1))
    data[byte_index % len(data)] = byte_value
    with suppress(MalformedError):
        logits, _ = codec.decode_logits(bytes(data), 3, (4, 4))
        assert logits.shape == (3, 4, 4)
        assert logits.isfinite().all()
