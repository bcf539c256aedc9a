"""Third-party checkpoints. docs/sources.md says how each format was verified against its original code."""

import logging
import tomllib

import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from PIL import Image
from torch.nn.functional import conv2d, interpolate
from torch.testing import assert_close

import ucda
from tests.support import checkpoints
from tests.support.checkpoints import CLASS_NAMES, load_source_model
from tests.support.constants import QUICK_SETTINGS
from tests.support.files import write_edited_source, write_toml
from tests.support.segmenter_contract import assert_segmenter_contract, create_image_batch, normalise_images
from ucda.clients.source_file import Source
from ucda.common.errors import UserError
from ucda.common.models.backbone import Backbone
from ucda.common.models.checkpoints import read_state_dict

KEY_MAPPED_FORMATS = ["adaptsegnet", "snd", "nvlabs", "daformer", "mmseg"]
ALL_FORMATS = [*KEY_MAPPED_FORMATS, "hub-segformer", "hub-beit", "hub-mask2former", "python", "onnx"]


@pytest.fixture(scope="module")
def source_files(tmp_path_factory):
    """Format name → source file."""
    directory = tmp_path_factory.mktemp("third-party")
    return {
        name: write_toml(directory / f"{name}.toml", {"name": name, "model": model_table})
        for name, model_table in checkpoints.write_all_checkpoints(directory).items()
    }


def read_tensor_shapes(source):
    return {key: tensor.shape for key, tensor in read_state_dict(source.weights_path).items()}


def drop_keys(state_dict, substring):
    return {key: tensor for key, tensor in state_dict.items() if substring not in key}


@pytest.mark.parametrize("checkpoint_format", ALL_FORMATS)
def test_source_satisfies_contract_and_saves_copy_in_native_format(source_files, checkpoint_format, tmp_path):
    source = Source.read(source_files[checkpoint_format])
    model = source.load_model()
    assert list(model.classes.classes) == CLASS_NAMES
    assert source.config.refines == (checkpoint_format != "onnx")
    assert_segmenter_contract(model, source.config.refines, batch_size=2)
    if source.config.refines:
        with torch.no_grad():
            for parameter in model.parameters():
                parameter *= 1.01
        source.save_model_copy(model, tmp_path)
        copied_source = Source.read(tmp_path / "source.toml")
        images = create_image_batch(40, 40)
        assert_close(copied_source.load_model()(images), model.eval()(images))
    if checkpoint_format in KEY_MAPPED_FORMATS:
        expected_shapes = {
            key: shape for key, shape in read_tensor_shapes(source).items() if not key.startswith("ema_")
        }
        assert read_tensor_shapes(copied_source) == expected_shapes


@pytest.mark.parametrize(
    ("checkpoint_format", "expected_keys"),
    [
        ("nvlabs", ["patch_embed1.proj.weight", "block2.1.attn.kv.bias", "block4.0.mlp.dwconv.dwconv.bias"]),
        ("mmseg", ["layers.0.0.projection.bias", "layers.1.1.1.attn.attn.in_proj_bias", "layers.3.2.weight"]),
    ],
)
def test_mit_key_mapping_matches_upstream_keys_and_loads_backbone(checkpoint_format, expected_keys, tmp_path):
    state_dict = checkpoints.build_segformer_checkpoint(checkpoint_format)["state_dict"]
    backbone_state = {
        key.removeprefix("backbone."): tensor
        for key, tensor in state_dict.items()
        if key.startswith("backbone.")
    }
    assert set(expected_keys) <= backbone_state.keys()
    torch.save(backbone_state, tmp_path / "mit.pth")
    backbone = Backbone("segformer-b0", weights=str(tmp_path / "mit.pth"))
    assert torch.equal(backbone.model.patch_embed.proj.weight, next(iter(state_dict.values())))


def test_mit_backbone_loads_transformers_checkpoint(tmp_path):
    library_model = transformers.SegformerForImageClassification(transformers.SegformerConfig()).eval()
    library_model.save_pretrained(tmp_path)
    backbone = Backbone("segformer-b0", weights=str(tmp_path / "model.safetensors")).eval()
    images = create_image_batch(64, 64) / 9
    expected_features = library_model.segformer(images).last_hidden_state
    assert_close(backbone(images)[-1], expected_features, atol=1e-3, rtol=1e-3)


def test_snd_logits_match_torchvision_resnet(tmp_path):
    backbone, head = checkpoints.build_deeplab_modules()
    images = create_image_batch(57, 90)
    features = backbone(normalise_images(images))
    expected_logits = interpolate(
        sum(branch(features) for branch in head), (57, 90), mode="bilinear", align_corners=True
    )
    model = load_source_model(tmp_path, "deeplabv2", checkpoints.build_snd_checkpoint(backbone, head))
    assert_close(model(images), expected_logits, atol=1e-4, rtol=1e-4)


def test_adaptsegnet_defaults_to_bgr_input_and_two_branches(tmp_path):
    state_dict = checkpoints.build_adaptsegnet_checkpoint()
    images = create_image_batch(32, 32)
    model = load_source_model(tmp_path, "deeplabv2", state_dict)
    state_dict["layer6.conv2d_list.2.bias"] += 1000
    assert torch.equal(load_source_model(tmp_path, "deeplabv2", state_dict)(images), model(images))
    assert load_source_model(tmp_path, "deeplabv2", branches=4)(images).mean() > model(images).mean() + 500
    assert model.preprocessing.channels == "BGR"
    assert round(model.mean.flatten()[0].item()) == 104


def test_daformer_concatenates_levels_in_reverse_nvlabs_order(source_files, tmp_path):
    nvlabs_checkpoint = checkpoints.build_segformer_checkpoint("nvlabs")
    kernel = nvlabs_checkpoint["state_dict"]["decode_head.linear_fuse.conv.weight"]
    kernel.copy_(torch.cat(kernel.chunk(4, 1)[::-1], 1))
    images = create_image_batch(64, 64)
    expected_logits = load_source_model(tmp_path, "segformer", nvlabs_checkpoint)(images)
    model = Source.read(source_files["daformer"]).load_model()
    assert_close(model(images), expected_logits, atol=1e-5, rtol=1e-4)


@pytest.fixture
def transformers_logging():
    """The logging module of transformers, whose settings are restored after the test."""
    verbosity = transformers.logging.get_verbosity()
    had_progress_bar = transformers.logging.is_progress_bar_enabled()
    yield transformers.logging
    transformers.logging.set_verbosity(verbosity)
    if had_progress_bar:
        transformers.logging.enable_progress_bar()
    else:
        transformers.logging.disable_progress_bar()


def test_transformers_source_matches_library_and_preserves_logging_settings(
    source_files, transformers_logging
):
    source = Source.read(source_files["hub-segformer"])
    images = create_image_batch(64, 96)
    inputs = transformers.AutoImageProcessor.from_pretrained(source.weights_path)(images, return_tensors="pt")
    library_model = transformers.AutoModelForSemanticSegmentation.from_pretrained(source.weights_path)
    expected_logits = interpolate(library_model(**inputs).logits, (64, 96), mode="bilinear")

    transformers_logging.set_verbosity(logging.INFO)
    transformers_logging.enable_progress_bar()
    assert_close(source.load_model()(images), expected_logits, atol=1e-6, rtol=1e-3)
    assert transformers_logging.get_verbosity() == logging.INFO
    assert transformers_logging.is_progress_bar_enabled()

    transformers_logging.disable_progress_bar()
    source.load_model()
    assert not transformers_logging.is_progress_bar_enabled()


@pytest.mark.parametrize("input_shape", [("n", 3, "h", "w"), (1, 3, 64, 96)], ids=["dynamic", "fixed"])
def test_onnx_logits_match_graph(tmp_path, input_shape):
    kernel = checkpoints.write_onnx(tmp_path / "model.onnx", input_shape)
    images = create_image_batch(64, 96).repeat(2, 1, 1, 1)
    model = load_source_model(tmp_path, "onnx", weights="model.onnx")
    expected_logits = interpolate(
        conv2d(normalise_images(images), kernel, stride=2), (64, 96), mode="bilinear"
    )
    assert_close(model(images), expected_logits, atol=1e-4, rtol=1e-4)
    assert model(create_image_batch(50, 50)).shape == (1, 4, 50, 50)


def test_python_sources_with_same_module_name_load_separately_and_return_log_probabilities(tmp_path):
    for width in (3, 5):
        directory = tmp_path / str(width)
        checkpoints.write_owner_code(directory, width)
        model = load_source_model(directory, "python", function="model:build", weights="weights.pth")
        assert model.net.native.encoder.out_channels == width
        assert model(create_image_batch(32, 32)).max() < 0


def test_checkpoint_that_does_not_match_loader_raises_user_error(tmp_path):
    state_dict = checkpoints.build_segformer_checkpoint("nvlabs")["state_dict"]
    backbone = transformers.SegformerModel(transformers.SegformerConfig(depths=[1] * 4))
    backbone.save_pretrained(tmp_path / "backbone")
    for loader, checkpoint, overrides, message in [
        ("segformer", drop_keys(state_dict, "head"), {}, "has no segmentation head"),
        ("segformer", state_dict | {"decode_head.fuse_layer.x": torch.ones(1)}, {}, "DAFormer's own head"),
        ("segformer", drop_keys(state_dict, "norm4"), {}, "lacks backbone.norm4"),
        ("segformer", state_dict, {"classes": "cityscapes19"}, "has 19 names, but model.pth predicts 4"),
        ("deeplabv2", state_dict, {}, "has no segmentation head"),
        ("onnx", None, {}, "not an ONNX model"),
        ("transformers", None, {"weights": "backbone"}, "lacks decode_head.*not a backbone"),
        ("python", None, {"function": "missing_module:build"}, "No module named 'missing_module'"),
        ("ucda", None, {"branches": 2}, "does not read `branches`"),
    ]:
        with pytest.raises(UserError, match=message):
            load_source_model(tmp_path, loader, checkpoint, **overrides)


@pytest.mark.parametrize(
    "checkpoint_format", ["adaptsegnet", "snd", "mmseg", "hub-segformer", "onnx", "python", "lraspp", "smp"]
)
def test_check_command_drafts_loadable_source_file(
    run_cli, source_files, loader_sources, tmp_path, checkpoint_format
):
    if checkpoint_format == "smp":
        weights_path = tmp_path / "my net.pt"
        torch.save(smp.FPN("resnet18", encoder_weights=None, classes=19).state_dict(), weights_path)
    elif checkpoint_format == "lraspp":
        weights_path = loader_sources["torchvision"].with_name("lraspp.pth")
    else:
        weights_path = Source.read(source_files[checkpoint_format]).weights_path
    exit_code, draft, _ = run_cli("check", weights_path)
    assert exit_code == 0
    draft_file = source_files["python"].with_name("draft.toml")  # in the directory of model.py
    draft_file.write_text(draft)
    assert run_cli("check", draft_file, "--device", "cpu-float32")[0] == 0
    assert ("is a guess" in draft) == (checkpoint_format not in ("mmseg", "hub-segformer"))
    assert (tomllib.loads(draft)["model"]["loader"] == "python") == (checkpoint_format == "python")


def test_check_command_writes_overlays_and_detects_constant_prediction(
    run_cli, source_files, images, tmp_path
):
    options = ["--images", images, "--out", tmp_path, "--device", "cpu-float32"]
    exit_code, stdout, _ = run_cli("check", source_files["onnx"], *options)
    assert exit_code == 0
    assert "it predicts" in stdout
    assert Image.open(tmp_path / "check-onnx.jpg").height > 500

    overrides = {"preprocessing": {"mean": [-999, 0, 0]}}
    misconfigured_source = write_edited_source(source_files["onnx"], tmp_path / "source.toml", overrides)
    exit_code, stdout, _ = run_cli("check", misconfigured_source, *options)
    assert exit_code == 1
    assert "100%" in stdout
    assert "Check [preprocessing]" in stdout


def test_adaptation_with_five_loaders_refines_every_trainable_source(
    source_files, loader_sources, images, camvid11, tmp_path
):
    """The AdaptSegNet model takes BGR, the torchvision model has a coarser class, and ONNX is frozen."""
    owner_source_files = [source_files[name] for name in ("adaptsegnet", "mmseg", "hub-segformer", "onnx")]
    owner_source_files.append(loader_sources["torchvision"])
    settings = QUICK_SETTINGS | {
        "rounds": 1,
        "refine": {"steps": 1, "batch_size": 2, "crop": [48, 64]},
        "fusion": {"rule": "mean"},
        "student": {"backbone": "segformer-b0", "pretrained": False},
    }
    run = ucda.run_adaptation(
        images,
        classes=camvid11,
        sources=owner_source_files,
        output_directory=tmp_path / "run",
        settings=settings,
        device="cpu-float32",
    )
    owners = run.summary.owners.values()
    assert [owner.excluded for owner in owners] == [None] * 5
    assert all(owner.share > 0.05 for owner in owners)
    refined_sources = {
        path.parts[-4]: Source.read(path) for path in run.directory.glob("owners/*/*/refined/source.toml")
    }
    assert sorted(refined_sources) == ["adaptsegnet", "hub-segformer", "mmseg", "torchvision"]
    image_batch = create_image_batch(32, 32)
    for source in map(Source.read, owner_source_files):
        if refined_source := refined_sources.get(source.config.name):
            assert not torch.equal(refined_source.load_model()(image_batch), source.load_model()(image_batch))
