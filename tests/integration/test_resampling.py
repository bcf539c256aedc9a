"""Upsampling logits in bands of rows."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import avg_pool2d

from ucda.api.predictor import Predictor
from ucda.common.data.class_map import ClassMap
from ucda.common.data.classes import ClassSet
from ucda.common.models import segmenter
from ucda.common.models.resampling import build_band_matrices
from ucda.common.models.segmenter import Net, Preprocessing, Segmenter

CLASSES = ClassSet(classes=list("abcd"))
MERGING_CLASS_MAP = ClassMap(groups=((2,), (5, 6)), channels=((0, 3), (1,)), ignored=(2,))


class PoolingNet(Net):
    size_multiple = 8

    def __init__(self, stride, align_corners):
        super().__init__()
        self.stride = stride
        self.align_corners = align_corners

    def forward(self, images):
        pooled = avg_pool2d(images, self.stride)
        return torch.cat([pooled, -pooled[:, :1]], 1)


@given(
    size=st.tuples(st.integers(16, 70), st.integers(16, 70)),
    height=st.sampled_from([None, 16, 45, 100]),
    net=st.builds(PoolingNet, st.sampled_from([1, 4, 8]), st.booleans()),
    max_band_elements=st.sampled_from([1, 3000, 10**6]),
    class_map=st.sampled_from([None, MERGING_CLASS_MAP]),
)
def test_banded_class_ids_match_argmax_of_full_logits(size, height, net, max_band_elements, class_map):
    model = Segmenter(net, CLASSES, Preprocessing(height=height))
    images = torch.randint(256, (2, 3, *size), generator=torch.Generator().manual_seed(0)).byte()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(segmenter._MAX_BAND_ELEMENTS, "cpu", max_band_elements)
        logits = model(images)
        class_ids = model.predict_class_ids(images, class_map=class_map)
    expected_ids = class_map.compute_class_ids(logits) if class_map else logits.argmax(1)
    assert class_ids.shape == expected_ids.shape
    assert (class_ids != expected_ids).sum() <= 1  # rounding may break one tie differently


def test_band_matrix_size_is_bounded_for_very_tall_frame(monkeypatch, tmp_path):
    image_heights = []

    def build_bounded_band_matrices(axis, *arguments):
        image_heights.append(axis.image)
        assert axis.image <= 8192
        return build_band_matrices(axis, *arguments)

    monkeypatch.setattr(segmenter, "build_band_matrices", build_bounded_band_matrices)
    model = Segmenter(PoolingNet(4, False), CLASSES, Preprocessing())
    predictor = Predictor(
        path=tmp_path,
        device=model.device,
        model=model,
        source=None,
        classes=CLASSES,
        class_map=model.match_classes(CLASSES),
        ignore_masks=None,
        window=None,
    )
    class_ids = predictor.predict_mask(Image.new("RGB", (16, 200_000), "red"))
    assert image_heights
    assert class_ids.shape == (200_000, 16)
    assert not class_ids.any()
