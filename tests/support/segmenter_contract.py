"""The behaviour that every Segmenter must have, and the inputs to test it with."""

import torch
from torch.nn.functional import avg_pool2d
from torch.testing import assert_close
from torchvision.transforms.functional import normalize


def create_image_batch(height, width):
    """Return the same random (1, 3, height, width) uint8 batch on every call."""
    return torch.randint(256, (1, 3, height, width), generator=torch.Generator().manual_seed(0)).byte()


def normalise_images(images):
    """Apply ImageNet's normalisation to uint8 images."""
    return normalize(images / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def assert_segmenter_contract(model, is_trainable=True, batch_size=1):
    """Check the logits' shape, the grid logits, and that both the backbone and the head get gradients."""
    for size in [(61, 90), (16, 16), (70, 41)]:
        images = create_image_batch(*size)
        logits = model.eval()(images)
        assert logits.shape == (1, len(model.classes), *size)
        expected_grid_logits = avg_pool2d(logits, 4, ceil_mode=True)
        assert_close(model.compute_grid_logits(images), expected_grid_logits, atol=1e-4, rtol=1e-4)
    if not is_trainable:
        return
    images = create_image_batch(16, 16).repeat(batch_size, 1, 1, 1)
    model.train().compute_grid_logits(images).square().mean().backward()
    names_with_gradient = [
        name for name, parameter in model.net.native.named_parameters() if parameter.grad is not None
    ]
    assert {name.startswith(model.net.backbone_prefix) for name in names_with_gradient} == {True, False}
