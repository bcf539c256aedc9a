import numpy as np
import pytest
import torch
from PIL import Image

from ucda.common.data.codec import encode_supervision
from ucda.common.data.images import encode_image
from ucda.common.data.supervision import Supervision
from ucda.common.store import Store
from ucda.common.training.crop_dataset import CropDataset
from ucda.server.run.recipe import Workload, resolve_settings


def test_crops_flips_and_scaling_keep_labels_aligned_with_pixels(tmp_path):
    images = Store(tmp_path / "images")
    supervision = Store(tmp_path / "supervision")
    rng = np.random.default_rng(0)
    for image_id, (height, width) in enumerate([(61, 90), (64, 96), (70, 41)]):
        mask = rng.integers(2, size=(24, 24), dtype=np.uint8).repeat(4, 0).repeat(4, 1)[:height, :width]
        images[image_id] = encode_image(Image.fromarray(255 * mask).convert("RGB"), 1024)
        supervision[image_id] = encode_supervision(Supervision.from_mask(torch.from_numpy(mask), 2))
    config = resolve_settings(
        {"refine": {"batch_size": 4, "crop": (48, 64)}}, Workload("cuda"), "test"
    ).refine
    dataset = CropDataset(images, supervision, 2, config, seed=0)
    batch_shapes = set()
    for step in range(20):
        batch = dataset[step]
        batch_shapes.add(batch.images.shape)
        pixel_labels = batch.target.label.repeat_interleave(4, 1).repeat_interleave(4, 2)
        assert torch.equal(batch.images[:, 0] > 127, pixel_labels == 1)
    assert batch_shapes == {(4, 3, 48, 64), (4, 3, 48, 40)}
    for scale in (0.5, 1.4):
        batch = CropDataset(images, supervision, 2, config, seed=0, scale=scale)[0]
        assert ((batch.images[:, 0, 2::4, 2::4] > 127) == batch.target.label).float().mean() > 0.7


@pytest.mark.parametrize("scale", [1, 0.5])
def test_rare_class_sampling_finds_a_small_object_in_one_of_many_frames(tmp_path, scale):
    images = Store(tmp_path / "images")
    supervision = Store(tmp_path / "supervision")
    for image_id in range(10):
        mask = np.zeros((256, 512), np.uint8)
        mask[200:208, 496:504] = image_id == 7
        images[image_id] = encode_image(Image.fromarray(255 * mask).convert("RGB"), 1024)
        supervision[image_id] = encode_supervision(Supervision.from_mask(torch.from_numpy(mask), 2))
    config = resolve_settings(
        {"refine": {"batch_size": 8, "crop": (32, 32)}}, Workload("cuda"), "test"
    ).refine

    def count_crops_with_object(rare_class_fraction):
        dataset = CropDataset(
            images, supervision, 2, config, 0, scale, rare_class_fraction=rare_class_fraction
        )
        return sum(int(dataset[step].target.label.amax((1, 2)).sum()) for step in range(20))

    assert count_crops_with_object(0) <= 1
    assert 60 < count_crops_with_object(1) < 100  # one of two classes, in 160 crops
