"""A real deployment on loopback, driven through the command line."""

import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

import ucda
from tests.support.files import write_toml
from tests.support.waiting import wait_until
from ucda.clients.node.directory import Node
from ucda.clients.node.status import find_health_problem
from ucda.clients.node.supernode import build_supernode_arguments
from ucda.common.supervisor import build_relay_environment, find_free_port
from ucda.server.federation.directory import Federation

SCRIPTS_DIRECTORY = Path(sysconfig.get_path("scripts"))
FEDERATION_OPTIONS = ["--federation", "fed", "--share-images", "--no-blur"]
# For Flower's commands that a test starts directly. ucda sets these for its own child processes.
_FLOWER_OPT_OUTS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


def list_running_processes(processes):
    """Return the `processes` that have not exited. A zombie counts as exited."""
    running_processes = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                running_processes.append(process)
    return running_processes


class Deployment:
    """A federation in `directory`/fed, its nodes and their processes. Commands run in `directory`."""

    def __init__(self, directory):
        self.directory = directory
        self.port = find_free_port()
        self.processes = {}
        self.federation = Federation(directory / "fed")
        # Without the machine's proxy variables, all traffic stays on loopback.
        self.environment = {
            name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
        } | _FLOWER_OPT_OUTS
        if not (directory / "fed" / "federation.toml").exists():
            result = self.run_ucda("federation", "init", "fed", "--address", f"localhost:{self.port}")
            self.setup_stdout = result.stdout

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for name in reversed(list(self.processes)):
            self.stop_process(name)

    def run_command(self, *command, check=True, **variables):
        """Run `command` to completion, with the additional environment `variables`."""
        result = subprocess.run(
            [str(argument) for argument in command],
            cwd=self.directory,
            env=self.environment | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def run_ucda(self, *arguments, **options):
        return self.run_command(sys.executable, "-m", "ucda", *arguments, **options)

    def run_flwr(self, *arguments):
        """Run Flower's command line against the federation, and return its stdout."""
        return self.run_command(SCRIPTS_DIRECTORY / "flwr", *arguments, FLWR_HOME="fed/flower").stdout

    def start_process(self, name, *command, **variables):
        """Start `command` as `processes[name]`. Its stdout and stderr are appended to `name`.log."""
        with (self.directory / f"{name}.log").open("ab") as log_file:
            self.processes[name] = psutil.Popen(
                [str(argument) for argument in command],
                cwd=self.directory,
                env=self.environment | variables,
                stdout=log_file,
                stderr=log_file,
                # A shell's background job ignores SIGINT, and the child would inherit that.
                preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),
            )
        return self.processes[name]

    def start_ucda(self, name, *arguments, **variables):
        return self.start_process(name, sys.executable, "-m", "ucda", *arguments, **variables)

    def stop_process(self, name):
        """Send SIGTERM to `processes[name]`. Kill and return the processes of its tree that survive."""
        process = self.processes.pop(name)
        process_tree = []
        with suppress(psutil.NoSuchProcess):
            process_tree = [process, *process.children(recursive=True)]
            process.terminate()
            with suppress(psutil.TimeoutExpired):
                process.wait(30)
        leaked_processes = list_running_processes(process_tree)
        for leaked_process in leaked_processes:
            leaked_process.kill()
        return leaked_processes

    def read_log(self, name):
        return (self.directory / f"{name}.log").read_text()

    def find_child_process(self, name, command_substring):
        """Return a descendant of `processes[name]` whose command contains `command_substring`, or None."""
        for process in list_running_processes(self.processes[name].children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                if command_substring in " ".join(process.cmdline()):
                    return process
        return None

    def get_node(self, name):
        return Node(self.directory / name)

    def add_owner(self, name, source_file, *options):
        """Run `node init` with `options`, then `federation add`. Return the stdout of both."""
        init_result = self.run_ucda(
            "node", "init", name, "--invitation", "fed/invitation.toml", "--source", source_file, *options
        )
        add_result = self.run_ucda("federation", "add", "fed", name, f"{name}/owner.pub")
        return init_result.stdout + add_result.stdout

    def start_federation(self, *options):
        """Start `ucda federation up` as `processes["up"]`."""
        self.start_ucda("up", "federation", "up", "fed", *options)

    def start_node(self, name, *options, **variables):
        self.start_ucda(name, "node", "run", name, "--app", "clients.source", *options, **variables)

    def start_stock_node(self, name):
        """Start Flower's own SuperNode, without the allocator setting or log level of ucda's node."""
        node = self.get_node(name)
        environment = build_relay_environment(node.flower_home)
        self.start_process(
            name,
            SCRIPTS_DIRECTORY / "flower-supernode",
            *build_supernode_arguments(node, find_free_port()),
            FLWR_HOME=environment["FLWR_HOME"],
            PATH=environment["PATH"],
        )

    def wait_until_healthy(self, *node_names):
        wait_until(lambda: not any(find_health_problem(self.get_node(name)) for name in node_names))

    def build_adapt_arguments(self, run_name, images, settings):
        """Write `settings` to a config file, and return the arguments of `ucda adapt --out run_name`."""
        config_file = write_toml(self.directory / f"{Path(run_name).name}.toml", settings)
        arguments = ["--out", run_name, "--images", images, "--classes", "camvid11", "--config", config_file]
        return ["adapt", *arguments, *FEDERATION_OPTIONS]

    def run_adaptation(self, run_name, images, settings):
        """Run `ucda adapt` to completion, and return the run's summary."""
        self.run_ucda(*self.build_adapt_arguments(run_name, images, settings))
        return self.read_summary(run_name)

    def read_summary(self, run_name):
        return ucda.load_run(self.directory / run_name).summary
