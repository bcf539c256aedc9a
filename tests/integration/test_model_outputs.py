"""Models whose output is not one softmax head: sigmoids, several outputs, class ids and queries."""

import tomllib

import pytest
import segmentation_models_pytorch as smp
import torch
import transformers
from torch import nn
from torch.nn.functional import interpolate
from torch.testing import assert_close

import ucda
from tests.support.checkpoints import CLASS_NAMES, load_source_model
from tests.support.constants import QUICK_SETTINGS
from tests.support.files import write_toml
from tests.support.segmenter_contract import assert_segmenter_contract, create_image_batch, normalise_images
from ucda.clients.loaders.format_detection import draft_source_file
from ucda.common.data.supervision import VOID
from ucda.common.errors import UserError

IMAGES = create_image_batch(64, 96)
KERNEL = torch.randn(4, 3, generator=torch.Generator().manual_seed(0))
QUERY_CLASSES = 3 * torch.randn(1, 4, 5, generator=torch.Generator().manual_seed(1))


def compute_logits(inputs):
    return nn.functional.conv2d(inputs, KERNEL[..., None, None])


LOGITS = compute_logits(normalise_images(IMAGES))


def load_onnx_model(directory, function, example=None, output_names=("output",), **model_keys):
    class Model(nn.Module):
        def forward(self, inputs):
            return function(inputs)

    example = torch.zeros(1, 3, 64, 96) if example is None else example
    torch.onnx.export(Model(), (example,), directory / "net.onnx", output_names=output_names, dynamo=False)
    return load_source_model(directory, "onnx", weights="net.onnx", **model_keys)


def load_python_model(directory, expression, **model_keys):
    """`expression` computes the model's result from `logits`."""
    (directory / "net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def forward(self, images):\n"
        f"        logits, query_classes = super().forward(images), torch.tensor({QUERY_CLASSES.tolist()})\n"
        f"        return {expression}\n"
        "def build():\n"
        "    return Net(3, 4, 1, bias=False)\n"
    )
    return load_source_model(
        directory, "python", {"weight": KERNEL[..., None, None]}, function="net:build", **model_keys
    )


def assert_class_ids(model, expected, class_map=None):
    assert (model.predict_class_ids(IMAGES, class_map=class_map) == expected).float().mean() > 0.995


pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.mark.parametrize(
    "convert_output",
    [
        lambda logits: logits.permute(0, 2, 3, 1),
        lambda logits: logits.half(),
        lambda logits: logits.softmax(1).permute(0, 2, 3, 1),
        lambda logits: (255 * logits.softmax(1)).round().byte(),
        lambda logits: logits[0],
        lambda logits: logits.argmax(1),
        lambda logits: logits.argmax(1, keepdim=True).float(),
        lambda logits: logits.argmax(1)[..., None].int(),
        lambda logits: logits.argmax(1)[0].byte(),
    ],
)
def test_onnx_output_in_any_layout_and_dtype(tmp_path, convert_output):
    model = load_onnx_model(tmp_path, lambda inputs: convert_output(compute_logits(inputs)))
    assert_class_ids(model, LOGITS.argmax(1))


@pytest.mark.parametrize(
    ("example", "convert_input"),
    [
        (torch.zeros(1, 64, 96, 3), lambda inputs: inputs.permute(0, 3, 1, 2)),
        (torch.zeros(2, 3, 64, 96).half(), lambda inputs: inputs.float()),
        (torch.zeros(1, 3, 64, 96).byte(), lambda inputs: normalise_images(inputs.float())),
        (
            torch.zeros(64, 96, 3).byte(),
            lambda inputs: normalise_images(inputs.permute(2, 0, 1)[None].float()),
        ),
    ],
)
def test_onnx_input_in_any_layout_and_dtype(tmp_path, example, convert_input):
    model = load_onnx_model(tmp_path, lambda inputs: compute_logits(convert_input(inputs)), example)
    assert_class_ids(model, LOGITS.argmax(1))


def test_class_id_without_a_name_is_refused(tmp_path):
    model = load_onnx_model(tmp_path, lambda inputs: compute_logits(inputs).argmax(1) + 1)
    with pytest.raises(UserError, match="class id 4, but `classes` has 4 names"):
        model(IMAGES)


def test_main_output_is_told_apart_or_must_be_named(tmp_path):
    def run_heads(inputs):
        logits = compute_logits(inputs)
        return -logits, logits, logits[:, :1]

    model = load_onnx_model(tmp_path, run_heads, output_names=["aux", "main", "boundary"])
    assert_class_ids(model, LOGITS.argmax(1))
    assert "of its 3 outputs, 'main' is read" in model.net.list_notes()
    with pytest.raises(UserError, match=r"3 outputs: 'p' \(1, 4, 64, 96\), 'i' .* output = "):
        load_onnx_model(tmp_path, run_heads, output_names=["p", "i", "d"])
    assert "output = " in draft_source_file(tmp_path / "net.onnx")
    assert_class_ids(load_source_model(tmp_path, "onnx", weights="net.onnx", output="i"), LOGITS.argmax(1))
    with pytest.raises(UserError, match=r"`output` is \['main'\], but the model returns 'p'"):
        load_source_model(tmp_path, "onnx", weights="net.onnx", output="main")
    with pytest.raises(UserError, match="2 outputs"):
        load_python_model(tmp_path, "-logits, logits")
    assert_class_ids(load_python_model(tmp_path, "-logits, logits", output=1), LOGITS.argmax(1))


@pytest.mark.parametrize("expression", ["logits[:, :1]", "logits[:, :1].sigmoid()", "logits[:, 0]"])
@pytest.mark.parametrize("classes", [["other", "road"], ["road"]])
def test_one_output_is_a_binary_model(tmp_path, camvid11, expression, classes):
    model = load_python_model(tmp_path, expression, classes=classes)
    assert_close(model(IMAGES).softmax(1)[:, 1], LOGITS[:, 0].sigmoid(), atol=1e-4, rtol=0)
    assert_class_ids(model, torch.where(LOGITS[:, 0] > 0, 3, VOID), model.match_classes(camvid11))


@pytest.mark.parametrize(
    ("expression", "model_keys"), [("logits", {"activation": "sigmoid"}), ("logits.sigmoid()", {})]
)
def test_no_class_is_predicted_where_no_sigmoid_fires(tmp_path, expression, model_keys):
    model = load_python_model(tmp_path, expression, **model_keys)
    expected = torch.where(LOGITS.amax(1) > 0, LOGITS.argmax(1), VOID)
    assert 0 < (expected == VOID).float().mean() < 1
    assert_class_ids(model, expected, model.match_classes(model.classes))
    model = load_python_model(tmp_path, expression, classes=["other", *CLASS_NAMES], **model_keys)
    assert_class_ids(model, (expected + 1) % 256, model.match_classes(model.classes))


def test_sigmoid_and_binary_owners_are_refined_in_a_run(tmp_path, sources, run_quick_adaptation):
    source_files = [sources["ucda"]]
    for name, class_names in [("sigmoid", ["road", "car"]), ("binary", ["road"])]:
        model = smp.FPN(
            "tu-test_resnet", encoder_weights=None, classes=len(class_names), activation="sigmoid"
        )
        model.save_pretrained(tmp_path / name)
        model_table = {"loader": "smp", "weights": name, "classes": class_names}
        source_files.append(write_toml(tmp_path / f"{name}.toml", {"name": name, "model": model_table}))
    assert tomllib.loads(draft_source_file(tmp_path / "sigmoid"))["model"]["activation"] == "sigmoid"
    run = run_quick_adaptation(sources=source_files, settings=QUICK_SETTINGS | {"rounds": 1})
    assert [owner.excluded for owner in run.summary.owners.values()] == [None] * 3
    (refined_file,) = run.directory.glob("owners/sigmoid/*/refined/source.toml")
    assert ucda.load_model(refined_file).class_names == ("road", "car", "no class")


def test_query_model_gives_the_same_classes_through_onnx_and_python(tmp_path):
    scores = torch.einsum("bqc,bqhw->bchw", QUERY_CLASSES.softmax(-1)[..., :-1], LOGITS.sigmoid())
    models = [
        load_onnx_model(
            tmp_path,
            lambda inputs: (compute_logits(inputs), QUERY_CLASSES + 0 * inputs.sum()),
            output_names=["a", "b"],
        ),
        load_python_model(
            tmp_path, "{'pred_logits': query_classes, 'pred_masks': logits, 'aux_outputs': []}"
        ),
    ]
    for model in models:
        assert_class_ids(model, scores.argmax(1))


def test_eomt_keeps_the_aspect_ratio_and_refines_its_vit_as_the_backbone(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_blocks": 1,
        "num_queries": 5,
    }
    config = transformers.EomtConfig(
        image_size=64, patch_size=8, id2label=dict(enumerate(CLASS_NAMES)), **sizes
    )
    library_model = transformers.EomtForUniversalSegmentation(config).eval()
    library_model.attn_mask_probs.zero_()  # as after training
    library_model.save_pretrained(tmp_path / "eomt")
    model = load_source_model(tmp_path, "transformers", weights="eomt")

    images = create_image_batch(64, 128)
    output = library_model(torch.cat(normalise_images(images).chunk(2, -1)))
    scores = torch.einsum(
        "bqc,bqhw->bchw",
        output.class_queries_logits.softmax(-1)[..., :-1],
        output.masks_queries_logits.sigmoid(),
    )
    expected = torch.cat(interpolate(scores / scores.sum(1, keepdim=True), 64, mode="bilinear").chunk(2), -1)
    assert_close(model(images).softmax(1), expected, atol=1e-5, rtol=1e-4)
    assert_segmenter_contract(model)
    head_names = {
        name.partition(".")[0]
        for name, _ in model.net.native.named_parameters()
        if not name.startswith(model.net.backbone_prefix)
    }
    assert head_names == {"query", "upscale_block", "mask_head", "class_predictor"}
