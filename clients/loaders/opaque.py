"""A model of unknown structure, whose properties are inferred from its output on a test image."""

from math import ceil
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import interpolate, one_hot, pad

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.outputs import MIN_PROBABILITY, Outputs, merge_queries, name_outputs, select_outputs
from ucda.common.data.grid import Size
from ucda.common.errors import UserError, get_first_line
from ucda.common.models.segmenter import Net

# The logit of a predicted class id, over 0 for the other classes. It is that of a confident softmax.
_CLASS_ID_LOGIT = 6.0
_MAX_SIGMOID_ERROR = 1e-6


class OpaqueNet(Net):
    fixed_size: Size | None = None
    """The only input size that the model accepts, if there is one."""
    input_range = (-2, 2)
    """The approximate range of the model's input values."""
    has_main_names = True
    """Whether an output named "logits" or "out" is known to be the main one."""
    is_tiled = False
    """Whether a frame is covered with windows of `fixed_size`, and not resized to it."""

    _output_kind: Literal["logits", "softmax", "sigmoid", "class ids", "queries"] = "logits"

    def run_model(self, images: Tensor) -> Any:
        """Return the model's own result for `images` (B, 3, H, W): a tensor, a sequence or a mapping."""
        raise NotImplementedError

    @property
    def returns_class_ids(self) -> bool:
        return self._output_kind == "class ids"

    @property
    def preprocessing_defaults(self) -> dict[str, Any]:
        """A tiled model sees frames at the height of its window."""
        return {"height": self.fixed_size[0]} if self.is_tiled and self.fixed_size else {}

    def list_notes(self) -> list[str]:
        notes = super().list_notes()
        if self._output_kind == "queries":
            notes.append("it predicts a class and a mask for each query")
        elif self._total_output_count > 1:
            notes.append(f"of its {self._total_output_count} outputs, '{self._output_names[0]}' is read")
        if self.returns_class_ids:
            notes.append("it returns class ids, so it counts as equally sure of every pixel")
        if self.fixed_size:
            action = "covered with windows of" if self.is_tiled else "resized to"
            notes.append(f"frames are {action} {self.fixed_size[1]}×{self.fixed_size[0]}")
        return notes

    def forward(self, images: Tensor) -> Tensor:
        if self.fixed_size and self.is_tiled:
            return self._predict_windows(images, self.fixed_size)
        if self.fixed_size:
            images = interpolate(images, self.fixed_size, mode="bilinear", antialias=True)
        return self._compute_logits(images)

    def _predict_windows(self, images: Tensor, window_size: Size) -> Tensor:
        """Return the log of the mean score over evenly spaced windows, at the size of `images`."""
        height, width = images.shape[-2:]
        window_height, window_width = window_size
        images = pad(
            images, (0, max(0, window_width - width), 0, max(0, window_height - height)), "replicate"
        )
        score_sum = images.new_zeros(len(images), self._channel_count, *images.shape[-2:])
        window_counts = images.new_zeros(images.shape[-2:])
        for rows in _list_windows(height, window_height):
            for columns in _list_windows(width, window_width):
                logits = self._compute_logits(images[..., rows, columns]).float()
                scores = logits.sigmoid() if self.has_sigmoid_outputs else logits.softmax(1)
                score_sum[..., rows, columns] += interpolate(scores, window_size, mode="bilinear")
                window_counts[rows, columns] += 1
        scores = (score_sum / window_counts)[..., :height, :width]
        return (
            scores.logit(_MAX_SIGMOID_ERROR) if self.has_sigmoid_outputs else (scores + MIN_PROBABILITY).log()
        )

    def _compute_logits(self, images: Tensor) -> Tensor:
        return self._convert_outputs(name_outputs(self.run_model(images)))

    def _convert_outputs(self, outputs: Outputs) -> Tensor:
        if self._output_kind == "queries":
            class_logits, masks = (outputs[name] for name in self._output_names)
            return merge_queries(class_logits, masks, self._has_sigmoid_queries)
        output = self._move_channels_first(outputs[self._output_names[0]])
        if self.returns_class_ids:
            return self._convert_class_ids(output[:, 0].long())
        scores = output / 255 if output.dtype == torch.uint8 else output.float()
        if self._output_kind == "softmax":
            return (scores + MIN_PROBABILITY).log()
        return scores.logit(_MAX_SIGMOID_ERROR) if self._output_kind == "sigmoid" else scores

    def _move_channels_first(self, output: Tensor) -> Tensor:
        if output.ndim == 3:
            return output[:, None]
        return output.movedim(-1, 1) if self._is_channels_last else output

    def _convert_class_ids(self, class_ids: Tensor) -> Tensor:
        if self._channel_count == 2:  # such masks hold 0 and 1, or 0 and 255
            class_ids = class_ids.masked_fill(class_ids == 255, 1)
        invalid_ids = class_ids[(class_ids < 0) | (class_ids >= self._channel_count)]
        if len(invalid_ids):
            raise UserError(
                f"the model returns the class id {int(invalid_ids[0])}, but `classes` has "
                f"{self._channel_count} names. List one name for each id, from 0."
            )
        return _CLASS_ID_LOGIT * one_hot(class_ids, self._channel_count).movedim(-1, 1).float()

    @torch.no_grad()
    def run_test_image(self) -> tuple[Outputs, Size]:
        """Return the model's outputs for one image, and the size of that image."""
        height = 2 * self.size_multiple * (1 + 32 // self.size_multiple)
        height, width = self.fixed_size or (height, 2 * height)
        try:
            image = torch.linspace(*self.input_range, 3 * height * width).view(1, 3, height, width)
            return name_outputs(self.eval().run_model(image)), (height, width)
        except Exception as error:  # the owner's code may raise any exception
            raise UserError(
                f"the model fails on a {width}×{height} image: {get_first_line(error)}"
            ) from error

    def predicts_finite_logits(self) -> bool:
        return bool(self._convert_outputs(self.run_test_image()[0]).isfinite().all())

    def inspect_outputs(self, spec: ModelSpec, class_count: int | None) -> int:
        """Find the main output, its layout and its meaning, and return its number of class channels.

        `class_count` is the number of declared classes. Without it, a model of class ids has 0 channels.
        """
        outputs, image_size = self.run_test_image()
        self._total_output_count = len(outputs)
        self._output_names = select_outputs(outputs, spec.output_names, class_count, self.has_main_names)
        output = outputs[self._output_names[0]]
        if len(self._output_names) == 2:
            self._output_kind = "queries"
            self._has_sigmoid_queries = spec.activation == "sigmoid"
            self.has_sigmoid_outputs = False
            self._channel_count = self._convert_outputs(outputs).shape[1]
        elif output.ndim in (3, 4):
            self._is_channels_last = output.ndim == 4 and _is_channels_last(
                output, image_size, spec, class_count
            )
            self._inspect_scores(self._move_channels_first(output), spec, class_count)
        else:
            raise UserError(
                f"the model returns {output.dtype} {tuple(output.shape)}, "
                "expected scores (batch, classes, height, width)."
            )
        if self.fixed_size:
            self.is_tiled = (
                spec.fit == "tile" if spec.fit else self.is_tiled or self._output_kind == "queries"
            )
        return self._channel_count

    def _inspect_scores(self, output: Tensor, spec: ModelSpec, class_count: int | None) -> None:
        self._channel_count = output.shape[1]
        scores = output / 255 if output.dtype == torch.uint8 else output.float()
        is_integral = bool((output == output.long()).all())
        if self._channel_count == 1 and is_integral and (class_count != 2 or not output.is_floating_point()):
            self._output_kind = "class ids"
            self._channel_count = class_count or 0
        elif scores.min() >= 0 and scores.max() <= 1:
            tolerance = 1e-2 if output.is_floating_point() else self._channel_count / 255
            is_softmax = self._channel_count > 1 and (scores.sum(1) - 1).abs().max() < tolerance
            self._output_kind = "softmax" if is_softmax else "sigmoid"
        is_sigmoid = spec.activation == "sigmoid" if spec.activation else self._output_kind == "sigmoid"
        self.has_sigmoid_outputs = not self.returns_class_ids and (is_sigmoid or self._channel_count == 1)


def _is_channels_last(output: Tensor, image_size: Size, spec: ModelSpec, class_count: int | None) -> bool:
    """Tell the layout by the class count or else by the aspect ratio, whichever fits only one."""
    if spec.output_layout:
        return spec.output_layout == "NHWC"
    _, first, middle, last = output.shape
    height, width = image_size
    channel_counts = {1, class_count}
    for fits_first, fits_last in (
        (first in channel_counts, last in channel_counts),
        (abs(last * height / width - middle) <= 1, abs(middle * height / width - first) <= 1),
    ):
        if fits_first != fits_last:
            return fits_last
    if not fits_first:
        return False  # the declared classes are then compared with the usual layout
    raise UserError(
        f"the model returns the shape {tuple(output.shape)}, whose classes may be the second or the last "
        'axis. Write output_layout = "NCHW" or "NHWC" under [model].'
    )


def _list_windows(length: int, window_length: int) -> list[slice]:
    count = ceil(length / window_length)
    starts = [index * (length - window_length) // max(1, count - 1) for index in range(count)]
    return [slice(start, start + window_length) for start in starts]
