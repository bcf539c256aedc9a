"""Loading a run, a model directory, a source file or an ONNX export as one kind of predictor."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucda.api.arguments import (
    ClassesSource,
    DeviceName,
    StrPath,
    isolate_call,
    parse_integer,
    resolve_classes,
)
from ucda.clients.source_file import Source
from ucda.common.data.class_map import ClassMap
from ucda.common.data.classes import ClassSet
from ucda.common.data.grid import Size, compute_working_size
from ucda.common.data.images import (
    MAX_PIXELS,
    compute_file_digest,
    convert_to_image,
    convert_to_tensor,
    get_image_size,
    read_image,
)
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError, prefix_errors
from ucda.common.models.device import Device, run_in_fitting_batches, select_device
from ucda.common.models.onnx_model import OnnxModel
from ucda.common.models.segmenter import MAX_SCALE, MIN_SCALE, Segmenter
from ucda.common.models.serialisation import CONFIG_FILE, WEIGHTS_FILE
from ucda.common.models.serialisation import load_model as load_student
from ucda.server.media.ignore_mask import IgnoreMask, IgnoreMasks
from ucda.server.run.directory import RunDirectory
from ucda.server.run.stored_run import require_student
from ucda.server.serving.sliding_window import predict_in_windows

ImageSource = StrPath | Image.Image | np.ndarray | Tensor


@dataclass(frozen=True)
class Predictor:
    """A loaded model. `predict_mask` and `class_names` are its public interface."""

    path: Path
    device: Device = field(repr=False)
    model: Segmenter | OnnxModel = field(repr=False)
    source: Source | None = field(repr=False)
    classes: ClassSet = field(repr=False)
    class_map: ClassMap = field(repr=False)
    ignore_masks: IgnoreMasks | None = field(default=None, repr=False)
    window: int | None = field(default=None, repr=False)
    scale: float = field(default=1, repr=False)
    working_side: int | None = field(default=None, repr=False)
    """If set, `scale` applies to frames reduced to this longest side, as it does in a run."""

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each class id that `predict_mask` returns."""
        return self.classes.classes

    def predict_mask(self, image: ImageSource) -> np.ndarray:
        """Return each pixel's class id as an (H, W) uint8 array, with 255 where the model abstains.

        `image` is a path, a PIL image, or an RGB array or tensor of shape (H, W, 3) or (3, H, W), which
        holds integers from 0 to 255 or floats from 0 to 1.
        """
        path = Path(image) if isinstance(image, str | os.PathLike) else None
        if path:
            rgb_image = read_image(path)
        else:
            with prefix_errors("image"):
                rgb_image = convert_to_image(image)
        self.check_image(path, rgb_image)
        return self.predict_class_ids(rgb_image, path).numpy()

    def find_ignore_mask(self, path: Path | None) -> IgnoreMask | None:
        """`path` is the image or video that a frame is from, if there is one."""
        return self.ignore_masks.find_mask(path) if self.ignore_masks else None

    def check_image(self, path: Path | None, image: Image.Image) -> None:
        """Raise a UserError that starts with `path` if the image cannot be predicted."""
        with prefix_errors(path or "image"):
            self.check_size(image, MAX_PIXELS)
            if ignore_mask := self.find_ignore_mask(path):
                ignore_mask.get_mask_for_image(image)

    def check_size(self, image: Image.Image, max_pixels: int) -> None:
        """An export never enlarges a frame beyond its training size, but may have a fixed size."""
        if isinstance(self.model, Segmenter):
            self.model.check_frame_size(get_image_size(image), max_pixels)
        else:
            self.model.check_frame_size(get_image_size(image))

    def predict_class_ids(self, image: Image.Image, path: Path | None = None) -> Tensor:
        """Return the class ids of an RGB image, (H, W) uint8."""
        return self.predict_batch([image], [path])[0]

    def predict_stream[Key](
        self, keyed_images: Iterable[tuple[Key, Image.Image]], get_path: Callable[[Key], Path]
    ) -> Iterator[tuple[Key, Image.Image, Tensor]]:
        """Yield each key and image with its class ids. Consecutive images of equal size are batched."""

        def predict_items(items: Sequence[tuple[Key, Image.Image]]) -> Tensor:
            return self.predict_batch([image for _, image in items], [get_path(key) for key, _ in items])

        for batch in self.device.batch_by_size(keyed_images, lambda item: item[1].size):
            keys, images = zip(*batch, strict=True)
            yield from zip(keys, images, run_in_fitting_batches(predict_items, batch), strict=True)

    @torch.inference_mode()
    def predict_batch(self, images: Sequence[Image.Image], paths: Sequence[Path | None] = ()) -> Tensor:
        """Return the class ids of images of equal size, (B, H, W) uint8."""
        masks = list(map(self.find_ignore_mask, paths or [None] * len(images)))
        inputs = [
            mask.blank_image(image) if mask else image for mask, image in zip(masks, images, strict=True)
        ]
        if isinstance(self.model, OnnxModel):
            class_ids = self.class_map.build_id_table()[torch.stack(list(map(self.model, inputs))).int()]
        else:
            pixels = torch.stack(list(map(convert_to_tensor, inputs)))
            with self.device.make_current():
                scale = self._compute_input_scale(self.model, get_image_size(images[0]))
                class_ids = predict_in_windows(self.model, pixels, self.class_map, self.window, scale)
        for image_class_ids, mask in zip(class_ids, masks, strict=True):
            if mask:
                image_class_ids.masked_fill_(mask.get_mask_for_image(images[0]), VOID)
        return class_ids

    def _compute_input_scale(self, model: Segmenter, frame_size: Size) -> float:
        working_size = compute_working_size(frame_size, self.working_side or max(frame_size))
        input_side = max(working_size) * model.compute_scale(working_size)
        reduction = input_side / (max(frame_size) * model.compute_scale(frame_size))
        return min(MAX_SCALE, max(MIN_SCALE, self.scale * reduction))

    def compute_model_digest(self) -> str:
        if isinstance(self.model, OnnxModel):
            return compute_file_digest(self.path)
        if self.source:
            return self.source.compute_digest(self.model)
        directory = find_model_directory(self.path)
        return "-".join(compute_file_digest(directory / name) for name in (WEIGHTS_FILE, CONFIG_FILE))


@isolate_call
def load_model(
    model: StrPath | Predictor,
    *,
    classes: ClassesSource | None = None,
    ignore_mask: StrPath | None = None,
    window: int | None = None,
    device: DeviceName = "auto",
) -> Predictor:
    """Load a model for prediction.

    Args:
        model: A run, a model directory, a source file or an ONNX export. A model that is already loaded
            keeps its weights, its device and every option that is not given.
        classes: The classes to predict in, instead of the model's own.
        ignore_mask: An image that is white where every frame is to be ignored, or a directory with
            one such image for each subdirectory or video.
        window: The side of the sliding window, in pixels. By default only huge frames use one.
        device: "auto", "cpu", "cpu-float32", "cuda" or "cuda:N".
    """
    class_set = None if classes is None else resolve_classes(classes)
    masks = None if ignore_mask is None else IgnoreMasks(Path(ignore_mask))
    window = None if window is None else parse_integer("window", window, 64)
    predictor = (
        model
        if isinstance(model, Predictor)
        else _load_predictor(Path(model), select_device(device), class_set)
    )
    if window and isinstance(predictor.model, OnnxModel):
        raise UserError(f"{predictor.path}: an exported model takes whole frames. Drop --window.")
    if class_set and isinstance(model, Predictor):
        class_map = _match_classes(model.path, model.model, model.source, class_set)
        predictor = replace(predictor, classes=class_set, class_map=class_map)
    return replace(predictor, ignore_masks=masks or predictor.ignore_masks, window=window or predictor.window)


def _load_predictor(path: Path, device: Device, classes: ClassSet | None) -> Predictor:
    model: Segmenter | OnnxModel
    source = None
    if path.suffix.lower() == ".onnx":
        model = OnnxModel(path, device.torch_device)
    else:
        source = Source.read(path) if path.is_file() else None
        model = (source.load_model() if source else load_student(find_model_directory(path))).move_to(device)
    class_map = _match_classes(path, model, source, classes)
    return Predictor(path, device, model, source, classes or model.classes, class_map)


def _match_classes(
    path: Path, model: Segmenter | OnnxModel, source: Source | None, classes: ClassSet | None
) -> ClassMap:
    """A source file's [class_map] applies only if `classes` is given."""
    if source and classes and isinstance(model, Segmenter):
        return source.match_classes(model, classes)
    with prefix_errors(path):
        if isinstance(model, OnnxModel):
            return ClassMap.match_classes(model.classes, classes or model.classes)
        return model.match_classes(classes or model.classes)


def find_model_directory(path: Path) -> Path:
    """`path` is a run directory or a model directory."""
    run_directory = RunDirectory(path)
    for directory in (run_directory.model, path):
        if (directory / CONFIG_FILE).exists():
            return directory
    if run_directory.manifest_file.exists():
        require_student(run_directory)
    raise UserError(f"{path}: neither a run directory nor a source file. Check the path.")
