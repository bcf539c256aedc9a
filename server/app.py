"""The coordinator's Flower ServerApp. It executes a run from its federation's queue."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from ucda.common.errors import UserError
from ucda.common.models.device import Device, explain_out_of_memory, select_device
from ucda.common.process import configure_logging, configure_model_process
from ucda.common.protocol import messages
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.server.adapt import run_adaptation
from ucda.server.federation.directory import DIRECTORY_VARIABLE, Federation
from ucda.server.inputs.repair import report_damaged_files
from ucda.server.owners.transport import Transport, TransportConfig
from ucda.server.run.manifest import OwnerSettingsReader
from ucda.server.run.stored_run import StoredRun

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    configure_model_process()
    # No path comes from `run_config`, which every node can read.
    federation = Federation(Path(os.environ[DIRECTORY_VARIABLE]))
    run_id = str(context.run_config["run"])
    queued_run = federation.get_queued_run(run_id)
    with configure_logging(), queued_run.track_execution():
        run = StoredRun.open(queued_run.run_directory)
        if run.manifest.id != run_id:  # nobody has consented to share this run's images
            raise UserError(
                f"{run.directory.path}: run id is {run.manifest.id}, expected the submitted run id {run_id}."
            )
        device = select_device(queued_run.device_name)
        execute_run(run, grid, federation, device, queued_run.require_open, queued_run.record_waiting_causes)


def execute_run(
    run: StoredRun,
    grid: Grid,
    federation: Federation,
    device: Device,
    check_cancelled: Callable[[], None] = lambda: None,
    report_waiting: Callable[[Mapping[str, str]], None] = lambda _: None,
) -> None:
    """Execute `run` with the owners behind `grid`. Local simulation calls this too."""
    manifest = run.manifest
    read_owner_settings = OwnerSettingsReader(run.directory)

    def get_timeouts() -> tuple[float, float]:
        owner_settings = read_owner_settings()
        return owner_settings.away_seconds, owner_settings.reply_seconds

    envelope = pb.Request(
        run_id=manifest.id,
        classes=messages.pack_classes(manifest.classes),
        left_out_classes=manifest.classes.left_out,
    )
    remote_owners = manifest.owners if manifest.federation else None
    config = TransportConfig(
        envelope, remote_owners, get_timeouts, run.state.count_traffic, check_cancelled, report_waiting
    )
    with explain_out_of_memory(), report_damaged_files(run.directory.path):
        run_adaptation(run, Transport(grid, federation, config), device)
