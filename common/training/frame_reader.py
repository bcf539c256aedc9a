"""Decoding the frames and the supervision that crops are cut from, with a bounded cache of each."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.nn.functional import interpolate

from ucda.common.data import codec
from ucda.common.data.grid import Size, compute_grid_size
from ucda.common.data.images import decode_image
from ucda.common.data.supervision import Supervision
from ucda.common.store import Store

# Decoding a large frame costs far more than a training step on one of its crops. Its supervision costs less.
_MAX_PIXEL_BYTES = 2**28
_MAX_SUPERVISION_BYTES = 2**25


class _BoundedCache[Value]:
    """Keeps the first values that fit. Frames are sampled at random, so no eviction would gain anything."""

    def __init__(self, max_bytes: int) -> None:
        self._values: dict[int, Value] = {}
        self._remaining_bytes = max_bytes

    def get_value(self, image_id: int, decode: Callable[[int], tuple[Value, int]]) -> Value:
        """`decode` returns a missing value and its size in bytes."""
        if image_id in self._values:
            return self._values[image_id]
        value, byte_count = decode(image_id)
        if byte_count <= self._remaining_bytes:
            self._values[image_id] = value
            self._remaining_bytes -= byte_count
        return value


class FrameReader:
    def __init__(
        self,
        images: Store,
        supervision: Store,
        class_count: int,
        frame_sizes: Mapping[int, Size],
        scaled_sizes: Mapping[int, Size],
    ) -> None:
        self._images = images
        self._supervision = supervision
        self._class_count = class_count
        self._frame_sizes = frame_sizes
        self._scaled_sizes = scaled_sizes
        self._pixel_cache = _BoundedCache[Tensor](_MAX_PIXEL_BYTES)
        self._supervision_cache = _BoundedCache[Supervision](_MAX_SUPERVISION_BYTES)

    def read_pixels(self, image_id: int) -> Tensor:
        """Return the frame at its scaled size, (3, H, W) uint8."""
        return self._pixel_cache.get_value(image_id, self._decode_pixels)

    def read_class_ids(self, image_id: int) -> Tensor:
        """Return the labels on the unscaled frame's grid, (h, w) uint8."""
        return codec.decode_pseudo_labels(self._supervision[image_id], self.get_grid_size(image_id))

    def read_supervision(self, image_id: int, cell_indices: Tensor) -> Supervision:
        """Return the supervision at the flat `cell_indices`. Only their probabilities are computed."""
        quantised = self._supervision_cache.get_value(image_id, self._decode_supervision)
        return codec.dequantise_supervision(quantised.gather_cells(cell_indices))

    def get_grid_size(self, image_id: int) -> Size:
        return compute_grid_size(self._frame_sizes[image_id])

    def _decode_pixels(self, image_id: int) -> tuple[Tensor, int]:
        pixels = decode_image(self._images[image_id])
        if (size := self._scaled_sizes[image_id]) != self._frame_sizes[image_id]:
            (pixels,) = interpolate(pixels[None], size, mode="bilinear", antialias=True)
        return pixels, pixels.nbytes

    def _decode_supervision(self, image_id: int) -> tuple[Supervision, int]:
        quantised = codec.decode_quantised_supervision(
            self._supervision[image_id], self._class_count, self.get_grid_size(image_id)
        )
        return quantised, sum(tensor.nbytes for tensor in vars(quantised).values())
