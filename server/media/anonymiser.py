"""The built-in anonymiser: it blurs the head of each detected person and the plate area of each vehicle."""

from dataclasses import dataclass
from importlib import import_module
from math import ceil, floor
from typing import Any

import torch
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torchvision.transforms.functional import normalize

from ucda.common.data.images import convert_to_tensor
from ucda.common.errors import UserError, get_first_line
from ucda.common.models.device import Device
from ucda.common.models.hub import find_cached_file, silence_transformers

DETECTOR = "facebook/detr-resnet-50"
_VEHICLE_NAMES = ("car", "truck", "bus", "motorcycle")
# A false detection costs a little accuracy and a miss leaks a face, so these are far below the usual 0.7.
_MIN_PERSON_PROBABILITY = 0.15
_MIN_VEHICLE_PROBABILITY = 0.3
_MAX_ZOOM = 2
_MAX_SHORT_SIDE = 800
_MAX_LONG_SIDE = 1333
# A head fills about half of its region, so it becomes three or four cells high.
_CELLS_ACROSS_HEAD = 6
# The detector's box often ends at the shoulders of a person whose head is dark.
_HEAD_MARGIN_FRACTION = 0.7
# A plate's characters are about 5% of a car's height, so each becomes one cell. Larger cells cost accuracy.
_PLATE_CELL_FRACTION = 0.05


@dataclass(frozen=True)
class Region:
    box: tuple[float, float, float, float]
    """Left, top, right and bottom, in pixels."""
    cell_size: float
    """The side of the squares to whose mean colours the region is reduced."""


class DetectorAnonymiser:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._model = _load_detector().to(device.torch_device).eval()

    def __call__(self, image: Image.Image) -> Image.Image:
        return blur_regions(image, self.find_regions(image))

    @torch.inference_mode()
    def find_regions(self, image: Image.Image) -> list[Region]:
        scale = min(_MAX_ZOOM, _MAX_SHORT_SIDE / min(image.size), _MAX_LONG_SIDE / max(image.size))
        resized_image = image.resize((ceil(scale * image.width), ceil(scale * image.height)))
        pixels = normalize(
            convert_to_tensor(resized_image) / 255, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
        )
        output = self._model(pixels[None].to(self._device.torch_device, memory_format=torch.channels_last))
        probabilities = output.logits[0].softmax(-1).cpu()
        boxes = output.pred_boxes[0].cpu() * torch.tensor(2 * image.size)
        label_ids = self._model.config.label2id
        is_person = probabilities[:, label_ids["person"]] > _MIN_PERSON_PROBABILITY
        is_vehicle = (
            probabilities[:, [label_ids[name] for name in _VEHICLE_NAMES]].sum(1) > _MIN_VEHICLE_PROBABILITY
        )
        return [
            *(locate_plates(*box) for box in boxes[is_vehicle].tolist()),
            *(locate_head(*box) for box in boxes[is_person].tolist()),
        ]


def locate_head(centre_x: float, centre_y: float, width: float, height: float) -> Region:
    """The head is at the top of a person's box. It fills more of a wide box, which shows only a torso."""
    head_height = min(height, max(0.25 * height, 0.7 * width))
    top = centre_y - height / 2
    margin = _HEAD_MARGIN_FRACTION * head_height
    box = (centre_x - 0.6 * width, top - margin, centre_x + 0.6 * width, top + head_height)
    return Region(box, head_height / _CELLS_ACROSS_HEAD)


def locate_plates(centre_x: float, centre_y: float, width: float, height: float) -> Region:
    """Seen at an angle, a plate can be anywhere across the lower part of a vehicle's box."""
    box = (centre_x - width / 2, centre_y - 0.2 * height, centre_x + width / 2, centre_y + height / 2)
    return Region(box, _PLATE_CELL_FRACTION * max(height, width / 3))


def blur_regions(image: Image.Image, regions: list[Region]) -> Image.Image:
    """Average each region over its cells. Unlike a Gaussian blur, that cannot be deconvolved."""
    blurred_image = image.copy()
    for region in regions:
        left, top, right, bottom = region.box
        box = (
            max(0, floor(left)),
            max(0, floor(top)),
            min(image.width, ceil(right)),
            min(image.height, ceil(bottom)),
        )
        if box[0] < box[2] and box[1] < box[3] and region.cell_size > 1:
            crop = blurred_image.crop(box)
            columns, rows = (max(1, round(side / region.cell_size)) for side in crop.size)
            cells = crop.resize((columns, rows), Image.Resampling.BOX)
            blurred_image.paste(cells.resize(crop.size, Image.Resampling.BILINEAR), box)
    return blurred_image


@silence_transformers()
def _load_detector() -> Any:
    transformers: Any = import_module("transformers")  # it takes seconds to import

    cached_weights = find_cached_file(DETECTOR, "model.safetensors")
    try:
        model, loading_info = transformers.DetrForObjectDetection.from_pretrained(
            cached_weights.parent if cached_weights else DETECTOR,
            use_safetensors=True,
            output_loading_info=True,
        )
        if loading_info["missing_keys"]:
            raise ValueError("its weights are incomplete")
    except Exception as error:  # transformers and the hub client raise many exception types
        raise UserError(
            f"Cannot load {DETECTOR}, which finds the faces and plates to blur, so nothing was sent "
            f"({get_first_line(error)}). Make it available, or give your own --anonymiser, or --no-blur."
        ) from error
    return model
