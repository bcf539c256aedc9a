"""The Segmenter contract for sources and students, and the rejection of invalid checkpoints."""

import os

import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
from torch.nn.functional import avg_pool2d, pad
from torch.testing import assert_close

from tests.support.constants import COARSE_CLASSES
from tests.support.files import write_edited_source, write_toml
from tests.support.segmenter_contract import assert_segmenter_contract, create_image_batch, normalise_images
from ucda.clients.source_file import Source
from ucda.common.errors import UserError
from ucda.common.models.segmenter import View
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import Architecture

LOADERS = ["smp", "torchvision", "ucda"]
BACKBONES = [
    "resnet18",
    "test_convnext",
    "test_vit",
    "swin_tiny_patch4_window7_224",
    "test_maxvit",
    "deeplabv2-resnet101",
    "segformer-b2",
]


@pytest.mark.parametrize("loader", LOADERS)
def test_source_satisfies_contract_and_saves_identical_copy(loader_sources, loader, tmp_path):
    source = Source.read(loader_sources[loader])
    model = source.load_model()
    assert_segmenter_contract(model)
    source.save_model_copy(model, tmp_path)
    copied_source = Source.read(tmp_path / "source.toml")
    images = create_image_batch(40, 40)
    assert torch.equal(copied_source.load_model()(images), model.eval()(images))
    assert copied_source.compute_digest(copied_source.load_model()) == source.compute_digest(model)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_student_satisfies_contract_and_round_trips_through_save_model(backbone, camvid11, tmp_path):
    architecture = Architecture(backbone=backbone, pretrained=False, width=8)
    model = architecture.create_model(camvid11, range(11), longest_side=64)
    assert_segmenter_contract(model)
    save_model(model, architecture, tmp_path)
    images = create_image_batch(50, 100)
    assert torch.equal(load_model(tmp_path)(images), model.eval()(images))


def test_student_backbone_is_initialised_from_local_weights_file(camvid11, tmp_path):
    backbone = timm.create_model("test_resnet")
    torch.save(backbone.state_dict(), tmp_path / "backbone.pth")
    architecture = Architecture(backbone="test_resnet", weights=str(tmp_path / "backbone.pth"))
    student = architecture.create_model(camvid11, range(11), None).net
    assert torch.equal(student.backbone.model.bn1.weight, backbone.bn1.weight)
    assert torch.equal(student.backbone.model.conv1[0].weight, backbone.conv1[0].weight)


def test_smp_logits_match_library(sources, tmp_path):
    source = Source.read(sources["smp"])
    source.save_model_copy(source.load_model(), tmp_path)
    images = create_image_batch(61, 90)
    padded_images = pad(normalise_images(images), (0, 6, 0, 3), "replicate")
    expected_logits = smp.from_pretrained(str(tmp_path)).eval()(padded_images)[..., :61, :90]
    assert_close(source.load_model()(images), expected_logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("lraspp_mobilenet_v3_large", {}),
        ("deeplabv3_mobilenet_v3_large", {"aux_loss": True}),
        ("fcn_resnet50", {}),
    ],
)
def test_torchvision_logits_match_library(architecture, options, tmp_path):
    model = torchvision.models.get_model(architecture, weights_backbone=None, num_classes=5, **options)
    for _ in range(10):  # updates the batch statistics
        model(torch.randn(2, 3, 32, 32))
    state_dict = {f"module.{key}": tensor for key, tensor in model.state_dict().items()}
    torch.save({"state_dict": state_dict}, tmp_path / "model.pth")
    model_table = {
        "loader": "torchvision",
        "architecture": architecture,
        "weights": "model.pth",
        "classes": list("abcde"),
    }
    source = Source.read(write_toml(tmp_path / "source.toml", {"name": "owner", "model": model_table}))
    images = create_image_batch(64, 96)
    expected_logits = model.eval()(normalise_images(images))["out"]
    assert_close(source.load_model()(images), expected_logits, atol=1e-3, rtol=1e-3)


def test_preprocessing_table_determines_network_input(sources, tmp_path):
    preprocessing = {
        "channels": "BGR",
        "range": 255,
        "mean": [1, 2, 3],
        "std": [1, 1, 1],
        "padding": "zero",
        "height": 40,
    }
    source_file = write_edited_source(
        sources["smp"], tmp_path / "source.toml", {"preprocessing": preprocessing}
    )
    model = Source.read(source_file).load_model()
    network_inputs = []
    model.net.register_forward_pre_hook(lambda _, inputs: network_inputs.append(inputs[0]))
    logits = model(torch.tensor([10, 20, 30], dtype=torch.uint8).view(1, 3, 1, 1).repeat(1, 1, 80, 100))
    assert logits.shape[-2:] == (80, 100)
    expected_pixels = torch.tensor([29.0, 18, 7]).view(1, 3, 1, 1).repeat(1, 1, 40, 50)
    assert_close(network_inputs[0], pad(expected_pixels, (0, 14, 0, 24)))


def test_flipped_view_logits_align_with_unflipped_grid(sources):
    model = Source.read(sources["smp"]).load_model()
    images = create_image_batch(61, 90)
    expected_logits = avg_pool2d(model(images.flip(-1)).flip(-1), 4, ceil_mode=True)
    assert_close(
        model.compute_grid_logits(images, view=View(flip=True)), expected_logits, atol=1e-4, rtol=1e-4
    )


def load_torchvision_checkpoint(loader_sources, directory, checkpoint):
    """Load the torchvision source with `checkpoint` in place of its weights."""
    torch.save(checkpoint, directory / "model.pth")
    overrides = {"model": {"weights": "model.pth"}}
    source_file = write_edited_source(loader_sources["torchvision"], directory / "source.toml", overrides)
    return Source.read(source_file).load_model()


def test_pickled_code_is_rejected_and_not_executed(loader_sources, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    with pytest.raises(UserError, match="could run code"):
        load_torchvision_checkpoint(loader_sources, tmp_path, {"model": DirectoryCreator()})
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("corrupt_state", "message"),
    [
        (
            lambda state: {key: tensor for key, tensor in state.items() if "classifier" not in key},
            "no segmentation head",
        ),
        (
            lambda state: {key: tensor for key, tensor in state.items() if key != "backbone.0.0.weight"},
            "lacks backbone.0.0.weight",
        ),
        (lambda state: state | {"backbone.0.0.weight": state["backbone.0.0.weight"] / 0}, "NaN or infinity"),
        (lambda state: [1, 2], "contains no state dict"),
    ],
)
def test_invalid_checkpoint_raises_user_error(loader_sources, tmp_path, corrupt_state, message):
    state_dict = torch.load(loader_sources["torchvision"].with_name("lraspp.pth"))["model"]
    with pytest.raises(UserError, match=rf"source.toml.*model.pth.*{message}"):
        load_torchvision_checkpoint(loader_sources, tmp_path, corrupt_state(state_dict))


@pytest.mark.parametrize(
    ("loader", "overrides", "message"),
    [
        ("torchvision", {"model": {"classes": COARSE_CLASSES[1:]}}, "has 4 names, but .* predicts 5"),
        (
            "torchvision",
            {"model": {"architecture": "fcn_resnet50"}},
            "not a complete checkpoint of this arch",
        ),
        ("torchvision", {"model": {"architecture": "lraspp"}}, "must be one of .*lraspp_mobilenet_v3_large"),
        ("torchvision", {"model": {"weights": "missing.pth"}}, "missing.pth: no such weights file"),
        ("torchvision", {"model": {"weights": "source.toml"}}, "not a checkpoint"),
        ("smp", {"model": {"weights": "."}}, "holds no config.json"),
        ("smp", {"model": {"classes": "cityscape19"}}, "Did you mean 'cityscapes19'"),
        ("smp", {"model": {"wieghts": "x"}}, "model: unknown key 'wieghts'. Did you mean 'weights'"),
        ("smp", {"model": {"loader": "keras"}}, "model: `loader` is one of .*smp, torchvision"),
        ("smp", {"class_map": {"trees": "vegetation"}}, "class_map names 'trees'.*Did you mean 'tree'"),
        ("smp", {"preprocessing": {"mean": [123, 116, 103]}}, "Add range = 255"),
        ("smp", {"preprocessing": {"range": 255}}, "give both"),
        ("smp", {"name": "../parent"}, "name: .*letters"),
    ],
)
def test_invalid_source_file_raises_user_error(
    loader_sources, camvid11, tmp_path, loader, overrides, message
):
    with pytest.raises(UserError, match=rf"source.toml: .*{message}"):
        source = Source.read(write_edited_source(loader_sources[loader], tmp_path / "source.toml", overrides))
        source.match_classes(source.load_model(), camvid11)
