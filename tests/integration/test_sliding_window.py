"""Sliding-window inference through `load_model`."""

import pytest
import torch

import ucda
from tests.support import checkpoints
from tests.support.files import write_toml
from tests.support.scene_videos import generate_frame
from ucda.server.serving import sliding_window


def predict_interior(predictor, image):
    """Omit the last row and column, which are interpolated with any padding."""
    return predictor.predict_class_ids(image)[:-1, :-1]


@pytest.mark.parametrize("size", [(320, 96), (130, 258)], ids=["wide", "tall"])
def test_windowed_prediction_equals_full_frame_prediction(tmp_path, size, monkeypatch):
    torch.manual_seed(0)
    checkpoints.write_onnx(tmp_path / "model.onnx")
    model_table = {"loader": "onnx", "weights": "model.onnx", "classes": checkpoints.CLASS_NAMES}
    source_file = write_toml(tmp_path / "source.toml", {"name": "s", "model": model_table})
    image = generate_frame(0).resize(size)
    expected = predict_interior(ucda.load_model(source_file), image)
    assert len(expected.unique()) > 1
    assert torch.equal(predict_interior(ucda.load_model(source_file, window=64), image), expected)

    monkeypatch.setattr(sliding_window, "_MAX_INPUT_SIDE", 96)
    predictor = ucda.load_model(source_file)
    input_shapes = []
    predictor.model.net.register_forward_pre_hook(lambda _, inputs: input_shapes.append(inputs[0].shape))
    assert torch.equal(predict_interior(predictor, image), expected)
    assert max(map(max, input_shapes)) == 96
