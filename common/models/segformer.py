"""SegFormer's MiT backbone, built on timm's PVTv2, and its MLP head."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.nn.functional import interpolate

from ucda.common.models.checkpoints import read_state_dict
from ucda.common.models.hub import find_cached_file
from ucda.common.models.key_mapping import KeyMapping, RenameRules
from ucda.common.models.layers import create_conv_block

MIT_DEPTHS = {
    "segformer-b0": (2, 2, 2, 2),
    "segformer-b1": (2, 2, 2, 2),
    "segformer-b2": (3, 4, 6, 3),
    "segformer-b3": (3, 4, 18, 3),
    "segformer-b4": (3, 8, 27, 3),
    "segformer-b5": (3, 6, 40, 3),
}

# NVlabs numbers the stages from 1. An earlier rule marks each zero-based stage index with "#".
_ONE_BASED_STAGE_RULES = [(rf"#{index}", str(index + 1)) for index in range(4)]
_FIRST_STAGE_RULES: RenameRules = [(r"\bpatch_embed\.", "stages_0.downsample.")]
NVLABS_MIT_RULES: RenameRules = [
    *_FIRST_STAGE_RULES,
    (r"stages_(\d)\.downsample", r"patch_embed#\1"),
    (r"stages_(\d)\.blocks", r"block#\1"),
    (r"stages_(\d)\.norm", r"norm#\1"),
    ("dwconv", "dwconv.dwconv"),
    *_ONE_BASED_STAGE_RULES,
]
MMSEG_MIT_RULES: RenameRules = [
    *_FIRST_STAGE_RULES,
    (r"downsample\.proj", "downsample.projection"),
    (r"stages_(\d)\.downsample", r"layers.\1.0"),
    (r"stages_(\d)\.blocks", r"layers.\1.1"),
    (r"stages_(\d)\.norm", r"layers.\1.2"),
    (r"attn\.(q|kv)\.", "attn.attn.in_proj_"),
    (r"attn\.proj", "attn.attn.out_proj"),
    (r"mlp\.fc1", "ffn.layers.0"),
    (r"mlp\.dwconv", "ffn.layers.1"),
    (r"mlp\.fc2", "ffn.layers.4"),
]
_HUB_MIT_RULES: RenameRules = [
    *_FIRST_STAGE_RULES,
    (r"stages_(\d)\.downsample", r"patch_embeddings.\1"),
    (r"stages_(\d)\.blocks", r"block.\1"),
    (r"stages_(\d)\.norm", r"layer_norm.\1"),
    (r"\.norm\.", ".layer_norm."),
    (r"\.norm(\d)", r".layer_norm_\1"),
    (r"attn\.proj", "attention.output.dense"),
    (r"attn\.q", "attn.query"),
    (r"attn\.kv", "attn.{key,value}"),
    ("attn", "attention.self"),
    (r"mlp\.fc", "mlp.dense"),
    ("dwconv", "dwconv.dwconv"),
    ("^", "segformer.encoder."),
]


def create_mit(name: str, pretrained: bool, weights_path: str | None) -> Any:
    """Create a MiT backbone, which is PVTv2 with different depths and narrower MLPs.

    The checkpoint at `weights_path` may use the NVlabs, MMSegmentation or Hugging Face layout.
    """
    widths = (32, 64, 160, 256) if name == "segformer-b0" else (64, 128, 320, 512)
    options: dict[str, Any] = {"depths": MIT_DEPTHS[name], "embed_dims": widths, "mlp_ratios": (4, 4, 4, 4)}
    model = timm.create_model("pvt_v2_b1", features_only=True, drop_path_rate=0.1, **options)
    if weights_path or pretrained:
        hub_file = (f"nvidia/mit-{name[-2:]}", "pytorch_model.bin")
        path = Path(weights_path or find_cached_file(*hub_file) or hf_hub_download(*hub_file))
        state = read_state_dict(path)
        mappings = [
            KeyMapping(rules, r"^(head|classifier)\.")
            for rules in (NVLABS_MIT_RULES, MMSEG_MIT_RULES, _HUB_MIT_RULES)
        ]
        best_mapping = max(mappings, key=lambda mapping: len(mapping.export_state_dict(model).keys() & state))
        best_mapping.load_state_dict(model, state, path)
    return model


class MlpHead(nn.Module):
    """SegFormer's all-MLP head.

    Implementations differ in the order of the levels (`coarsest_first`), and in whether batch normalisation
    and ReLU follow each projection (`activated`).
    """

    def __init__(
        self,
        level_channels: list[int],
        width: int,
        class_count: int,
        coarsest_first: bool = True,
        activated: bool = False,
    ) -> None:
        super().__init__()
        self.coarsest_first = coarsest_first
        self.project = nn.ModuleList(
            create_conv_block(in_channels, width, 1) if activated else nn.Conv2d(in_channels, width, 1)
            for in_channels in level_channels
        )
        self.fuse = create_conv_block(len(level_channels) * width, width, 1)
        self.dropout = nn.Dropout2d(0.1)
        self.classifier = nn.Conv2d(width, class_count, 1)

    def forward(self, features: list[Tensor]) -> Tensor:
        levels = [
            interpolate(project(level), features[0].shape[-2:], mode="bilinear")
            for project, level in zip(self.project, features, strict=True)
        ]
        if self.coarsest_first:
            levels = levels[::-1]
        fused = self.fuse(torch.cat(levels, 1))
        return self.classifier(self.dropout(fused))
