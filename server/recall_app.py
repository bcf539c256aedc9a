"""The ServerApp that requests the deletion of recalled frames from owners. It does not import PyTorch."""

import os
import time
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from ucda.common.process import configure_logging
from ucda.common.progress import logger
from ucda.common.protocol.generated import federation_pb2 as pb
from ucda.common.protocol.messages import compute_node_fingerprint
from ucda.server.federation.directory import DIRECTORY_VARIABLE, Federation
from ucda.server.owners.transport import RpcSequence, Transport, TransportConfig

_OFFLINE_TIMEOUT_SECONDS = 5
_REPLY_TIMEOUT_SECONDS = 30
_RETRY_INTERVAL_SECONDS = 1

app = ServerApp()


@app.main()
@configure_logging()
def main(grid: Grid, context: Context) -> None:
    federation = Federation(Path(os.environ[DIRECTORY_VARIABLE]))
    while pending_recalls := federation.list_recalls(
        {compute_node_fingerprint(node) for node in grid.get_nodes()}
    ):
        for run_id, owners in pending_recalls.items():
            _close_run(grid, federation, run_id, owners)
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _close_run(grid: Grid, federation: Federation, run_id: str, owners: dict[str, str]) -> None:
    """Send Close to `owners` (name → fingerprint), and remove the recall of each one that replies."""

    def request_deletion(name: str) -> RpcSequence:
        yield pb.Request(close=pb.Close())
        federation.recalls.remove(run_id, owners[name])
        logger.info(f"{name} has deleted the frames of run {run_id}.")

    config = TransportConfig(
        pb.Request(run_id=run_id), owners, lambda: (_OFFLINE_TIMEOUT_SECONDS, _REPLY_TIMEOUT_SECONDS)
    )
    rpc_sequences = {name: request_deletion(name) for name in owners}
    Transport(grid, federation, config).exchange_messages(
        rpc_sequences, lambda name, error: logger.warning(f"{name} {error}.")
    )
