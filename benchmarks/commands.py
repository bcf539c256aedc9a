"""Each command and its API function on a finished run, in a new process, start-up included."""

import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import psutil

from benchmarks.footage import TINY_MODEL_NAME
from benchmarks.monitoring import monitor_command
from tests.support.inference_client import create_segment_stub, get_health_status
from ucda.api.arguments import get_option_name
from ucda.common.atomic_io import write_toml
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.common.supervisor import find_free_port

_SERVE_UNTIL_SIGTERM = (
    "import signal; signal.signal(signal.SIGTERM, lambda *_: result.stop()); signal.pause()"
)


class _Call(NamedTuple):
    command: str
    function_name: str | None
    arguments: Sequence[Path | str]
    options: Mapping[str, str | int]
    api_epilogue: str = ""
    """Statements that follow the API call, whose return value is `result`."""

    def list_interfaces(self) -> dict[str, list[str]]:
        """Return each interface's arguments for the Python interpreter."""
        arguments = list(map(str, self.arguments))
        options = [f"{get_option_name(name)}={value}" for name, value in self.options.items()]
        interfaces = {"command": ["-m", "ucda", *self.command.split(), *arguments, *options]}
        if self.function_name:
            call = f"ucda.{self.function_name}(*{arguments}, **{self.options})"
            interfaces["api"] = ["-c", f"import ucda; result = {call}; {self.api_epilogue}"]
        return interfaces


def _list_calls(run: Path, images: Path, source_file: Path) -> list[_Call]:
    """Later calls read what earlier ones wrote. The labels are predicted masks."""
    source_model = source_file.with_name(TINY_MODEL_NAME)
    masks = "predicted/masks"
    encoding = {"encoding": "cityscapes19"}
    dataset = encoding | {"images": str(images), "labels": masks, "classes": "cityscapes19"}
    training = dataset | {"settings": "train.toml", "output_directory": "source"}
    tuning = encoding | {"labels": "chosen/masks", "settings": "tune.toml", "output_directory": "tuned"}
    adaptation = {"images": str(images), "classes": "cityscapes19", "sources": str(source_file)}
    adaptation |= {"settings": "adapt.toml", "output_directory": "adapted"}
    distillation = {"student": "resnet10t", "settings": "distil.toml", "output_directory": "distilled"}
    return [
        _Call("adapt", "run_adaptation", [], adaptation),
        _Call("check", None, [source_file], {"images": str(images)}),
        _Call("predict", "predict_files", [source_model, images], {"output_directory": "predicted"}),
        _Call("evaluate", "evaluate_model", [run], dataset),
        _Call("train", "train_source_model", [], training),
        _Call(
            "review", "review_run", [run], encoding | {"output_file": "answers.jsonl", "oracle_labels": masks}
        ),
        _Call("select", "select_images", [run], {"budget": 5, "output_directory": "chosen"}),
        _Call("adapt --from", "finetune_model", [run], tuning),
        _Call("adapt --from", "distil_model", [run], distillation),
        _Call(
            "serve",
            "start_server",
            [source_model],
            {"listen": f"127.0.0.1:{find_free_port()}"},
            _SERVE_UNTIL_SIGTERM,
        ),
        _Call("export", "export_model", [run], {"output_file": "model.onnx"}),
        _Call("clean", "delete_features", ["tuned"], {}),
    ]


def _send_images(server: psutil.Popen, address: str, images: Path) -> None:
    """Send each image once, and then stop `server`. A failed request kills it, which fails the benchmark."""
    try:
        with grpc.insecure_channel(address, [("grpc.max_reconnect_backoff_ms", 100)]) as channel:
            get_health_status(channel)
            send_request = create_segment_stub(channel)
            for path in images.iterdir():
                send_request(pb.SegmentRequest(image=path.read_bytes()))
    except grpc.RpcError:
        server.kill()
        raise
    server.terminate()


def measure_commands(
    directory: Path, run: Path, images: Path, source_file: Path, settings: Mapping[str, Mapping[str, Any]]
) -> None:
    """Each interface works in its own subdirectory of `directory`. `settings` has each TOML file's tables."""
    for interface in ("command", "api"):
        (directory / interface).mkdir(parents=True)
        for file_name, tables in settings.items():
            write_toml(directory / interface / file_name, tables)
    for call in _list_calls(run, images, source_file):
        results = []
        for interface, arguments in call.list_interfaces().items():
            with (directory / interface / f"{call.function_name or call.command}.log").open("w") as log:
                process = psutil.Popen(
                    [sys.executable, *arguments], cwd=directory / interface, stdout=log, stderr=log
                )
                if address := call.options.get("listen"):
                    threading.Thread(target=_send_images, args=(process, address, images)).start()
                seconds, peak_mib = monitor_command(process)
            results.append(f"{interface} {seconds:.1f} s, {peak_mib['command']} MiB")
        print(f"{call.command} ({call.function_name}), {images.name}: {'; '.join(results)}", flush=True)
