"""Every command runs in its own process, on the GPU and on the CPU at the same time."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
DEVICES = ("cuda", "cpu")


class Workspace:
    """The demo's frames, masks and three sources. The sources are trained on the GPU."""

    def __init__(self, directory):
        self.directory = directory
        variables = {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), *sys.path]), "OMP_NUM_THREADS": "2"}
        self.environment = os.environ | variables
        parties = ("coordinator", "daylight", "dusk", "fog")
        self.run_commands([("cuda", f"demo --party {party} --out {party}") for party in parties])
        self.source_paths = [f"{party}/sources/{party}.toml" for party in parties[1:]]

    def start_command(self, device, command, launcher=""):
        return subprocess.Popen(
            [sys.executable, *launcher.split(), "-m", "ucda", *command.split(), "--device", device],
            cwd=self.directory,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, device, command, launcher=""):
        with self.start_command(device, command, launcher) as process:
            try:
                stdout, stderr = process.communicate(timeout=300)
            finally:
                process.kill()
        assert process.returncode == 0, f"{device}: {command}\n{stderr}"
        return stdout

    def run_commands(self, commands):
        with ThreadPoolExecutor(len(commands)) as pool:
            return list(pool.map(lambda arguments: self.run_command(*arguments), commands))

    def run_on_both_devices(self, *templates):
        """`{device}` in a template becomes cuda or cpu."""
        return self.run_commands(
            [(device, template.format(device=device)) for template in templates for device in DEVICES]
        )

    def read_json(self, path):
        return json.loads((self.directory / path).read_text())


@pytest.fixture(scope="session")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("gpu"))
