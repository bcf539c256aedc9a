"""Loads an ONNX model. It cannot be trained, so it is always a frozen teacher."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.opaque import OpaqueNet
from ucda.common.data.images import compute_file_digest
from ucda.common.errors import UserError, import_optional
from ucda.common.models.onnx_model import open_session
from ucda.common.models.segmenter import Preprocessing, Segmenter

_INPUT_DTYPES = {
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
    "tensor(double)": np.float64,
    "tensor(uint8)": np.uint8,
}
_RAW_PIXELS = {"range": 255, "mean": (0, 0, 0), "std": (1, 1, 1)}


class OnnxNet(OpaqueNet):
    has_main_names = False

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path
        self._session_device = torch.device("cpu")
        self.session = open_session(path, self._session_device)
        self.input, *extra_inputs = self.session.get_inputs()
        shape = self.input.shape
        if extra_inputs or len(shape) not in (3, 4) or self.input.type not in _INPUT_DTYPES:
            raise UserError(
                "the model must have one input: an image or a batch of them, as floats or uint8. "
                f"Got {1 + len(extra_inputs)} input(s); the first is {self.input.type} {shape}."
            )
        self._input_dtype = _INPUT_DTYPES[self.input.type]
        if self.takes_raw_pixels:
            self.input_range = (0, 255)
        self._batch_shape = [side if isinstance(side, int) else 1 for side in shape[:-3]]
        self._has_channels_last = shape[-1] == 3 and shape[-3] != 3
        input_size = shape[-3:-1] if self._has_channels_last else shape[-2:]
        self.fixed_size = tuple(input_size) if all(isinstance(side, int) for side in input_size) else None
        self.size_multiple = 1 if self.fixed_size else 32
        # The weights are not in the state dict, so this buffer lets a run detect a change to them.
        self.register_buffer("digest", torch.tensor(list(compute_file_digest(path).encode())))

    @property
    def takes_raw_pixels(self) -> bool:
        return self._input_dtype == np.uint8

    @property
    def preprocessing_defaults(self) -> dict[str, Any]:
        return super().preprocessing_defaults | (_RAW_PIXELS if self.takes_raw_pixels else {})

    def run_model(self, images: Tensor) -> dict[str, Tensor]:
        if images.device != self._session_device:
            self.session = open_session(self._path, images.device)
            self._session_device = images.device
        pixels = (images.movedim(1, -1) if self._has_channels_last else images).float().cpu()
        results = [self._run_image(image) for image in pixels]
        return {
            output.name: torch.stack([result[index] for result in results]).to(images.device)
            for index, output in enumerate(self.session.get_outputs())
        }

    def _run_image(self, image: Tensor) -> list[Tensor]:
        """Return each output for one image, without a batch axis."""
        if self.takes_raw_pixels:
            image = image.round().clamp(0, 255)
        batch: np.ndarray = np.ascontiguousarray(
            image.expand(*self._batch_shape, *image.shape), self._input_dtype
        )
        outputs = [torch.as_tensor(output) for output in self.session.run(None, {self.input.name: batch})]
        batch_size = self._batch_shape[0] if self._batch_shape else 1
        return [output[0] if output.ndim > 1 and len(output) == batch_size else output for output in outputs]


def _list_external_data(model_path: Path) -> list[str]:
    """Return the relative paths of the external data files that hold the weights of the ONNX graph."""
    tensors = import_optional("onnx", "onnx").load(model_path, load_external_data=False).graph.initializer
    return sorted(
        {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    )


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    model_path = base_directory / spec.weights
    net = OnnxNet(model_path)
    net.code_digest = str(
        [compute_file_digest(model_path.parent / name) for name in _list_external_data(model_path)]
    )
    output_count = net.inspect_outputs(spec, spec.count_declared_classes(base_directory))
    preprocessing = preprocessing.apply_defaults(net.preprocessing_defaults)
    if net.takes_raw_pixels and preprocessing.model_dump(include=set(_RAW_PIXELS)) != _RAW_PIXELS:
        raise UserError(
            "the model takes uint8 pixels, and normalises them itself. "
            "Remove `range`, `mean` and `std` from [preprocessing]."
        )
    return Segmenter(net, spec.load_declared_classes(base_directory, net, output_count), preprocessing)
