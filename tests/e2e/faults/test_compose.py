"""deploy/compose.yaml without Docker: its commands, volumes, networks and health checks, in namespaces."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ucda
from tests.support.deployment import SCRIPTS_DIRECTORY
from tests.support.waiting import wait_until

DEPLOY_DIRECTORY = Path(__file__).parents[3] / "deploy"
USER_ID = 10001


def run_shell_command(command):
    subprocess.run(command, shell=True, check=True)


def build_unprivileged_command(command):
    """Wrap `command` to run with the image's user, working directory and environment."""
    variables = [f"PATH={SCRIPTS_DIRECTORY}:/usr/bin:/bin", "HOME=/srv/ucda/own", "USER=ucda"]
    setpriv = ["setpriv", f"--reuid={USER_ID}", f"--regid={USER_ID}", "--clear-groups", "--no-new-privs"]
    return [*setpriv, "env", "-i", "-C", "/srv/ucda/own", *variables, *command]


def build_container_command(namespace, service, directory):
    """Create the service's volumes in `directory`, and return a command that runs it in `namespace`."""
    mounts = [(DEPLOY_DIRECTORY, "/usr/src/ucda/deploy", True)]
    for volume in service["volumes"]:
        volume_directory = directory / volume["source"]
        volume_directory.mkdir(exist_ok=True)
        os.chown(volume_directory, USER_ID, USER_ID)
        mounts.append((volume_directory, volume["target"], volume.get("read_only")))
    lines = ["set -e", "mount -t tmpfs tmpfs /srv", "mount -t tmpfs tmpfs /usr/src"]
    lines.append(f"mount --bind {directory / namespace}.hosts /etc/hosts")
    # Python may be installed under a home directory that USER_ID has no permission to traverse.
    python_prefix = Path(sys.base_prefix)
    private_parents = [parent for parent in python_prefix.parents if not parent.stat().st_mode & 0o001]
    if private_parents:
        lines.append("mkdir /srv/python")
        lines.append(f"mount --bind {python_prefix} /srv/python")
        lines.append(f"mount -t tmpfs tmpfs {private_parents[-1]}")
        mounts.append(("/srv/python", python_prefix, True))
    for source, target, is_read_only in mounts:
        lines += [f"mkdir -p {target}", f"mount --bind {'-r ' if is_read_only else ''}{source} {target}"]
    lines.append(f"exec {shlex.join(build_unprivileged_command(service['command']))}")
    return ["ip", "netns", "exec", namespace, "sh", "-c", "\n".join(lines)]


def test_compose_demo_completes_and_serves_its_model(tmp_path):
    if os.geteuid() or not all(map(shutil.which, ["docker-compose", "ip", "setpriv"])):
        pytest.skip("requires root, docker-compose, iproute2 and util-linux")
    config_command = ["docker-compose", "-f", DEPLOY_DIRECTORY / "compose.yaml", "--profile", "serve"]
    config_command += ["config", "--format", "json"]
    project = json.loads(subprocess.check_output(config_command))
    services = project["services"]
    processes = {}
    namespaces = {name: f"ucda-{os.getpid()}-{name}" for name in services}

    def is_healthy(name):
        assert processes[name].poll() is None, (tmp_path / f"{name}.log").read_text()
        health_command = build_unprivileged_command(services[name]["healthcheck"]["test"][1:])
        nsenter = ["nsenter", "-t", str(processes[name].pid), "-m", "-n"]
        return subprocess.run([*nsenter, *health_command], capture_output=True).returncode == 0

    with ExitStack() as stack:
        for namespace in namespaces.values():
            run_shell_command(f"ip netns add {namespace}")
            stack.callback(run_shell_command, f"ip netns delete {namespace}")
            run_shell_command(f"ip -n {namespace} link set lo up")
            (tmp_path / f"{namespace}.hosts").write_text("127.0.0.1 localhost\n")
        for subnet_index, network in enumerate(project["networks"]):
            peer_names = [name for name in services if network in services[name].get("networks", {})]
            first_namespace, second_namespace = (namespaces[name] for name in peer_names)
            run_shell_command(
                f"ip link add {network} netns {first_namespace} "
                f"type veth peer name {network} netns {second_namespace}"
            )
            for host_number, name in enumerate(peer_names, 1):
                address = f"10.77.{subnet_index}.{host_number}"
                run_shell_command(f"ip -n {namespaces[name]} address add {address}/24 dev {network}")
                run_shell_command(f"ip -n {namespaces[name]} link set {network} up")
                for namespace in (first_namespace, second_namespace):
                    run_shell_command(f"echo {address} {name} >> {tmp_path / namespace}.hosts")

        dependencies = {name: service.get("depends_on", {}) for name, service in services.items()}
        for name in TopologicalSorter(dependencies).static_order():
            for dependency, rule in dependencies[name].items():
                if rule["condition"] == "service_healthy":
                    wait_until(partial(is_healthy, dependency), 120, poll_interval=2)
                elif rule["condition"] == "service_completed_successfully":
                    assert processes[dependency].wait(600) == 0, (tmp_path / f"{dependency}.log").read_text()
            log_file = stack.enter_context((tmp_path / f"{name}.log").open("wb"))
            command = build_container_command(namespaces[name], services[name], tmp_path)
            processes[name] = stack.enter_context(subprocess.Popen(command, stdout=log_file, stderr=log_file))
            stack.callback(processes[name].terminate)

        wait_until(partial(is_healthy, "serve"), 120, poll_interval=2)
        assert all(is_healthy(name) for name in services if "healthcheck" in services[name])

    metric_name, miou = (tmp_path / "demo.log").read_text().splitlines()[-1].split()
    assert metric_name == "mIoU"
    assert float(miou) > 70  # each source alone scores about 60
    owners = ucda.load_run(tmp_path / "coordinator" / "run").summary.owners
    assert [name for name, owner in owners.items() if owner.share > 0] == ["daylight", "dusk", "fog"]
