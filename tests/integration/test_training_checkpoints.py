"""Checkpoints as training leaves them: in a wrapper, with extra heads, or at another output stride."""

import tomllib

import pytest
import segmentation_models_pytorch as smp
import torch
import torchvision
from torch.testing import assert_close

from tests.support import checkpoints
from tests.support.checkpoints import load_source_model
from tests.support.segmenter_contract import create_image_batch, normalise_images
from ucda.clients.loaders.format_detection import draft_source_file
from ucda.clients.source_file import Source
from ucda.common.errors import UserError
from ucda.common.models.checkpoints import read_state_dict

IMAGES = create_image_batch(64, 96)
FPN_KEYS = {"architecture": "FPN", "encoder": "tu-test_resnet"}


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


def create_fpn_state(**options):
    return smp.FPN("tu-test_resnet", encoder_weights=None, classes=4, **options).state_dict()


@pytest.mark.parametrize("loader", ["smp", "segformer", "python"])
def test_wrapper_prefix_and_training_tensors_do_not_change_the_model(tmp_path, loader):
    checkpoints.write_owner_code(tmp_path, 3)
    state_dict, model_keys = {
        "smp": (create_fpn_state(aux_params={"classes": 2}), FPN_KEYS),
        "segformer": (checkpoints.build_segformer_checkpoint("nvlabs")["state_dict"], {}),
        "python": (torch.load(tmp_path / "weights.pth"), {"function": "model:build"}),
    }[loader]
    expected = load_source_model(tmp_path, loader, state_dict, **model_keys)(IMAGES)
    wrapped = add_prefix("net.module.", state_dict | {"aux_head.weight": torch.ones(7, 7)})
    checkpoint = {
        "epoch": 7,
        "state_dict": wrapped | {"loss_fn.weight": torch.ones(4), "mean": torch.ones(3)},
    }
    assert torch.equal(load_source_model(tmp_path, loader, checkpoint, **model_keys)(IMAGES), expected)
    del checkpoint["state_dict"][next(iter(wrapped))]
    with pytest.raises(UserError, match=r"it lacks|has no MiT"):
        load_source_model(tmp_path, loader, checkpoint, **model_keys)


def test_second_model_or_other_layers_in_the_wrapper_need_a_declared_prefix(tmp_path):
    student, average = create_fpn_state(), create_fpn_state()
    expected = load_source_model(tmp_path, "smp", average, **FPN_KEYS)(IMAGES)
    with pytest.raises(UserError, match=r"layers outside the model under 'model.': refine.weight"):
        load_source_model(
            tmp_path, "smp", add_prefix("model.", student) | {"refine.weight": torch.ones(1)}, **FPN_KEYS
        )
    with pytest.raises(UserError, match=r'each of model., ema.* prefix = "model."'):
        load_source_model(
            tmp_path, "smp", add_prefix("model.", student) | add_prefix("ema.", average), **FPN_KEYS
        )
    model = load_source_model(tmp_path, "smp", prefix="ema", **FPN_KEYS)
    assert torch.equal(model(IMAGES), expected)
    Source.read(tmp_path / "source.toml").save_model_copy(model, tmp_path / "copy")
    assert torch.equal(Source.read(tmp_path / "copy" / "source.toml").load_model()(IMAGES), expected)


def test_output_stride_is_drafted_required_and_applied(tmp_path):
    library_model = smp.DeepLabV3Plus(
        "resnet18", encoder_weights=None, classes=4, encoder_output_stride=8, decoder_atrous_rates=(1, 2, 3)
    ).eval()
    model_keys = {"architecture": "deeplabv3plus", "encoder": "ResNet18"}
    with pytest.raises(UserError, match="Write output_stride = 16"):
        load_source_model(tmp_path, "smp", add_prefix("model.", library_model.state_dict()), **model_keys)
    draft = draft_source_file(tmp_path / "model.pth")
    assert "cannot tell output_stride or atrous_rates" in draft
    assert tomllib.loads(draft)["model"]["output_stride"] == 16
    model = load_source_model(tmp_path, "smp", output_stride=8, atrous_rates=[1, 2, 3], **model_keys)
    assert_close(model(IMAGES), library_model(normalise_images(IMAGES)), atol=1e-4, rtol=1e-4)


def test_torchvision_model_at_stride_16_with_an_auxiliary_head_of_another_size(tmp_path):
    resnet = torchvision.models.resnet50(replace_stride_with_dilation=[False, False, True])
    library_model = torchvision.models.segmentation.deeplabv3._deeplabv3_resnet(resnet, 21, aux=True)
    library_model.classifier = torchvision.models.segmentation.deeplabv3.DeepLabHead(2048, 4, (1, 2, 3))
    model_keys = {"architecture": "deeplabv3_resnet50", "output_stride": 16, "atrous_rates": [1, 2, 3]}
    model = load_source_model(tmp_path, "torchvision", library_model.eval().state_dict(), **model_keys)
    assert_close(model(IMAGES), library_model(normalise_images(IMAGES))["out"], atol=1e-3, rtol=1e-3)
    Source.read(tmp_path / "source.toml").save_model_copy(model, tmp_path / "copy")
    library_model.load_state_dict(read_state_dict(tmp_path / "copy" / "model.safetensors"))


def test_auxiliary_head_may_differ_only_if_the_output_does_not_depend_on_it(tmp_path):
    (tmp_path / "heads.py").write_text(
        "import torch\n"
        "class Net(torch.nn.ModuleDict):\n"
        "    def forward(self, images):\n"
        "        return {'out': self['head'](images), 'aux': self['aux_head'](images)}\n"
        "def build():\n"
        "    return Net({name: torch.nn.Conv2d(3, 4, 1, bias=False) for name in ('head', 'aux_head')})\n"
    )
    state_dict = {"head.weight": torch.randn(4, 3, 1, 1), "aux_head.weight": torch.randn(21, 3, 1, 1)}
    model = load_source_model(tmp_path, "python", state_dict, function="heads:build")
    assert_close(
        model(IMAGES), torch.conv2d(normalise_images(IMAGES), state_dict["head.weight"]), atol=1e-4, rtol=0
    )
    with pytest.raises(UserError, match="on which the model's output depends"):
        load_source_model(tmp_path, "python", function="heads:build", output="aux")
