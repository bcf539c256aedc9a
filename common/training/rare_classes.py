"""Rare-class sampling: centring crops on a class that is drawn uniformly, whatever its area."""

from collections.abc import Callable, Sequence
from math import ceil

import numpy as np
from torch import Tensor

from ucda.common.data.supervision import VOID

_MAX_INDEXED_IMAGES = 2_000


class ClassIndex:
    """The number of cells of each class in each image, for an evenly spaced sample of the images."""

    def __init__(self, image_ids: Sequence[int], read_class_ids: Callable[[int], Tensor]) -> None:
        self._image_ids = image_ids[:: ceil(len(image_ids) / _MAX_INDEXED_IMAGES)]
        self._cell_counts = np.stack(
            [
                np.bincount(read_class_ids(image_id).numpy().ravel(), minlength=VOID + 1)[:VOID]
                for image_id in self._image_ids
            ]
        )
        self.class_ids = np.flatnonzero(self._cell_counts.sum(0))
        """The classes that occur."""

    def sample_image(self, rng: np.random.Generator) -> tuple[int, int]:
        """Return a uniformly drawn class id, and an image id drawn in proportion to that class's area."""
        class_id = int(rng.choice(self.class_ids))
        counts = self._cell_counts[:, class_id]
        return class_id, self._image_ids[rng.choice(len(counts), p=counts / counts.sum())]
