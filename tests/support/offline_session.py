"""Runs a user's commands in a new network namespace, where a recording proxy on loopback is the only peer.

Prints the proxy's requests and each command's output as JSON.
"""

import json
import os
import socketserver
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress
from pathlib import Path

CLASSES = "demo/classes.toml"
TEST_SET = f"--images demo/test/images --labels demo/test/labels --encoding {CLASSES} --classes {CLASSES}"
SERVE_CLIENT = """
import grpc
from ucda.common.protocol.generated.inference_pb2 import SegmentRequest
options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 500)]
channel = grpc.insecure_channel("127.0.0.1:50051", options)
segment = channel.unary_unary("/ucda.inference.Segmentation/Segment")
request = SegmentRequest(image=open("demo/test/images/000.png", "rb").read())
assert segment(request.SerializeToString(), timeout=120, wait_for_ready=True)
"""
# `make faults` runs the demo at its full length, and checks its scores.
SHORT_DEMO = """
from ucda.cli.main import main
from ucda.demo import runner

runner._OWNER_STEPS, runner._REFINE_STEPS, runner._DISTIL_STEPS = 30, 2, 20
runner._OWNER_IMAGE_COUNT, runner._TARGET_IMAGE_COUNT, runner._TEST_IMAGE_COUNT = 40, 8, 4
runner._TRAINING |= {"batch_size": 4, "crop": [64, 64]}
main()
"""
session = {"requests": [], "stdout": {}, "stderr": {}}


class RecordingProxy(socketserver.StreamRequestHandler):
    def handle(self):
        session["requests"].append(self.rfile.readline().decode().rpartition(" ")[0])


def run_command(name, *command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    session["stdout"][name], session["stderr"][name] = result.stdout, result.stderr


def main():
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), RecordingProxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        os.environ[name] = f"http://127.0.0.1:{proxy.server_address[1]}"
    with suppress(OSError):  # shows that the proxy records
        urllib.request.urlopen("https://canary.invalid", timeout=10)

    run_command("version", "ucda", "--version")
    run_command("demo", sys.executable, "-c", SHORT_DEMO, "demo")  # with the user's modules on sys.path
    run_command("script", sys.executable, "script.py")
    run_command("export", "ucda", "export", "demo/run", "--out", "model.onnx")
    # The server stays up meanwhile, since telemetry is sent some seconds after a session opens.
    with subprocess.Popen(["ucda", "serve", "model.onnx"]) as server:
        try:
            run_command("client", sys.executable, "-c", SERVE_CLIENT)
            model = 'loader = "onnx"\nweights = "source.onnx"\nclasses = ["sky", "road", "car"]'
            Path("source.toml").write_text(f'name = "onnx"\n[model]\n{model}\n')
            run_command("evaluate", "ucda", "evaluate", "source.toml", *TEST_SET.split())
        finally:
            server.terminate()
    assert server.returncode == 0
    print(json.dumps(session))


if __name__ == "__main__":
    main()
