"""Compact encodings of logits and supervision. The receiver supplies the shape, which bounds decoding."""

import struct
from dataclasses import replace
from math import isfinite, prod

import numpy as np
import torch
import zstandard
from torch import Tensor

from ucda.common.data.array_ops import normalise_sum
from ucda.common.data.grid import Size
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.errors import MalformedError

_HEADER = struct.Struct("<dd")  # offset, step
MAX_LOGIT = 1e15  # its square still fits float32, so Eq. 2 stays finite

_MAX_STORED_BYTES = 2**30
_LOG_STEP = 0.25
_ZERO_CODE = 24  # a class this many log steps below the top class has probability zero
_ODDS_BY_CODE = torch.cat([(-_LOG_STEP * torch.arange(_ZERO_CODE)).exp(), torch.zeros(1)])


def compute_max_logits_bytes(group_count: int, grid_size: Size) -> int:
    """Return an upper bound on the length of the result of `encode_logits`."""
    return _HEADER.size + _compute_compressed_bound((2 * group_count + 1) * prod(grid_size))


def compute_max_supervision_bytes(class_count: int, grid_size: Size) -> int:
    """Return an upper bound on the length of the result of `encode_supervision`."""
    return _compute_compressed_bound((2 * class_count + 2) * prod(grid_size))


def encode_logits(logits: Tensor, abstentions: Tensor, relative_step: float) -> bytes:
    """Quantise and compress finite logits (G, h, w), with the owner's abstention mask (h, w).

    The quantisation step is proportional to the standard deviation across classes, so the information loss
    does not depend on a model's scale and offset.
    """
    values = logits.numpy()
    minimum = float(values.min())
    maximum = float(values.max())
    class_std = float(np.sqrt(values.var(0).mean()))
    step = max(relative_step * class_std, (maximum - minimum) / 60_000) or 1.0
    levels = np.rint((values - minimum) / step).astype(np.uint16)
    # Neighbouring cells are similar, so deltas compress well. They wrap modulo 2**16, which is lossless.
    for axis in (1, 2):
        levels = np.diff(levels, axis=axis, prepend=np.uint16(0))
    levels += 128  # small deltas of either sign leave the high byte at zero
    planes = [levels.astype(np.uint8), (levels >> 8).astype(np.uint8), abstentions.numpy()]
    return _HEADER.pack(minimum, step) + _compress_arrays(planes)


def decode_logits(data: bytes, group_count: int, grid_size: Size) -> tuple[Tensor, Tensor]:
    """Return the logits (G, h, w) and the abstention mask (h, w), or raise MalformedError."""
    if len(data) < _HEADER.size:
        raise MalformedError("logits without a header")
    offset, step = _HEADER.unpack_from(data)
    if not (isfinite(offset + step) and step > 0 and abs(offset) + 2**16 * step < MAX_LOGIT):
        raise MalformedError("logits that are not finite")
    expected_length = (2 * group_count + 1) * prod(grid_size)
    payload = _decompress_frame(data[_HEADER.size :], expected_length)
    if len(payload) != expected_length:
        raise MalformedError(f"logits of the wrong shape ({len(payload)} bytes, expected {expected_length})")
    planes = payload.reshape(-1, *grid_size)
    low_bytes = planes[:group_count]
    high_bytes = planes[group_count:-1]
    levels = (high_bytes.astype(np.uint16) << 8 | low_bytes) - np.uint16(128)
    torch.from_numpy(levels.view(np.int16)).cumsum_(2).cumsum_(1)  # three times as fast as NumPy's cumsum
    return torch.from_numpy(levels.astype(np.float32) * step + offset), torch.from_numpy(planes[-1] != 0)


def encode_supervision(supervision: Supervision) -> bytes:
    """Quantise and compress one image's supervision.

    Its logits are read only through softmax, so each is stored as its distance below the top class's.
    """
    probabilities = torch.stack([supervision.positive, supervision.negative])
    log_ratios = (probabilities.amax(-1, keepdim=True) / probabilities).log()
    codes = (log_ratios / _LOG_STEP).round().clamp(max=_ZERO_CODE).to(torch.uint8)
    arrays = [supervision.label.numpy(), supervision.uncertain.numpy(), codes.transpose(1, 2).numpy()]
    return _compress_arrays(arrays)


def decode_supervision(data: bytes, class_count: int, grid_size: Size) -> Supervision:
    """Return one image's supervision, or raise MalformedError."""
    return dequantise_supervision(decode_quantised_supervision(data, class_count, grid_size))


def decode_quantised_supervision(data: bytes, class_count: int, grid_size: Size) -> Supervision:
    """Like `decode_supervision`, but `positive` and `negative` hold uint8 codes instead of probabilities."""
    cell_count = prod(grid_size)
    payload = _decompress_frame(data, (2 * class_count + 2) * cell_count).copy()
    label = payload[:cell_count]
    uncertain = payload[cell_count : 2 * cell_count] != 0
    codes = payload[2 * cell_count :]
    if len(payload) != 2 * cell_count + 2 * class_count * np.count_nonzero(uncertain):
        raise MalformedError("supervision of the wrong shape")
    is_invalid_label = (label >= class_count) & (uncertain | (label != VOID))
    if is_invalid_label.any() or codes.max(initial=0) > _ZERO_CODE:
        raise MalformedError("supervision with values out of range")
    positive, negative = codes.reshape(2, class_count, -1).mT
    arrays = (label.reshape(grid_size), uncertain.reshape(grid_size), positive, negative)
    return Supervision(*map(torch.from_numpy, arrays))


def dequantise_supervision(quantised: Supervision) -> Supervision:
    codes = torch.stack([quantised.positive.T, quantised.negative.T])
    positive, negative = normalise_sum(_ODDS_BY_CODE.take(codes.long()), 1).mT
    return replace(quantised, positive=positive, negative=negative)


def decode_pseudo_labels(data: bytes, grid_size: Size) -> Tensor:
    """Return only the class ids (h, w) of encoded supervision, without decompressing the rest."""
    labels = np.empty(grid_size, np.uint8)
    if zstandard.ZstdDecompressor().stream_reader(data).readinto(labels.data) != labels.size:
        raise MalformedError("supervision of the wrong shape")
    return torch.from_numpy(labels)


def check_zstd_frame(data: bytes) -> None:
    """Raise MalformedError unless `data` is one complete zstd frame. The content's shape is not checked."""
    _decompress_frame(data, _MAX_STORED_BYTES)


def check_logits_frame(data: bytes) -> None:
    """Apply `check_zstd_frame` to encoded logits, skipping their header."""
    check_zstd_frame(data[_HEADER.size :])


def _compute_compressed_bound(byte_count: int) -> int:
    return byte_count + byte_count // 128 + 128


def _compress_arrays(arrays: list[np.ndarray]) -> bytes:
    return zstandard.compress(b"".join(array.tobytes() for array in arrays), level=1)


def _decompress_frame(data: bytes, max_bytes: int) -> np.ndarray:
    try:
        if not 0 <= zstandard.frame_content_size(data) <= max_bytes:
            raise MalformedError(f"a payload whose decompressed size is unknown or exceeds {max_bytes} bytes")
        payload = zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise MalformedError("a payload that is not one complete zstd frame") from error
    return np.frombuffer(payload, np.uint8)
