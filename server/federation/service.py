"""`ucda federation up`: runs the SuperLink, Flower's executor for the ServerApp, and nginx."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress

import httpx

from ucda.common.errors import UserError, format_error, get_first_line
from ucda.common.locks import acquire_exclusive_lock
from ucda.common.progress import logger
from ucda.common.supervisor import (
    Service,
    build_model_environment,
    build_python_command,
    build_relay_environment,
    find_free_port,
    supervise_services,
)
from ucda.server.federation import gateway
from ucda.server.federation.control import ControlClient, write_connection
from ucda.server.federation.directory import DIRECTORY_VARIABLE, Federation
from ucda.server.federation.dispatch import Dispatcher

_RENEWAL_INTERVAL_SECONDS = 3600
_DELETION_TIMEOUT_SECONDS = 30


def wait_for_deletion(federation: Federation, run_id: str) -> list[str]:
    """Wait, with a timeout, for online owners to delete the run's frames. Return all unconfirmed owners."""
    deadline = time.monotonic() + _DELETION_TIMEOUT_SECONDS
    with suppress(httpx.HTTPError, UserError):
        online_fingerprints = (
            ControlClient(federation).list_online_fingerprints() if federation.is_running else set()
        )
        while run_id in federation.list_recalls(online_fingerprints) and time.monotonic() < deadline:
            time.sleep(0.2)
    return sorted(federation.list_recalls().get(run_id, ()))


def run_federation(federation: Federation) -> None:
    """Run the federation's services until a signal stops them."""
    with acquire_exclusive_lock(federation.lock_file, f"{federation.directory}: is already up."):
        gateway.find_nginx()
        gateway.check_port(federation)
        federation.renew_certificates()
        port = find_free_port()
        write_connection(federation, f"127.0.0.1:{port}")
        federation.delete_old_runs()
        for path in federation.flower_home.glob("state.db*"):  # from ucda 0.1.0; they contain sent frames
            path.unlink()
        superlink, superexec, nginx = _create_services(federation, port)
        with supervise_services(nginx, superexec, superlink, interval_seconds=1) as ticks:
            _monitor_services(federation, superlink, [superexec, nginx], ticks)
    logger.info("The federation is down.")


def _create_services(federation: Federation, port: int) -> tuple[Service, Service, Service]:
    """Return the SuperLink, SuperExec and nginx services, none of which is started yet."""
    certificates = federation.certificates
    flower_home = federation.flower_home
    address = f"127.0.0.1:{port}"
    secret_options = ["--superexec-auth-secret-file", federation.executor_secret_file]
    superlink_command = build_python_command(
        "ucda.server.federation.superlink", federation.directory, "--host", "127.0.0.1", "--port", port
    )
    superlink_command += ["--ssl-ca-certfile", certificates.authority_certificate_file]
    superlink_command += ["--ssl-certfile", certificates.server_certificate_file]
    superlink_command += ["--ssl-keyfile", certificates.server_key_file, "--enable-supernode-auth"]
    superlink_command += ["--disable-runtime-dependency-installation", "--isolation", "process"]
    superexec_command = [
        "flower-superexec",
        "--runtime-api-address",
        address,
        "--root-certificates",
        certificates.authority_certificate_file,
    ]
    superexec_environment = build_model_environment(flower_home) | {
        DIRECTORY_VARIABLE: str(federation.directory.resolve()),
        "TTY_COMPATIBLE": "0",  # plain lines, because `flwr log` replays the ServerApp's output
    }
    # The SuperLink logs each rejected client as an error, with text that the client controls.
    superlink_environment = build_relay_environment(flower_home) | {
        "FLWR_LOG_LEVEL": os.environ.get("FLWR_LOG_LEVEL", "CRITICAL")
    }
    return (
        Service([*superlink_command, *secret_options], superlink_environment),
        Service([*superexec_command, *secret_options], superexec_environment),
        Service(gateway.build_nginx_command(federation, address), dict(os.environ)),
    )


def _monitor_services(
    federation: Federation, superlink: Service, dependent_services: list[Service], ticks: Iterator[None]
) -> None:
    """On each tick, restart exited services, apply certificate and registry changes, and dispatch runs."""
    dispatcher = Dispatcher(ControlClient(federation))
    certificate_file = federation.certificates.server_certificate_file
    synced_owners = None
    served_certificate = certificate_file.read_bytes()
    last_renewal_time = time.monotonic()
    last_error_message = ""

    def stop_services() -> None:
        """Stop nginx first: a node deletes its frames if an unsynchronised SuperLink rejects its key."""
        for service in (*reversed(dependent_services), superlink):
            service.stop()
        dispatcher.reset()

    for _ in ticks:
        try:
            if superlink.poll_process():
                logger.warning("The SuperLink exited. Restarting it; set FLWR_LOG_LEVEL=INFO to see why.")
                stop_services()
                synced_owners = None
            if time.monotonic() - last_renewal_time > _RENEWAL_INTERVAL_SECONDS:
                last_renewal_time = time.monotonic()
                federation.renew_certificates()
            current_certificate = certificate_file.read_bytes()
            if served_certificate != current_certificate:
                logger.info("Serving a renewed certificate.")
                stop_services()
                served_certificate = current_certificate
                synced_owners = None
            owners = federation.owner_registry.read_fingerprints()
            if synced_owners != owners:
                dispatcher.control.sync_owner_registry()
                if synced_owners is None:
                    logger.info(
                        f"Listening on {federation.settings.listen}, for {federation.settings.address}."
                    )
                logger.info(f"Roster: {', '.join(owners) or 'empty'}.")
                synced_owners = owners
            dispatcher.poll_runs()
            last_error_message = ""
        except httpx.TransportError:
            pass  # the SuperLink is starting
        except (UserError, OSError, httpx.HTTPError) as error:
            error_message = (
                format_error(error) if isinstance(error, UserError | OSError) else get_first_line(error)
            )
            if error_message != last_error_message:
                logger.warning(error_message)
            last_error_message = error_message
        # These services must not start before the SuperLink has the owner registry.
        if synced_owners is not None:
            for service in dependent_services:
                service.poll_process()
