"""Each CUDA path gives the CPU's result, up to the rounding of bfloat16."""

import io
import json
import shutil
import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.constants import TINY_VIT
from tests.support.files import write_toml
from ucda.common.config import merge_tables
from ucda.common.models.device import select_device
from ucda.common.models.serialisation import load_model
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.server.media import anonymiser

CLASSES = "coordinator/classes.toml"
TEST_SET = f"--images coordinator/test/images --labels coordinator/test/labels --encoding {CLASSES}"
VALIDATION_SET = "--val-images coordinator/test/images --val-labels coordinator/test/labels"
TRAINING = {"batch_size": 8, "crop": [96, 96]}
# Both devices get the GPU's defaults. At 100 steps between checkpoints, the GPU uses loader workers.
SHARED_SETTINGS = {"budget": "cuda", "checkpoint_steps": 100, "distil": TRAINING | {"steps": 200}}
FIRST_RUN = SHARED_SETTINGS | {"refine": TRAINING | {"steps": 32}}
CNN = {"student": {"backbone": "resnet10t", "pretrained": False, "width": 32}}
DEFAULT_RECIPE = FIRST_RUN | {
    "guide": TINY_VIT | {"strength": 0.02},
    "student": TINY_VIT | {"frozen": True, "width": 32},
    "fusion": {"scales": [1.4]},
}
FIRST_RUNS = {
    "paper": FIRST_RUN | CNN | {"recipe": "paper"},
    "default": DEFAULT_RECIPE,
    "small-cache": merge_tables(DEFAULT_RECIPE, {"max_images": 100, "guide": {"cache_gb": 0.003}}),
}
TUNE = {"tune": {"steps": 100, "crop": [96, 96]}}
REALTIME = {"backbone": "realtime", "pretrained": False, "context": "test_vit"}
DERIVED_RUNS = {
    "adapters": TUNE,
    "cached-features": TUNE | {"labels": {"adapters": 0}},
    "answers": TUNE | {"labels": {"adapters": 0}},
    "new-student": TUNE | CNN | {"distil": SHARED_SETTINGS["distil"]},
    "realtime": TUNE | {"student": REALTIME, "distil": SHARED_SETTINGS["distil"]},
}
# Rounding differences grow during training, so a trained model gets a wider tolerance than a forward pass.
TRAINED_MIOU_TOLERANCE = 4
INFERENCE_MIOU_TOLERANCE = 0.3
MIN_PIXEL_AGREEMENT = 0.99
API_SCRIPT = """
import torch, ucda

rng_state = torch.cuda.get_rng_state()
run = ucda.run_adaptation(
    "coordinator/target", classes="{classes}", sources={sources}, output_directory="api",
    settings="default.toml", device="cuda:0",
)
score = ucda.evaluate_model(
    ucda.load_model(run, device="cuda:0"), images="coordinator/test/images", labels="coordinator/test/labels",
    encoding="{classes}", classes="{classes}",
)
assert torch.equal(torch.cuda.get_rng_state(), rng_state)
print(score.miou)
"""


def build_adapt_command(workspace, name, settings, inputs):
    write_toml(workspace.directory / f"{name}.toml", settings)
    return f"adapt {inputs} --config {name}.toml --encoding {CLASSES} --out {name}-{{device}}"


def build_first_run_inputs(workspace):
    sources = " ".join(f"--source {path}" for path in workspace.source_paths)
    return f"--images coordinator/target --classes {CLASSES} {sources} {VALIDATION_SET}"


@pytest.fixture(scope="module")
def first_runs(workspace):
    inputs = build_first_run_inputs(workspace)
    workspace.run_on_both_devices(
        *(build_adapt_command(workspace, *run, inputs) for run in FIRST_RUNS.items())
    )


@pytest.fixture(scope="module")
def derived_runs(workspace, first_runs):
    """They learn from target frames that the paper recipe's student has labelled."""
    workspace.run_command("cuda", "select paper-cuda --budget 6 --out selection")
    workspace.run_command("cuda", "predict paper-cuda coordinator/target --out oracle")
    workspace.run_command(
        "cuda", f"review default-cuda --out answers.jsonl --oracle-labels oracle/masks --encoding {CLASSES}"
    )
    inputs = "--from default-cuda --labels selection/masks"
    workspace.run_on_both_devices(
        *(
            build_adapt_command(
                workspace, name, settings, f"{inputs} --labels answers.jsonl" if name == "answers" else inputs
            )
            for name, settings in DERIVED_RUNS.items()
        )
    )


def compare_scores(title, cuda_miou, cpu_miou, tolerance):
    print(f"{title}: {cuda_miou:.2f} mIoU on CUDA, {cpu_miou:.2f} on the CPU")
    assert cuda_miou == pytest.approx(cpu_miou, abs=tolerance)
    assert cuda_miou > 30  # two equally broken models would also agree


def read_validation_scores(workspace, name):
    assert workspace.read_json(f"{name}-cuda/run.json")["device"] == "cuda"
    assert workspace.read_json(f"{name}-cpu/run.json")["device"].startswith("cpu")
    return [workspace.read_json(f"{name}-{device}/summary.json")["validation"] for device in ("cuda", "cpu")]


@pytest.mark.usefixtures("first_runs")
@pytest.mark.parametrize("name", FIRST_RUNS)
def test_first_run_matches_cpu(workspace, name):
    cuda, cpu = read_validation_scores(workspace, name)
    for key, tolerance in {"fusion_before": 1, "fusion_after": 2, "student": TRAINED_MIOU_TOLERANCE}.items():
        compare_scores(f"{name}, {key}", cuda[key]["miou"], cpu[key]["miou"], tolerance)


@pytest.mark.usefixtures("derived_runs")
@pytest.mark.parametrize("name", DERIVED_RUNS)
def test_derived_run_matches_cpu(workspace, name):
    cuda, cpu = read_validation_scores(workspace, name)
    compare_scores(name, cuda["student"]["miou"], cpu["student"]["miou"], TRAINED_MIOU_TOLERANCE)
    adapters = load_model(workspace.directory / f"{name}-cuda" / "model").net.backbone.adapters
    assert bool(adapters) == (name == "adapters")
    assert all(adapter.up.weight.any() for adapter in adapters)


@pytest.mark.usefixtures("derived_runs")
def test_export_and_evaluation_match_cpu(workspace):
    runs = ["paper-cuda", "adapters-cuda", "realtime-cuda"]
    workspace.run_commands([("cuda", f"export {run} --out {run}.onnx") for run in runs])
    models = " ".join([*runs, *(f"{run}.onnx" for run in runs), *workspace.source_paths])
    outputs = workspace.run_on_both_devices(f"evaluate {models} {TEST_SET} --classes {CLASSES} --json")
    cuda, cpu = (
        {line["model"]: line["miou"] for line in map(json.loads, text.splitlines())} for text in outputs
    )
    for model in models.split():
        compare_scores(model, cuda[model], cpu[model.removesuffix(".onnx")], INFERENCE_MIOU_TOLERANCE)


@pytest.mark.usefixtures("derived_runs")
def test_review_matches_cpu(workspace):
    outputs = [
        workspace.run_command(device, "review default-cuda --out answers.jsonl --json")
        for device in ("cuda", "cpu")
    ]
    compare_scores("review", *(json.loads(text.splitlines()[0])["miou"] for text in outputs), 1)


@pytest.mark.usefixtures("first_runs")
def test_run_on_new_frames_continues_the_student(workspace):
    sources = " ".join(f"--source {path}" for path in workspace.source_paths)
    inputs = f"--from default-cuda --images coordinator/test/images {sources} {VALIDATION_SET}"
    workspace.run_on_both_devices(f"adapt {inputs} --encoding {CLASSES} --out continued-{{device}}")
    cuda, cpu = read_validation_scores(workspace, "continued")
    compare_scores("new frames", cuda["student"]["miou"], cpu["student"]["miou"], TRAINED_MIOU_TOLERANCE)


def test_detector_runs_on_the_gpu(monkeypatch):
    """Its weights are random, because nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    names = ["person", "car", "truck", "bus", "motorcycle"]
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(
        transformers.DetrConfig(
            backbone_config=backbone,
            id2label=dict(enumerate(names)),
            label2id={name: index for index, name in enumerate(names)},
        )
    )
    monkeypatch.setattr(anonymiser, "_load_detector", lambda: model)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(128, 256, 3), dtype=np.uint8))
    assert anonymiser.DetectorAnonymiser(select_device())(image).tobytes() != image.tobytes()


@pytest.mark.usefixtures("first_runs")
def test_prediction_serving_and_selection_match_cpu(workspace):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    image_paths = sorted((workspace.directory / "coordinator/test/images").iterdir())[:16]
    with workspace.start_command("cuda", f"serve default-cuda --listen {address}") as server:
        try:
            workspace.run_on_both_devices(
                "predict default-cuda coordinator/test/images --out predictions-{device}",
                "select default-cuda --budget 6 --out selection-{device}",
            )
            with grpc.insecure_channel(address) as channel:
                segment = channel.unary_unary(
                    "/ucda.inference.Segmentation/Segment",
                    pb.SegmentRequest.SerializeToString,
                    pb.SegmentReply.FromString,
                )
                requests = [pb.SegmentRequest(image=path.read_bytes()) for path in image_paths]
                calls = [segment.future(request, timeout=90, wait_for_ready=True) for request in requests]
                served = np.stack([Image.open(io.BytesIO(call.result().mask)) for call in calls])
        finally:
            server.terminate()
            _, stderr = server.communicate(timeout=60)
    assert server.returncode == 0, stderr

    cuda, cpu = (
        np.stack(
            [
                Image.open(workspace.directory / f"predictions-{device}/masks" / path.name)
                for path in image_paths
            ]
        )
        for device in ("cuda", "cpu")
    )
    print(
        f"equal to the CPU's labels: predict {(cuda == cpu).mean():.2%}, serve {(served == cpu).mean():.2%}"
    )
    assert min((cuda == cpu).mean(), (served == cpu).mean()) > MIN_PIXEL_AGREEMENT
    selections = [workspace.read_json(f"selection-{device}/selection.json") for device in ("cuda", "cpu")]
    assert selections[0]["class_entropy"] == pytest.approx(selections[1]["class_entropy"], abs=0.15)


@pytest.mark.usefixtures("first_runs")
def test_script_without_main_guard_runs_on_an_indexed_gpu_and_keeps_the_rng_state(workspace):
    script = workspace.directory / "script.py"
    script.write_text(API_SCRIPT.format(classes=CLASSES, sources=workspace.source_paths))
    result = subprocess.run(
        [sys.executable, script],
        cwd=workspace.directory,
        env=workspace.environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    cpu_miou = workspace.read_json("default-cpu/summary.json")["validation"]["student"]["miou"]
    compare_scores("API on cuda:0", float(result.stdout), cpu_miou, TRAINED_MIOU_TOLERANCE)


@pytest.mark.usefixtures("first_runs")
def test_torchrun_on_nccl_rebuilds_the_student(workspace):
    """The copied run lacks its student, so every visible GPU trains it again."""
    run_directory = shutil.copytree(
        workspace.directory / "default-cuda", workspace.directory / "default-torchrun"
    )
    shutil.rmtree(run_directory / "model")
    (run_directory / "student.pt").unlink()
    command = build_adapt_command(workspace, "default", DEFAULT_RECIPE, build_first_run_inputs(workspace))
    launcher = "-m torch.distributed.run --nproc-per-node gpu --master-addr 127.0.0.1"
    workspace.run_command("cuda", command.format(device="torchrun"), launcher)
    scores = [
        workspace.read_json(f"default-{name}/summary.json")["validation"] for name in ("torchrun", "cpu")
    ]
    assert (run_directory / "student.pt").exists()
    title = f"torchrun with {torch.cuda.device_count()} GPUs"
    compare_scores(title, *(score["student"]["miou"] for score in scores), TRAINED_MIOU_TOLERANCE)
