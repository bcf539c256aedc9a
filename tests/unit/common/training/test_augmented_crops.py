import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d

from ucda.common.data.codec import encode_supervision
from ucda.common.data.images import encode_image
from ucda.common.data.supervision import VOID, Supervision
from ucda.common.store import Store
from ucda.common.training.augmented_crops import AugmentedCropDataset
from ucda.common.training.trainer import TrainingConfig

CONFIG = TrainingConfig(
    steps=1, batch_size=4, crop=(64, 80), optimiser="sgd", backbone_lr=0, head_lr=0, weight_decay=0
)


class CoordinateFeatures:
    """Each token holds the (row, column) of its centre in a frame of 120×200, which is padded to 128×208."""

    def compute_input_size(self, frame_size):
        return frame_size

    def __getitem__(self, image_id):
        rows, columns = (torch.arange(8) + 0.5) * 16, (torch.arange(13) + 0.5) * 16
        return [torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1)]


@pytest.fixture
def dataset(tmp_path):
    """The red and green channels hold each pixel's row and column. Class 1 is blue, and the top is void."""
    mask = np.zeros((120, 200), np.uint8)
    mask[48:80, 120:160] = 1
    pixels = np.stack([*np.indices(mask.shape), 255 * mask], -1).astype(np.uint8)
    mask[:16] = VOID
    images, supervision = Store(tmp_path / "images"), Store(tmp_path / "supervision")
    images[0] = encode_image(Image.fromarray(pixels), 200)
    supervision[0] = encode_supervision(Supervision.from_mask(torch.from_numpy(mask), 2))
    return AugmentedCropDataset(
        images, supervision, 2, CONFIG, 0, features=CoordinateFeatures(), rare_class_fraction=0.5
    )


def test_pixels_labels_and_features_stay_aligned_under_scaling_and_flips(dataset):
    column_steps = []
    for step in range(10):
        batch = dataset[step]
        rows, _, blue = avg_pool2d(batch.images.float(), 4).unbind(1)
        assert (batch.probabilities[:, 1] - blue / 255).abs().mean() < 0.02
        coverage = batch.probabilities.sum(1)
        assert not coverage[rows < 12].any()
        assert coverage[rows > 20].min() > 0.999
        assert (avg_pool2d(batch.images[:, :2].float(), 16) - batch.features[0]).abs().mean() < 1.5
        column_steps += batch.images[:, 1].float().diff().mean((1, 2)).tolist()
    assert min(column_steps) < -1 < -0.8 < min(map(abs, column_steps)) < 0.8 < 1 < max(column_steps)


def test_pasted_class_brings_its_labels(dataset):
    plain_area = sum(dataset[step].probabilities[:, 1].sum() for step in range(10))
    dataset.pasted_class_ids = [1]
    batches = [dataset[step] for step in range(10)]
    assert sum(batch.probabilities[:, 1].sum() for batch in batches) > 1.2 * plain_area
    for batch in batches:
        assert (batch.probabilities[:, 1] - avg_pool2d(batch.images[:, 2] / 255, 4)).abs().mean() < 0.03


def test_shards_partition_the_batch(dataset):
    assert torch.equal(dataset.select_shard(1, 2)[3].images, dataset[3].images[1::2])
