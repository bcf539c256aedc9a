import torch
from PIL import Image

from ucda.server.report import gallery, gallery_frame


def test_gallery_of_noise_fits_in_the_report_size_limit():
    """The gallery may use 8.5 MB of the report's 10 MB."""
    layer_url = gallery._encode_layer(torch.randint(255, (1024, 1024)), gallery.create_owner_classes(255))
    pixels = torch.randint(2, (gallery_frame._PHOTO_SIDE, gallery_frame._PHOTO_SIDE, 3)).byte().numpy() * 255
    photo_url = gallery_frame.encode_photo(Image.fromarray(pixels))
    frame_bytes = (gallery._MAX_SOURCES + 3) * len(layer_url) + len(photo_url)
    assert 2 * gallery._FRAMES_PER_SECTION * frame_bytes < 8.5e6
