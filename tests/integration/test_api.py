"""The checks and conversions that the public functions make, whoever calls them."""

import inspect
import json
import shutil
import socket

import numpy as np
import pytest
import torch
from PIL import Image

import ucda
from tests.support.constants import QUICK_SETTINGS
from ucda.cli.main import app
from ucda.common.protocol import keys
from ucda.common.protocol.invitation import Address
from ucda.common.supervisor import find_free_port
from ucda.server.federation.directory import Federation


@pytest.fixture
def federation(tmp_path):
    federation = Federation.create(tmp_path / "fed", Address.parse("localhost:8443"), None)
    federation.owner_registry.add_owner("acme", keys.generate_key().public_key())
    return federation


@pytest.fixture(scope="module")
def run(tmp_path_factory, images, sources):
    """Its settings hold the value types that a script produces."""
    settings = QUICK_SETTINGS | {"rounds": np.int64(0), "distil": {"steps": 2, "crop": (32, 32)}}
    return ucda.run_adaptation(
        str(images),
        classes=["sky", "road", "car"],
        sources=sources["ucda"],
        output_directory=str(tmp_path_factory.mktemp("api") / "run"),
        settings=settings,
        device=torch.device("cpu"),
    )


@pytest.mark.parametrize("consent", [{}, {"share_images": False}, {"share_images": "no"}])
def test_federation_run_without_consent_is_refused_before_any_file_is_written(
    tmp_path, images, federation, consent
):
    arguments = {"classes": "camvid11", "federation": federation.directory, "settings": QUICK_SETTINGS}
    with pytest.raises(ucda.UserError, match="share_images=True"):
        ucda.run_adaptation(images, output_directory=tmp_path / "run", **arguments, **consent)
    assert not (tmp_path / "run").exists() and not federation.list_queued_runs()


def test_dry_run_needs_no_consent_and_has_no_summary(tmp_path, images, federation):
    arguments = {"classes": "camvid11", "federation": federation.directory, "settings": QUICK_SETTINGS}
    dry_run = ucda.run_adaptation(images, output_directory=tmp_path / "run", dry_run=True, **arguments)
    assert list(json.loads((dry_run.directory / "dry-run/plan.json").read_text())["recipients"]) == ["acme"]
    assert not federation.list_queued_runs()
    with pytest.raises(ucda.UserError, match="not finished"):
        _ = dry_run.summary
    with pytest.raises(ucda.UserError, match="not finished"):
        ucda.load_run(dry_run)


def test_summary_has_the_values_of_the_json_file(run):
    stored = json.loads((run.directory / "summary.json").read_text())
    assert run.summary.model_dump(mode="json", exclude_unset=True) == stored
    assert run.summary.owners["ucda"].share == 1
    assert "parent" not in stored
    assert (run.settings.rounds, run.settings.distil.crop) == (0, (32, 32))


def test_run_stays_valid_after_the_working_directory_changes(run, monkeypatch, tmp_path):
    monkeypatch.chdir(run.directory.parent)
    loaded_run = ucda.load_run("run")
    monkeypatch.chdir(tmp_path)
    assert loaded_run == run and loaded_run.report_file.is_file()
    assert ucda.load_model(loaded_run.model_directory).class_names == ("sky", "road", "car")


def test_predict_mask_agrees_for_every_input_type_and_with_predict_files(sources, images, tmp_path):
    path = images / "a.png"
    assert ucda.predict_files(sources["smp"], path, output_directory=tmp_path) == 1
    expected_mask = np.array(Image.open(tmp_path / "masks/a.png"))
    assert len(np.unique(expected_mask)) > 1
    pixels = np.array(Image.open(path))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    model = ucda.load_model(sources["smp"])
    for image in (path, str(path), Image.open(path), pixels, tensor, tensor / 255):
        np.testing.assert_array_equal(model.predict_mask(image), expected_mask, strict=True)


def test_loaded_model_is_evaluated_in_other_classes_as_its_file_is(loader_sources, images, tmp_path):
    for name in ("images", "labels"):
        (tmp_path / name).mkdir()
    shutil.copy(images / "a.png", tmp_path / "images")
    mapped_model = ucda.load_model(loader_sources["torchvision"], classes="camvid11")
    mask = mapped_model.predict_mask(images / "a.png")
    ucda.predict_files(mapped_model, images / "a.png", output_directory=tmp_path / "predictions")
    np.testing.assert_array_equal(Image.open(tmp_path / "predictions/masks/a.png"), mask)
    Image.fromarray(np.where(mask == 255, 11, mask).astype(np.uint8)).save(tmp_path / "labels/a.png")
    model = ucda.load_model(loader_sources["torchvision"])
    assert "ground" in model.class_names
    dataset = {"images": tmp_path / "images", "labels": tmp_path / "labels", "encoding": "camvid11"}
    assert ucda.evaluate_model(model, classes="camvid11", **dataset).miou == 100


def test_server_frees_its_port_and_can_be_started_again(run):
    port = find_free_port()
    for _ in range(2):
        server = ucda.start_server(run, listen=f"127.0.0.1:{port}")
        with pytest.raises(ucda.UserError, match="Cannot listen"):
            ucda.start_server(run, listen=f"127.0.0.1:{port}")
        assert server.stop() and server.stop()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


@pytest.mark.parametrize(
    ("function_name", "arguments", "message"),
    [
        ("run_adaptation", {"sources": []}, r"either sources \(--source\)"),
        ("run_adaptation", {"federation": "fed"}, r"either sources \(--source\)"),
        ("run_adaptation", {"validation_images": "v"}, r"validation_labels \(--val-labels\) together"),
        ("run_adaptation", {"validation_images": "v", "validation_labels": "v"}, "Give the encoding"),
        ("run_adaptation", {"encoding": "camvid11"}, "only with"),
        (
            "run_adaptation",
            {"settings": {"round": 2}},
            "settings: unknown key 'round'. Did you mean 'rounds'",
        ),
        ("run_adaptation", {"settings": {"seed": object()}}, "settings: <object"),
        ("run_adaptation", {"settings": "missing.toml"}, "missing.toml: cannot read"),
        ("run_adaptation", {"device": "gpu"}, "'gpu', expected auto"),
        ("run_adaptation", {"device": "cuda:99"}, "'cuda:99', but PyTorch sees"),
        ("finetune_model", {}, "needs something new"),
        ("finetune_model", {"source_images": "s"}, "source_encoding .* together"),
        ("distil_model", {"student": "resnet_18"}, "Did you mean 'resnet18'"),
        ("select_images", {"budget": 0}, "is 0, expected an integer of at least 1"),
        ("select_images", {"budget": 1.5}, "is 1.5, expected an integer"),
        ("select_images", {"budget": 1, "method": "entropie"}, "'entropie', expected one of"),
        ("select_images", {"budget": 1, "seed": -1}, r"seed \(--seed\) is -1"),
    ],
)
def test_invalid_argument_raises_user_error_and_writes_nothing(
    run, images, sources, tmp_path, function_name, arguments, message
):
    first_argument = run
    if function_name == "run_adaptation":
        first_argument = images
        arguments = {"classes": "camvid11", "sources": [sources["ucda"]]} | arguments
    with pytest.raises(ucda.UserError, match=message):
        getattr(ucda, function_name)(first_argument, output_directory=tmp_path / "output", **arguments)
    assert not (tmp_path / "output").exists()


def test_out_of_range_limits_and_missing_files_raise_user_error(run, tmp_path):
    with pytest.raises(ucda.UserError, match=r"window \(--window\) is 8"):
        ucda.load_model(run, window=8)
    with pytest.raises(ucda.UserError, match=r"batch_size \(--batch\) is 0"):
        ucda.start_server(run, batch_size=0)
    with pytest.raises(ucda.UserError, match="token: No such file") as raised:
        ucda.start_server(run, token_file=tmp_path / "token")
    assert isinstance(raised.value.__cause__, FileNotFoundError)


def test_demo_refuses_a_non_empty_directory(run_cli, tmp_path):
    (tmp_path / "mine.txt").touch()
    assert "is not empty" in run_cli("demo", "--out", tmp_path)[0]


def test_every_command_that_runs_a_model_has_a_device_option():
    parameters = {
        command.name: inspect.signature(command.callback).parameters for command in app.registered_commands
    }
    assert "adapt" in parameters
    assert [name for name in parameters if "device" not in parameters[name]] == ["clean"]
