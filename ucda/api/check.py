"""`ucda check`: each problem that would stop a pilot, with its fix."""

import shutil
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path

from ucda.api.check_result import CheckResult, run_check
from ucda.api.federation_status import FederationStatus, read_federation_status
from ucda.clients.node.connection import (
    ConnectionCheckError,
    compute_clock_offset,
    probe_coordinator,
)
from ucda.clients.node.directory import SETTINGS_FILE as NODE_SETTINGS_FILE
from ucda.clients.node.directory import Node
from ucda.common.data.classes import load_classes
from ucda.common.errors import UserError
from ucda.common.protocol import keys, messages
from ucda.common.protocol.messages import FLOWER_HEADER, FLOWER_VERSION
from ucda.server.federation import certificates, gateway
from ucda.server.federation.directory import SETTINGS_FILE as FEDERATION_SETTINGS_FILE
from ucda.server.federation.directory import Federation

_MIN_FREE_BYTES = 10**9
_VERSIONS = f"protocol {messages.VERSION}, Flower {FLOWER_VERSION}"


def run_checks(
    path: Path, classes: str | None, images: Path | None, output_directory: Path, device_name: str
) -> Iterator[CheckResult]:
    """Check a federation directory, a node directory with its source file, or a source file alone."""
    class_set = load_classes(classes) if classes else None
    if (path / FEDERATION_SETTINGS_FILE).is_file():
        yield from _check_federation(Federation(path))
        return
    source_file = path
    if (path / NODE_SETTINGS_FILE).is_file():
        node = Node(path)
        source_file = node.source_file
        yield from _check_node(node)
    elif path.is_dir():
        raise UserError(f"{path}: neither a node nor a federation directory. Give one, or a source file.")
    from ucda.api.check_source import check_source  # only a model needs PyTorch

    yield from check_source(source_file, class_set, images, output_directory, device_name)


def _check_node(node: Node) -> Iterator[CheckResult]:
    key_result = run_check("key file", partial(_check_key_file, node.key_file))
    yield key_result
    if key_result.is_ok:
        yield from _check_connection(node)
    yield run_check("disk", partial(_check_free_disk, node.directory))


def _check_connection(node: Node) -> Iterator[CheckResult]:
    route = node.build_route()
    try:
        headers = probe_coordinator(route)
    except ConnectionCheckError as error:
        yield CheckResult(error.topic, False, str(error))
        return
    yield CheckResult("reachability", True, f"{route.address} responds")
    yield CheckResult("proxy", True, route.proxy.netloc.decode() if route.proxy else "none")
    yield CheckResult("certificate", True, f"trusted, under the invitation {node.invitation.fingerprint}")
    yield CheckResult("clock", True, f"{abs(compute_clock_offset(headers)):.0f} s from the coordinator's")
    yield CheckResult("key", True, "on the coordinator's roster")
    coordinator_version = headers.get(FLOWER_HEADER, "")[:20]
    if coordinator_version == FLOWER_VERSION:
        yield CheckResult("versions", True, f"{_VERSIONS} on both sides")
    else:
        problem = f"The coordinator has Flower {coordinator_version!r}, and this node {FLOWER_VERSION}."
        yield CheckResult("versions", False, f"{problem} Upgrade ucda on the side with the older one.")


def _check_federation(federation: Federation) -> Iterator[CheckResult]:
    files = federation.certificates
    yield CheckResult("versions", True, _VERSIONS)
    yield run_check("nginx", gateway.find_nginx)
    for path in (federation.key_file, files.authority_key_file):
        yield run_check("key file", partial(_check_key_file, path))
    for path in (files.authority_certificate_file, files.server_certificate_file):
        yield run_check("certificate", partial(_check_certificate, path, federation))
    yield run_check("disk", partial(_check_free_disk, federation.directory))
    if not federation.owner_registry.read_keys():
        yield CheckResult("roster", False, "It is empty. Add each owner with `ucda federation add`.")
    if not federation.is_running:
        yield run_check("port", lambda: f"{gateway.check_port(federation)} is free")
    yield from list_status_results(read_federation_status(federation))


def list_status_results(status: FederationStatus) -> Iterator[CheckResult]:
    for run_id, names in status.recalls.items():
        yield CheckResult("recall", True, f"run {run_id} has yet to be deleted by {', '.join(names)}")
    if status.problem:
        yield CheckResult("reachability", False, status.problem)
        return
    yield CheckResult(
        "reachability", True, f"{status.address} responds through nginx, and refuses an unknown key"
    )
    for owner in status.owners:
        title = f"{owner.name} ({owner.fingerprint})"
        if owner.is_connected:
            yield CheckResult("owner", True, f"{title} is connected")
        else:
            yield CheckResult(
                "owner", False, f"{title} is not connected. Have it run `ucda check` and `ucda node run`."
            )
        if owner.budget:
            yield CheckResult(
                "budget", True, f"{owner.name} last stated that {owner.budget.format_remainder()}"
            )
    for run in status.runs:
        yield CheckResult(
            "run", True, f"{run.directory} is {'in progress' if run.is_in_progress else 'waiting'}"
        )
        for name, cause in run.waiting_for.items():
            yield CheckResult("run", True, f"it is waiting for {name}: {cause}")


def _check_key_file(path: Path) -> str:
    fingerprint = keys.compute_fingerprint(keys.read_key(path).public_key())
    if path.stat().st_mode & 0o077:
        raise UserError(f"{path}: other users can read it. Run chmod 600 on it.")
    return f"{path} ({fingerprint})"


def _check_certificate(path: Path, federation: Federation) -> str:
    validity = certificates.get_remaining_validity(path)
    if validity < timedelta(days=7):
        problem = (
            f"expires in {validity.days} days" if validity > timedelta() else "has expired or is missing"
        )
        raise UserError(f"{path}: {problem}. Run `ucda federation renew {federation.directory}`.")
    return f"{path} is valid for {validity.days} days"


def _check_free_disk(directory: Path) -> str:
    free_bytes = shutil.disk_usage(directory).free
    if free_bytes < _MIN_FREE_BYTES:
        raise UserError(
            f"{directory}: only {free_bytes / 10**6:.0f} MB are free. "
            "Free at least 1 GB, or move the directory."
        )
    return f"{free_bytes / 10**9:.0f} GB free"
