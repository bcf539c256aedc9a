"""Exporting a student to ONNX."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import ucda
from tests.support.scene_videos import generate_frame
from tests.support.tensorrt import assert_tensorrt_accepts
from ucda.common.data.images import convert_to_tensor
from ucda.common.errors import UserError
from ucda.common.models.onnx_model import OnnxModel
from ucda.common.models.serialisation import load_model, save_model
from ucda.common.models.student import Architecture
from ucda.server.serving import export

pytestmark = pytest.mark.usefixtures("shallow_vit")

ARCHITECTURE_OPTIONS = {
    "cnn": {"backbone": "test_resnet", "zoom": 1.5},
    "vit": {"backbone": "test_vit", "frozen": True, "adapters": 2},
    "tiled-vit": {"backbone": "test_vit", "frozen": True, "tiles": 2, "edge_filter": True},
    "realtime": {"backbone": "test_efficientnet", "context": "test_vit"},
}


def write_student(model_directory, classes, family):
    """Write a student with random weights that never predicts class 0."""
    architecture = Architecture(pretrained=False, width=16, **ARCHITECTURE_OPTIONS[family])
    model = architecture.create_model(classes, range(1, len(classes)), 100)
    for seed in range(30):  # updates the batch statistics, so that the predictions depend on the image
        model(convert_to_tensor(generate_frame(seed))[None])
    save_model(model, architecture, model_directory)
    return model_directory


def run_in_openvino(path, image):
    sys.modules.setdefault("openvino.tools.ovc", None)  # importing it sends telemetry
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return model(np.asarray(image))


@pytest.mark.parametrize("family", ARCHITECTURE_OPTIONS)
def test_export_matches_pytorch_at_any_size_in_plain_onnxruntime(tmp_path, camvid11, images, family):
    model_directory = write_student(tmp_path / "model", camvid11, family)
    output_file = tmp_path / "model.onnx"
    report = ucda.export_model(model_directory, output_file, images=images)
    assert len(report.parity) == 3
    assert report.flops > report.parameter_count > 10_000
    session = onnxruntime.InferenceSession(output_file)
    assert tuple(json.loads(session.get_modelmeta().custom_metadata_map["classes"])) == camvid11.classes
    assert_tensorrt_accepts(onnx.load(output_file))
    assert report.byte_count == output_file.stat().st_size
    assert str(Path(torch.__file__).parent).encode() not in output_file.read_bytes()
    reference = ucda.load_model(model_directory, device="cpu-float32")
    for size in [(16, 16), (97, 61), (64, 64), (333, 211), (40, 150)]:
        image = generate_frame(40).resize(size)
        (class_ids,) = session.run(None, {"image": np.asarray(image)})
        assert (class_ids == reference.predict_mask(image)).mean() >= 0.999
        assert len(np.unique(class_ids)) > 1
        assert class_ids.min() > 0
    assert (run_in_openvino(output_file, image)["labels"] == class_ids).mean() >= 0.999
    reversed_ids = ucda.load_model(output_file, classes=camvid11.classes[::-1]).predict_mask(image)
    assert np.array_equal(reversed_ids, 10 - ucda.load_model(output_file).predict_mask(image))


def test_static_float16_export_with_confidence(tmp_path, camvid11, images):
    model_directory = write_student(tmp_path / "model", camvid11, "realtime")
    output_file = tmp_path / "model.onnx"
    ucda.export_model(
        model_directory, output_file, shape="90x150", float16=True, confidence=True, images=images
    )
    model_proto = onnx.load(output_file)
    assert_tensorrt_accepts(model_proto)
    assert not {"Shape", "Range"} & {node.op_type for node in model_proto.graph.node}
    largest_weight = max(model_proto.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    assert largest_weight.data_type == onnx.TensorProto.FLOAT16

    image = generate_frame(40).resize((150, 90))
    confidence, class_ids = (
        load_model(model_directory)(convert_to_tensor(image)[None])[0].detach().softmax(0).max(0)
    )
    session = onnxruntime.InferenceSession(output_file)
    assert [output.shape for output in session.get_outputs()] == [[90, 150]] * 2
    for outputs in (session.run(None, {"image": np.asarray(image)}), run_in_openvino(output_file, image)):
        assert (outputs[0] == class_ids.numpy()).mean() > 0.99
        np.testing.assert_allclose(outputs[1], confidence, atol=0.01)
    with pytest.raises(UserError, match="is 96×64, but the model was exported for 150×90 only"):
        ucda.load_model(output_file).predict_mask(generate_frame(0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--int8", "--float16"], "not both"),
        *(
            (["--shape", shape], "such as 512x1024")
            for shape in ("512", "0x64", "3x64x64", "-1x64", "99999x99999")
        ),
    ],
)
def test_invalid_options_are_refused_before_any_file_is_written(run_cli, tmp_path, options, message):
    assert message in run_cli("export", tmp_path, "--out", tmp_path / "model.onnx", *options)[0]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["cnn", "realtime"])
def test_int8_export_reports_its_agreement_with_float32(
    run_cli, tmp_path, camvid11, images, monkeypatch, family
):
    monkeypatch.setattr(export, "_MIN_INT8_MIOU", 0.3)  # random weights give many nearly equal logits
    model_directory = write_student(tmp_path / "model", camvid11, family)
    output_file = tmp_path / "model.onnx"
    exit_code, stdout, _ = run_cli(
        "export", model_directory, "--out", output_file, "--int8", "--images", images
    )
    assert exit_code == 0
    assert b"QuantizeLinear" in output_file.read_bytes()
    assert_tensorrt_accepts(onnx.load(output_file))
    image = generate_frame(40)
    assert (
        run_in_openvino(output_file, image)["labels"] == ucda.load_model(output_file).predict_mask(image)
    ).mean() > 0.9
    assert "FLOPs" in stdout
    assert 50 < float(re.search(r"int8 keeps +([\d.]+)%", stdout)[1]) <= 100
    assert "exists" in run_cli("export", model_directory, "--out", output_file)[0]
    assert "Give images (--images)" in run_cli("export", model_directory, "--out", tmp_path / "other.onnx")[0]


def test_export_that_fails_the_parity_check_is_not_written(tmp_path, finished_run, monkeypatch):
    predict_class_ids = OnnxModel.__call__

    def corrupt_first_row(model, image):
        return predict_class_ids(model, image).index_fill(0, torch.tensor(0), 99)

    monkeypatch.setattr(OnnxModel, "__call__", corrupt_first_row)
    with pytest.raises(UserError, match="agrees on only 98"):
        ucda.export_model(finished_run, tmp_path / "model.onnx")
    assert not (tmp_path / "model.onnx").exists()
