import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from ucda.common.data.codec import decode_supervision, encode_supervision
from ucda.common.data.images import encode_image
from ucda.common.data.supervision import Supervision
from ucda.common.store import Store
from ucda.common.training import frame_reader

CLASS_COUNT = 5
GRID_SIZE = (16, 24)


@pytest.fixture
def stores(tmp_path):
    images, supervision = Store(tmp_path / "images"), Store(tmp_path / "supervision")
    torch.manual_seed(0)
    for image_id, uncertain_fraction in enumerate([0.5, 0]):
        images[image_id] = encode_image(Image.new("RGB", (96, 64), (200 * image_id, 0, 0)), 96)
        uncertain = torch.rand(GRID_SIZE) < uncertain_fraction
        distributions = torch.randn(2, int(uncertain.sum()), CLASS_COUNT).softmax(-1)
        labels = torch.randint(CLASS_COUNT, GRID_SIZE, dtype=torch.uint8)
        supervision[image_id] = encode_supervision(Supervision(labels, uncertain, *distributions))
    return images, supervision


def create_reader(stores):
    frame_sizes, scaled_sizes = (dict.fromkeys([0, 1], size) for size in [(64, 96), (32, 48)])
    return frame_reader.FrameReader(*stores, CLASS_COUNT, frame_sizes, scaled_sizes)


@pytest.mark.parametrize("image_id", [0, 1])
def test_crop_equals_that_of_the_fully_decoded_supervision(stores, image_id):
    reader = create_reader(stores)
    expected = decode_supervision(stores[1][image_id], CLASS_COUNT, GRID_SIZE)
    cell_indices = torch.arange(16 * 24).view(GRID_SIZE)[3:9, 5:20].flip(1)
    assert_close(
        vars(reader.read_supervision(image_id, cell_indices)), vars(expected.gather_cells(cell_indices))
    )
    assert torch.equal(reader.read_class_ids(image_id), expected.label)


def test_frames_beyond_the_cache_limit_are_decoded_again(stores, monkeypatch):
    monkeypatch.setattr(frame_reader, "_MAX_PIXEL_BYTES", 3 * 32 * 48)
    reader = create_reader(stores)
    cached, uncached = reader.read_pixels(0), reader.read_pixels(1)
    assert reader.read_pixels(0) is cached
    assert reader.read_pixels(1) is not uncached
    assert torch.equal(reader.read_pixels(1), uncached)
