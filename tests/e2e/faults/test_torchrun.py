"""Real `torchrun` processes on gloo."""

import os
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from tests.support.constants import QUICK_SETTINGS, STUDENT_WEIGHTS, TINY_VIT
from tests.support.files import write_toml
from ucda.common.supervisor import find_free_port
from ucda.server.run.stored_run import StoredRun

# Each process prints its rank once for every crop in a batch that it loads.
LAUNCHER = """
import os
from ucda.cli.main import main
from ucda.common.training.crop_dataset import CropDataset

load_batch = CropDataset.__getitem__

def load_and_report_batch(dataset, step):
    batch = load_batch(dataset, step)
    os.write(1, os.environ.get("RANK", "0").encode() * len(batch.images))
    return batch

CropDataset.__getitem__ = load_and_report_batch
main()
"""
DISTIL_CONFIG = {
    "steps": 6,
    "batch_size": 4,
    "crop": [48, 64],
    "optimiser": "sgd",
    "freeze_batch_norm": True,
    "backbone_lr": 0.02,
    "head_lr": 0.02,
    "jitter": 0.3,
}


def run_adapt_command(directory, process_count, *arguments):
    """In float32, where the order of a sum hardly matters."""
    script = directory / "launcher.py"
    script.write_text(LAUNCHER)
    command = [sys.executable]
    if process_count > 1:
        command += ["-m", "torch.distributed.run", "--nproc-per-node", process_count]
        command += ["--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    command += [script, "adapt", "--device", "cpu-float32", *arguments]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(
        list(map(str, command)), cwd=directory, env=environment, capture_output=True, text=True, timeout=240
    )


def test_two_ranks_train_the_same_model_as_one_process(tmp_path, images, sources):
    (tmp_path / "frames").mkdir()
    for index, name in enumerate(["a.png", "b.JPG", "día 1/a.png"]):
        Image.open(images / name).resize((96, 64)).save(tmp_path / "frames" / f"{index}.png")
    # The ignored strip overlaps the crops unevenly, so the ranks' cell counts differ.
    ignore_mask = Image.new("L", (96, 64))
    ignore_mask.paste(255, (0, 0, 40, 64))
    ignore_mask.save(tmp_path / "ignore.png")
    overrides = {"rounds": 1, "student": TINY_VIT | {"frozen": True}, "distil": DISTIL_CONFIG}
    write_toml(tmp_path / "c.toml", QUICK_SETTINGS | overrides)
    options = ["--images", "frames", "--classes", "camvid11", "--source", sources["smp"]]
    options += ["--config", "c.toml", "--ignore-mask", "ignore.png"]
    for process_count in (1, 2):
        result = run_adapt_command(tmp_path, process_count, "--out", process_count, *options)
        assert result.returncode == 0, result.stderr
        assert result.stderr.count("Finished") == 1
    single_weights, ddp_weights = (load_file(tmp_path / name / STUDENT_WEIGHTS) for name in "12")
    torch.testing.assert_close(ddp_weights, single_weights, rtol=1e-4, atol=1e-6)
    assert result.stdout.count("1") == DISTIL_CONFIG["steps"] * DISTIL_CONFIG["batch_size"] / 2
    losses = [StoredRun.open(tmp_path / name).state.metrics["loss/distilling"] for name in "12"]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)

    (tmp_path / "masks").mkdir()
    Image.new("L", (96, 64), 3).save(tmp_path / "masks" / "0.png")
    # Adapters are forward hooks, which must survive the pickling of the training job.
    overrides = {"tune": {"steps": 4, "batch_size": 1, "crop": [32, 48]}, "labels": {"adapters": 2}}
    write_toml(tmp_path / "c.toml", overrides)
    options = ["--labels", "masks", "--encoding", "camvid11", "--config", "c.toml"]
    result = run_adapt_command(tmp_path, 2, "--from", "2", "--out", "tuned", *options)
    assert result.returncode == 0, result.stderr
    finetuned_weights = load_file(tmp_path / "tuned" / STUDENT_WEIGHTS)
    assert not torch.equal(finetuned_weights["classifier.bias"], ddp_weights["classifier.bias"])


def test_user_error_on_rank_zero_ends_every_process(tmp_path):
    result = run_adapt_command(tmp_path, 2, "--out", "run")
    assert result.returncode and "Error: Give --images and --classes" in result.stderr
