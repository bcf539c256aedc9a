"""Loads a transformers model, with its class names and preprocessing, from the hub or a directory."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.opaque import OpaqueNet
from ucda.common.data.images import compute_file_digest
from ucda.common.errors import UserError, format_truncated_list, get_first_line, import_optional
from ucda.common.models.hub import find_cached_file, silence_transformers
from ucda.common.models.segmenter import Preprocessing, Segmenter
from ucda.common.models.serialisation import CONFIG_FILE

# EoMT has no backbone module: the parts of its ViT are beside its heads.
_VIT_PARTS = ("embeddings", "rope_embeddings", "layers", "layernorm")


class TransformersNet(OpaqueNet):
    size_multiple = 32

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model = model
        self.processor = processor
        backbone_names = [
            name
            for name, _ in model.named_modules()
            if name.endswith(("backbone", "pixel_level_module.encoder"))
        ]
        children = dict(model.named_children())
        names = backbone_names[:1] or [
            name for name in (model.base_model_prefix, *_VIT_PARTS) if name in children
        ]
        # If no part is recognised as the backbone, all parameters use the backbone's lower learning rate.
        self.backbone_prefix = tuple(f"{name}." for name in names) or ""

    @property
    def native(self) -> nn.Module:
        return self.model

    def run_model(self, images: Tensor) -> Any:
        output = self.model(pixel_values=images.contiguous())
        return {name: value for name, value in output.items() if name.endswith(("logits", "pred_masks"))}

    @silence_transformers()
    def save_native(self, output_directory: Path) -> str:
        state_dict = {name: tensor.contiguous() for name, tensor in self.model.state_dict().items()}
        self.model.save_pretrained(output_directory, state_dict=state_dict)
        if self.processor:
            self.processor.save_pretrained(output_directory)
        return "."


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    local_path = base_directory / spec.weights
    name_or_path = str(local_path) if local_path.exists() else spec.weights
    if not local_path.exists() and (cached_directory := _find_cached_snapshot(name_or_path)):
        name_or_path = str(cached_directory)
    model, processor = _load_pretrained_model(import_optional("transformers", "transformers"), name_or_path)
    net = TransformersNet(model, processor)
    spec = spec.model_copy(update={"output_layout": "NCHW"})
    config_path = (
        Path(name_or_path, CONFIG_FILE)
        if Path(name_or_path).is_dir()
        else find_cached_file(name_or_path, CONFIG_FILE)
    )
    if config_path:
        net.code_digest = compute_file_digest(config_path)
    processor_size = dict(getattr(processor, "size", None) or {})
    try:
        output_count = net.inspect_outputs(spec, model.config.num_labels)
    except UserError:  # the position embeddings may support only one input size
        image_size = getattr(model.config, "image_size", None)
        if not image_size:
            raise
        net.fixed_size = (image_size, image_size) if isinstance(image_size, int) else tuple(image_size)
        output_count = net.inspect_outputs(spec, model.config.num_labels)
    class_names = [model.config.id2label[index] for index in range(output_count)]
    if spec.classes is None and class_names[0] != "LABEL_0":
        spec = spec.model_copy(update={"classes": class_names})
    defaults = _get_preprocessing_defaults(processor)
    defaults["height"] = processor_size.get("height") or processor_size.get("shortest_edge")
    classes = spec.load_declared_classes(base_directory, net, output_count)
    return Segmenter(net, classes, preprocessing.apply_defaults(defaults | net.preprocessing_defaults))


def _find_cached_snapshot(repository: str) -> Path | None:
    """Return the cached snapshot if it is complete: without its preprocessor, the input would be wrong."""
    with suppress(ValueError):  # raised for a missing path that is not a valid repository name
        weights_path = find_cached_file(
            repository, "model.safetensors", "pytorch_model.bin", "model.safetensors.index.json"
        )
        if weights_path and all(
            find_cached_file(repository, name) for name in (CONFIG_FILE, "preprocessor_config.json")
        ):
            return weights_path.parent
    return None


@silence_transformers()
def _load_pretrained_model(transformers: Any, name_or_path: str) -> tuple[Any, Any]:
    """Return the model and its image processor, which is None if a local directory has no config for it."""
    try:
        config = transformers.AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
        is_semantic_model = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
        model_class = (
            transformers.AutoModelForSemanticSegmentation
            if is_semantic_model
            else transformers.AutoModelForUniversalSegmentation
        )
        model, loading_info = model_class.from_pretrained(
            name_or_path, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
        has_processor = not Path(name_or_path).is_dir() or transformers.utils.has_file(
            name_or_path, "preprocessor_config.json"
        )
        processor = (
            transformers.AutoImageProcessor.from_pretrained(name_or_path, trust_remote_code=False)
            if has_processor
            else None
        )
    except Exception as error:  # transformers and the hub client raise many exception types
        raise UserError(
            f"{name_or_path}: cannot load it as a transformers segmentation model: {get_first_line(error)}"
        ) from error
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"{name_or_path}: lacks {format_truncated_list(missing_keys, 2)}. "
            "Set `weights` to a segmentation model, not a backbone."
        )
    return model, processor


def _get_preprocessing_defaults(processor: Any) -> dict[str, Any]:
    """Convert the settings of an image processor to Preprocessing fields."""
    if not processor:
        return {}
    do_normalise = getattr(processor, "do_normalize", False)
    mean = processor.image_mean if do_normalise else 0
    std = processor.image_std if do_normalise else 1
    return {
        "channels": "BGR" if getattr(processor, "do_flip_channel_order", False) else "RGB",
        "range": 1 if getattr(processor, "do_rescale", True) else 255,
        "mean": torch.tensor(mean).expand(3).tolist(),
        "std": torch.tensor(std).expand(3).tolist(),
    }
