import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

from ucda.common.models.backbone import Backbone


@pytest.fixture(scope="module")
def backbones():
    """The same frozen ViT, without tiles and with 2 × 2."""
    whole, tiled = (Backbone("test_vit", frozen=True, tiles=tiles).eval() for tiles in (1, 2))
    tiled.load_state_dict(whole.state_dict())
    return whole, tiled


def test_tiled_features_are_each_tiles_own_and_the_last_layer_adds_the_frames_context(backbones):
    whole, tiled = backbones
    images = torch.randn(2, 3, 48, 64)
    detail, last = tiled(images)
    tile_detail, tile_last = whole(images[..., 24:, :32])
    context = interpolate(whole(avg_pool2d(images, 2))[1], scale_factor=2, mode="bilinear")
    torch.testing.assert_close(detail[..., 3:, :4], tile_detail, atol=1e-4, rtol=0)
    torch.testing.assert_close(last[..., 3:, :4], (tile_last + context[..., 3:, :4]) / 2, atol=1e-4, rtol=0)


def test_tiles_do_not_change_the_token_grid(backbones):
    images = torch.randn(1, 3, 40, 56)
    whole_shapes, tiled_shapes = ([level.shape for level in backbone(images)] for backbone in backbones)
    assert tiled_shapes == whole_shapes
