import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.dataset_layouts import CITYSCAPES, LAYOUTS, write_dataset
from ucda.common.data.labelled_dataset import LabelledDataset, read_pair
from ucda.common.data.mask_reader import MaskReader
from ucda.common.data.masks import save_upright_mask
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError


@pytest.mark.parametrize("name", LAYOUTS)
def test_masks_are_paired_and_decoded_in_each_layout(tmp_path, name):
    dataset, expected_masks = write_dataset(tmp_path, name)
    encodings = [name]
    if name in ("cityscapes", "acdc"):
        encodings.append("cityscapes-train-ids")
    for encoding in encodings:
        mask_reader = MaskReader.create(encoding, CITYSCAPES)
        pairs = LabelledDataset(dataset.images, dataset.labels, encoding).pairs
        assert np.array_equal([read_pair(*pair, mask_reader)[1] for pair in pairs], expected_masks)


@pytest.mark.parametrize(
    ("actual_encoding", "declared_encoding"), [("bdd100k", "cityscapes"), ("synscapes", "bdd100k")]
)
def test_label_ids_and_train_ids_are_distinguished_without_void_pixels(
    tmp_path, actual_encoding, declared_encoding
):
    dataset, _ = write_dataset(tmp_path, actual_encoding)
    with pytest.raises(UserError, match=r"0.png: .* It matches --encoding cityscapes"):
        MaskReader.create(declared_encoding, CITYSCAPES).read(dataset.labels / "0.png")


def test_camvid_colours_are_decoded(tmp_path, camvid11):
    Image.fromarray(np.array([[[128, 0, 192], [64, 192, 0], [0, 0, 0]]], np.uint8)).save(tmp_path / "a_L.png")
    assert MaskReader.create("camvid", camvid11).read(tmp_path / "a_L.png").tolist() == [[3, 1, VOID]]


def test_small_size_mismatch_is_accepted_only_for_gta5(tmp_path):
    image_path = tmp_path / "image.png"
    mask_path = tmp_path / "mask.png"
    Image.new("RGB", (195, 104)).save(image_path)
    Image.new("L", (191, 105), 7).save(mask_path)
    assert read_pair(image_path, mask_path, MaskReader.create("gta5", CITYSCAPES))[1].shape == (104, 195)
    with pytest.raises(UserError, match="must have its image's size"):
        read_pair(image_path, mask_path, MaskReader.create("cityscapes", CITYSCAPES))


def write_rotated_pair(directory, orientation, mask_pixels):
    """Write an image that is stored as 3×2 pixels with `orientation`, and an untagged mask."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.new("RGB", (3, 2)).save(directory / "image.jpg", exif=exif)
    Image.fromarray(mask_pixels).save(directory / "mask.png")
    return directory / "image.jpg", directory / "mask.png"


STORED_MASK = np.arange(6, dtype=np.uint8).reshape(2, 3)


@pytest.mark.parametrize(
    ("orientation", "upright_mask"),
    [(5, STORED_MASK.T), (6, np.rot90(STORED_MASK, -1)), (8, np.rot90(STORED_MASK))],
)
def test_untagged_mask_follows_the_pixels_that_it_fits(tmp_path, camvid11, orientation, upright_mask):
    for pixels in (STORED_MASK, upright_mask):
        pair = write_rotated_pair(tmp_path, orientation, pixels)
        assert np.array_equal(read_pair(*pair, MaskReader.create("camvid11", camvid11))[1], upright_mask)


def test_mask_that_fits_both_orientations_needs_a_declaration_or_a_tag(tmp_path, camvid11):
    pair = write_rotated_pair(tmp_path, 3, STORED_MASK)
    with pytest.raises(UserError, match=r"mask.png: .* fits both .*NAME:upright"):
        read_pair(*pair, MaskReader.create("camvid11", camvid11))
    for encoding, expected in [
        ("camvid11:upright", STORED_MASK),
        ("camvid11:stored", STORED_MASK[::-1, ::-1]),
    ]:
        assert np.array_equal(read_pair(*pair, MaskReader.create(encoding, camvid11))[1], expected)
    with pair[1].open("wb") as file:
        save_upright_mask(Image.fromarray(STORED_MASK), file)
    assert np.array_equal(read_pair(*pair, MaskReader.create("camvid11", camvid11))[1], STORED_MASK)
