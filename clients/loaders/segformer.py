"""Loads NVlabs, DAFormer and mmsegmentation SegFormer checkpoints, inferring the variant from the tensors."""

import re
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor, nn

from ucda.clients.loaders import ModelSpec
from ucda.clients.loaders.base import ThirdPartyNet, get_head_tensor
from ucda.clients.loaders.training_checkpoints import TRAINING_ONLY_KEY, unwrap_state_dict
from ucda.common.errors import UserError
from ucda.common.models.backbone import Backbone
from ucda.common.models.checkpoints import read_state_dict
from ucda.common.models.key_mapping import KeyMapping, RenameRules
from ucda.common.models.segformer import MIT_DEPTHS, MMSEG_MIT_RULES, NVLABS_MIT_RULES, MlpHead
from ucda.common.models.segmenter import Preprocessing, Segmenter

ANCHOR_KEY = r"decode_head\.(linear_pred|conv_seg)\.weight"
_CONV_BLOCK_RULES: RenameRules = [
    (r"^head\.(fuse|project\.\d)\.0", r"head.\1.conv"),
    (r"^head\.(fuse|project\.\d)\.1", r"head.\1.bn"),
]
_LINEAR_HEAD_RULES: RenameRules = [
    (r"head\.fuse", "head.linear_fuse"),
    (r"head\.classifier", "head.linear_pred"),
]
_HEAD_RULES_BY_FAMILY: dict[str, RenameRules] = {
    "nvlabs": [
        *_LINEAR_HEAD_RULES,
        *((rf"project\.{index}", f"linear_c{index + 1}.proj") for index in range(4)),
    ],
    "daformer": [*_LINEAR_HEAD_RULES, (r"project\.(\d)", r"linear_c.\1.proj")],
    "mmseg": [("project\\.", "convs."), (r"head\.fuse", "head.fusion_conv"), ("classifier", "conv_seg")],
}


def detect_family(state_dict: Mapping[str, Tensor]) -> str | None:
    """Return the checkpoint format ("mmseg", "daformer" or "nvlabs"), or None if it is not a SegFormer."""
    if "backbone.layers.0.0.projection.weight" in state_dict:
        return "mmseg"
    if "backbone.block1.0.attn.kv.weight" in state_dict:
        return "daformer" if "decode_head.linear_c.0.proj.weight" in state_dict else "nvlabs"
    return None


def load_segmenter(spec: ModelSpec, preprocessing: Preprocessing, base_directory: Path) -> Segmenter:
    weights_path = base_directory / spec.weights
    state_dict = read_state_dict(weights_path)
    is_daformer_student = any(name.startswith("model.backbone.") for name in state_dict) and spec.prefix in (
        None,
        "model.",
    )
    state_dict = unwrap_state_dict(
        state_dict, ANCHOR_KEY, "model." if is_daformer_student else spec.prefix, weights_path
    )
    family = detect_family(state_dict)
    if not family:
        raise UserError(
            f"{weights_path}: not a complete SegFormer checkpoint: it has no MiT under 'backbone.'. "
            "Run `ucda check` on it to detect its format."
        )
    if any("decode_head.fuse_layer" in name for name in state_dict):
        raise UserError(
            f"{weights_path}: has DAFormer's own head, not SegFormer's. Use the 'python' or 'onnx' loader."
        )
    # The copy is saved as DAFormer's code expects it.
    prefix = "model." if is_daformer_student else ""
    state_dict = {prefix + name: tensor for name, tensor in state_dict.items()}
    is_mmseg = family == "mmseg"
    classifier_name = "conv_seg" if is_mmseg else "linear_pred"
    classifier_weight = get_head_tensor(
        state_dict, f"{prefix}decode_head.{classifier_name}.weight", weights_path
    )
    backbone = Backbone(_detect_backbone_name(state_dict))
    output_count, head_width = classifier_weight.shape[:2]
    head = MlpHead(backbone.channels, head_width, output_count, family == "nvlabs", activated=is_mmseg)
    net = ThirdPartyNet(backbone, head)
    net.size_multiple = 32
    for module in backbone.modules():
        if is_mmseg and isinstance(module, nn.LayerNorm):
            module.eps = 1e-6
    classes = spec.load_declared_classes(base_directory, net, output_count)
    backbone_rules = MMSEG_MIT_RULES if is_mmseg else NVLABS_MIT_RULES
    rules = [*_CONV_BLOCK_RULES, *_HEAD_RULES_BY_FAMILY[family], *backbone_rules]
    rules += [(r"^backbone\.model", f"{prefix}backbone"), ("^head", f"{prefix}decode_head")]
    unused_pattern = TRAINING_ONLY_KEY.pattern + ("" if is_mmseg else r"|conv_seg|backbone\.head")
    key_mapping = KeyMapping(rules, unused_pattern)
    metadata = {
        "CLASSES": list(classes.classes),
        "PALETTE": [list(colour) for colour in classes.build_palette()],
    }
    net.load_checkpoint(
        state_dict, key_mapping, weights_path, lambda tensors: {"meta": metadata, "state_dict": tensors}
    )
    return Segmenter(net, classes, preprocessing)


def _detect_backbone_name(state_dict: Mapping[str, Tensor]) -> str:
    """Identify the MiT variant by the depth and width of its third stage. Strict loading checks the rest."""
    block_widths = [
        len(tensor)
        for name, tensor in state_dict.items()
        if re.search(r"(block3|layers\.2\.1)\.\d+\.norm1\.bias", name)
    ]
    if 160 in block_widths:
        return "segformer-b0"
    return min(list(MIT_DEPTHS)[1:], key=lambda name: abs(MIT_DEPTHS[name][2] - len(block_widths)))
