"""Checkpoints in third-party formats, with random weights."""

import onnx
import torch
import torchvision
import transformers
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from tests.support.files import write_toml
from ucda.clients.source_file import Source
from ucda.common.models.backbone import Backbone
from ucda.common.models.key_mapping import KeyMapping
from ucda.common.models.segformer import MMSEG_MIT_RULES, NVLABS_MIT_RULES

CLASS_NAMES = ["road", "sky", "car", "building"]
_OWNER_CODE_TEMPLATE = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv2d(3, {width}, 4, 4)
        self.classifier = nn.Conv2d({width}, 4, 1)

    def forward(self, images):
        return {{"out": self.classifier(self.encoder(images).relu()).softmax(1)}}

def build():
    return Net()
"""


def _prefix_state_dict(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def build_deeplab_modules():
    """Return DeepLab-V2's backbone, built by torchvision, and its four dilated classifiers."""
    resnet = torchvision.models.resnet50(
        replace_stride_with_dilation=[False, True, True], zero_init_residual=True
    )
    backbone = nn.Sequential()
    for name, layer in list(resnet.named_children())[:-2]:
        backbone.add_module(name, layer)
    head = nn.ModuleList(nn.Conv2d(2048, 4, 3, 1, dilation, dilation) for dilation in (6, 12, 18, 24))
    return backbone.eval(), head


def build_adaptsegnet_checkpoint():
    backbone, head = build_deeplab_modules()
    return (
        backbone.state_dict()
        | _prefix_state_dict("layer6.conv2d_list.", head)
        | {"layer5.conv2d_list.0.bias": torch.ones(4)}
    )


def build_snd_checkpoint(backbone, head):
    return {
        "feature_extractor": _prefix_state_dict("module.backbone.", backbone),
        "classifier": _prefix_state_dict("conv2d_list.", head),
        "iteration": 7,
    }


def _build_conv_block_state(name, in_channels):
    convolution = nn.Conv2d(in_channels, 8, 1, bias=False)
    state_dict = _prefix_state_dict(f"decode_head.{name}.conv.", convolution)
    return state_dict | _prefix_state_dict(f"decode_head.{name}.bn.", nn.BatchNorm2d(8))


def build_segformer_checkpoint(checkpoint_format):
    """`checkpoint_format` is "nvlabs", "daformer" or "mmseg"."""
    torch.manual_seed(0)
    backbone = Backbone("segformer-b0")
    is_mmseg = checkpoint_format == "mmseg"
    key_mapping = KeyMapping(MMSEG_MIT_RULES if is_mmseg else NVLABS_MIT_RULES)
    state_dict = {
        f"backbone.{key}": tensor for key, tensor in key_mapping.export_state_dict(backbone.model).items()
    }
    for level, in_channels in enumerate(backbone.channels):
        if is_mmseg:
            state_dict |= _build_conv_block_state(f"convs.{level}", in_channels)
        else:
            name = f"linear_c{level + 1}" if checkpoint_format == "nvlabs" else f"linear_c.{level}"
            state_dict |= _prefix_state_dict(f"decode_head.{name}.proj.", nn.Linear(in_channels, 8))
    state_dict |= _build_conv_block_state("fusion_conv" if is_mmseg else "linear_fuse", 32)
    for name in ["conv_seg"] if is_mmseg else ["conv_seg", "linear_pred"]:
        state_dict |= _prefix_state_dict(f"decode_head.{name}.", nn.Conv2d(8, 4, 1))
    if checkpoint_format == "daformer":
        state_dict = {
            prefix + key: tensor for prefix in ("model.", "ema_model.") for key, tensor in state_dict.items()
        }
    return {"meta": {"CLASSES": CLASS_NAMES}, "state_dict": state_dict}


def _write_transformers_model(output_directory, architecture):
    id2label = dict(enumerate(CLASS_NAMES))
    if architecture == "segformer":
        config = transformers.SegformerConfig(
            depths=[1] * 4, hidden_sizes=[8, 16, 40, 64], decoder_hidden_size=8, id2label=id2label
        )
        model = transformers.SegformerForSemanticSegmentation(config)
    elif architecture == "beit":
        config = transformers.BeitConfig(
            image_size=64,
            out_indices=[1, 2, 3, 4],
            use_absolute_position_embeddings=True,
            hidden_size=16,
            num_hidden_layers=4,
            num_attention_heads=2,
            intermediate_size=16,
            id2label=id2label,
        )
        model = transformers.BeitForSemanticSegmentation(config)
    else:
        swin_config = transformers.SwinConfig(
            embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, out_indices=[1, 2, 3, 4]
        )
        widths = dict.fromkeys(["hidden_dim", "feature_size", "mask_feature_size", "dim_feedforward"], 32)
        config = transformers.Mask2FormerConfig(
            backbone_config=swin_config,
            encoder_layers=1,
            decoder_layers=2,
            num_queries=5,
            id2label=id2label,
            **widths,
        )
        model = transformers.Mask2FormerForUniversalSegmentation(config)
    model.save_pretrained(output_directory)
    processor = transformers.SegformerImageProcessor(
        size={"height": 64, "width": 96}, image_mean=[0.1, 0.2, 0.3]
    )
    processor.save_pretrained(output_directory)


def write_onnx(path, input_shape=("n", 3, "h", "w")):
    """Write a graph of one convolution with stride 2, and return its kernel."""
    kernel = torch.randn(4, 3, 2, 2)
    nodes = [helper.make_node("Conv", ["images", "kernel"], ["logits"], strides=[2, 2])]
    output = helper.make_tensor_value_info("logits", TensorProto.FLOAT, None)
    inputs = [helper.make_tensor_value_info("images", TensorProto.FLOAT, input_shape)]
    initialisers = [numpy_helper.from_array(kernel.numpy(), "kernel")]
    graph = helper.make_graph(nodes, "net", inputs, [output], initialisers)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)
    return kernel


def load_source_model(directory, loader, checkpoint=None, **overrides):
    """Load `directory`/model.pth, after writing `checkpoint` to it if one is given."""
    if checkpoint:
        torch.save(checkpoint, directory / "model.pth")
    model_table = {"loader": loader, "weights": "model.pth", "classes": CLASS_NAMES} | overrides
    source_file = write_toml(directory / "source.toml", {"name": "owner", "model": model_table})
    return Source.read(source_file).load_model()


def write_owner_code(output_directory, width):
    """Write model.py, whose `build` returns a network that outputs probabilities, and weights.pth."""
    output_directory.mkdir(exist_ok=True)
    code = _OWNER_CODE_TEMPLATE.format(width=width)
    (output_directory / "model.py").write_text(code)
    namespace = {}
    exec(code, namespace)
    torch.save(namespace["build"]().state_dict(), output_directory / "weights.pth")


def write_all_checkpoints(output_directory):
    """Return format name → the [model] table of a source file in `output_directory`."""
    torch.manual_seed(0)
    checkpoints = {
        "adaptsegnet": build_adaptsegnet_checkpoint(),
        "snd": build_snd_checkpoint(*build_deeplab_modules()),
    }
    tables = {name: {"loader": "deeplabv2"} for name in checkpoints}
    for name in ("nvlabs", "daformer", "mmseg"):
        checkpoints[name] = build_segformer_checkpoint(name)
        tables[name] = {"loader": "segformer"}
    for name, checkpoint in checkpoints.items():
        torch.save(checkpoint, output_directory / f"{name}.pth")
        tables[name] |= {"weights": f"{name}.pth", "classes": CLASS_NAMES}
    for architecture in ("segformer", "beit", "mask2former"):
        _write_transformers_model(output_directory / architecture, architecture)
        tables[f"hub-{architecture}"] = {"loader": "transformers", "weights": architecture}
    write_onnx(output_directory / "net.onnx")
    tables["onnx"] = {"loader": "onnx", "weights": "net.onnx", "classes": CLASS_NAMES}
    write_owner_code(output_directory, 6)
    tables["python"] = {
        "loader": "python",
        "function": "model:build",
        "weights": "weights.pth",
        "classes": CLASS_NAMES,
    }
    return tables
