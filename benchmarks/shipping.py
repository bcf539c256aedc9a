"""A run's ONNX exports against eager float32 PyTorch, and its gRPC server against the in-process model.

python -m benchmarks.shipping RUN --images DIR --labels DIR --encoding NAME [--only export|serve]
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import psutil

import ucda
from tests.support.inference_client import create_segment_stub
from ucda.cli.output import print_export_report
from ucda.common.data.image_files import find_images
from ucda.common.data.images import read_image
from ucda.common.models.device import Device, select_device
from ucda.common.process import configure_logging
from ucda.common.protocol.generated import inference_pb2 as pb
from ucda.common.supervisor import find_free_port
from ucda.server.run.stored_run import StoredRun
from ucda.server.serving.grpc_service import ServerLimits

CLIENT_COUNT = 16
LOAD_SECONDS = 60
_IN_PROCESS_SECONDS = 5
_STARTUP_TIMEOUT_SECONDS = 120


def measure_export(
    run_directory: Path, image_directory: Path, label_directory: Path, encoding: str, device: Device
) -> None:
    """`device` is only for scoring. The export's latencies are measured on the CPU."""
    with TemporaryDirectory() as temporary_name:
        onnx_file = Path(temporary_name, "int8.onnx")
        print_export_report(ucda.export_model(run_directory, onnx_file, int8=True, device="cpu"))
        sys.stdout.flush()
        original_score, int8_score = ucda.evaluate_models(
            [run_directory, onnx_file],
            images=image_directory,
            labels=label_directory,
            encoding=encoding,
            classes=StoredRun.open(run_directory).manifest.classes,
            device=device.name,
        )
    print(f"mIoU {original_score.miou}, and {int8_score.miou} in int8", flush=True)


def _measure_in_process_throughput(run_directory: Path, image_path: Path, device: Device) -> float:
    """Return the images per second without decoding, at the faster of two batch sizes."""
    predictor = ucda.load_model(run_directory, device=device.name)
    image = read_image(image_path)
    throughputs = []
    for batch_size in (1, ServerLimits.batch_size):
        batch = [image] * batch_size
        predictor.predict_batch(batch)  # warm-up
        image_count = 0
        start_time = time.monotonic()
        while time.monotonic() - start_time < _IN_PROCESS_SECONDS:
            image_count += len(predictor.predict_batch(batch))
        throughputs.append(image_count / (time.monotonic() - start_time))
    return max(throughputs)


def _send_requests(address: str, requests: Sequence[pb.SegmentRequest], deadline: float) -> int:
    """Cycle through `requests` until `deadline`, and return the response count. A failed request raises."""
    response_count = 0
    # A local subchannel pool gives each client its own connection.
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        send_request = create_segment_stub(channel)
        while time.monotonic() <= deadline:
            send_request(requests[response_count % len(requests)])
            response_count += 1
    return response_count


def measure_serving(run_directory: Path, image_directory: Path, device: Device) -> None:
    """The clients run on the same cores as the server."""
    image_paths = [image_directory / name for name in find_images(image_directory)]
    requests = [pb.SegmentRequest(image=path.read_bytes()) for path in image_paths]
    address = f"127.0.0.1:{find_free_port()}"
    server = subprocess.Popen([sys.executable, "-m", "ucda", "serve", run_directory, "--listen", address])
    try:
        grpc.channel_ready_future(grpc.insecure_channel(address)).result(_STARTUP_TIMEOUT_SECONDS)
        baseline_throughput = _measure_in_process_throughput(run_directory, image_paths[0], device)
        rss_samples_mib = []
        start_time = time.monotonic()
        with ThreadPoolExecutor(CLIENT_COUNT) as executor:
            futures = [
                executor.submit(_send_requests, address, requests, start_time + LOAD_SECONDS)
                for _ in range(CLIENT_COUNT)
            ]
            for _ in range(4):
                time.sleep(LOAD_SECONDS / 4)
                rss_samples_mib.append(psutil.Process(server.pid).memory_info().rss // 2**20)
            response_count = sum(future.result() for future in futures)
        throughput = response_count / (time.monotonic() - start_time)
    finally:
        server.terminate()
    print(
        f"{response_count} answered, none lost: {throughput:.1f} a second "
        f"against {baseline_throughput:.1f} bare, {throughput / baseline_throughput:.0%}"
    )
    print(f"MiB after each quarter: {rss_samples_mib}; exit {server.wait()}")


@configure_logging()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--labels", type=Path, required=True)
    parser.add_argument("--encoding", required=True)
    parser.add_argument("--only", choices=["export", "serve"])
    arguments = parser.parse_args()
    # No `configure_model_process`: the baselines run in this process, with the default allocator settings.
    device = select_device()
    if arguments.only != "serve":
        measure_export(arguments.run, arguments.images, arguments.labels, arguments.encoding, device)
    if arguments.only != "export":
        measure_serving(arguments.run, arguments.images, device)


if __name__ == "__main__":
    main()
