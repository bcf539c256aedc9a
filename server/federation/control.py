"""A client for Flower's token-authenticated Control API on loopback. It uses Flower's private API."""

import hashlib
import secrets
import ssl
from dataclasses import dataclass

import httpx
import tomli_w
from flwr.cli import constant as cli_constant
from flwr.cli.build import build_fab_from_files
from flwr.common.constant import AuthnType
from flwr.common.serde import user_config_to_proto
from flwr.proto import control_pb2 as api
from flwr.proto.fab_pb2 import Fab
from flwr.proto.node_pb2 import NodeInfo
from flwr.proto.run_pb2 import Run as FlowerRun
from flwr.supercore.control import ControlHttpClient
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supercore.protobuf.client import ProtobufCall, ProtobufRequestContext

from ucda.common.atomic_io import write_toml
from ucda.common.config import read_toml
from ucda.common.errors import UserError
from ucda.common.patching import replace_attributes
from ucda.common.protocol import keys
from ucda.common.protocol.messages import compute_node_fingerprint
from ucda.server.federation.directory import Federation

ADAPT_APP = "ucda.server.app:app"
RECALL_APP = "ucda.server.recall_app:app"
_APP_NAMES = {ADAPT_APP: "ucda", RECALL_APP: "ucda-recall"}
_CONNECTION_NAME = "federation"
_CREDENTIALS_FILE = "credentials.yaml"


def build_bundle(server_app: str) -> bytes:
    """Build a Flower App Bundle that references the installed apps by name and contains no code."""
    components = {"serverapp": server_app, "clientapp": "ucda.clients.source:app"}
    project = {
        "project": {"name": _APP_NAMES[server_app], "version": "1.0.0"},
        "tool": {"flwr": {"app": {"publisher": "ucda", "components": components, "config": {"run": ""}}}},
    }
    return build_fab_from_files({"pyproject.toml": tomli_w.dumps(project).encode()})[0]


@dataclass(frozen=True)
class Connection:
    """The Control API's address and bearer token. It is also the interceptor that sends the token."""

    address: str
    token: str

    def intercept(self, context: ProtobufRequestContext, call_next: ProtobufCall) -> httpx.Response:
        context.request.headers["Authorization"] = f"Bearer {self.token}"
        return call_next(context)


def write_connection(federation: Federation, address: str) -> None:
    """Store the SuperLink's address and a new token where the `flwr` command looks for them."""
    connection = {
        "address": address,
        "root-certificates": str(federation.certificates.authority_certificate_file.resolve()),
    }
    write_toml(
        federation.flower_home / "config.toml",
        {"superlink": {"default": _CONNECTION_NAME, _CONNECTION_NAME: connection}},
    )
    path = federation.flower_home / _CREDENTIALS_FILE
    token = secrets.token_hex(32).encode()
    path.unlink(missing_ok=True)
    credentials = FileCredentialStore(path)  # creates the file with mode 600
    credentials.set(cli_constant.AUTHN_TYPE_STORE_KEY % address, AuthnType.OIDC.encode())
    credentials.set(cli_constant.ACCESS_TOKEN_STORE_KEY % address, token)
    credentials.set(cli_constant.REFRESH_TOKEN_STORE_KEY % address, token)


def read_connection(federation: Federation) -> Connection:
    address = read_toml(federation.flower_home / "config.toml")["superlink"][_CONNECTION_NAME]["address"]
    path = federation.flower_home / _CREDENTIALS_FILE
    if not (token := FileCredentialStore(path).get(cli_constant.ACCESS_TOKEN_STORE_KEY % address)):
        raise UserError(
            f"{path}: contains no access token. Check the free disk space, and restart `ucda federation up`."
        )
    return Connection(address, token.decode())


class ControlClient:
    """A client for the SuperLink's Control API. Methods raise httpx.HTTPError while the SuperLink is down."""

    def __init__(self, federation: Federation) -> None:
        self.federation = federation
        connection = read_connection(federation)
        self.client = ControlHttpClient(f"https://{connection.address}")
        # Flower's default interceptor would turn some HTTP errors into another exception type.
        replace_attributes(self.client, _interceptors=(connection,))
        # Flower's HTTP client would send loopback requests to the environment's proxy.
        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls_context.load_verify_locations(federation.certificates.authority_certificate_file)
        replace_attributes(self.client, _client=httpx.Client(verify=tls_context, timeout=30, trust_env=False))

    def list_nodes(self) -> dict[str, NodeInfo]:
        """Return the registered nodes, keyed by fingerprint."""
        nodes = self.client.ListNodes(api.ListNodesRequest()).nodes_info
        return {compute_node_fingerprint(node): node for node in nodes if node.status != "unregistered"}

    def sync_owner_registry(self) -> None:
        """Register and unregister nodes so that Flower accepts exactly the owner registry's keys."""
        nodes = self.list_nodes()
        owner_keys = self.federation.owner_registry.read_keys()
        names_by_fingerprint = {keys.compute_fingerprint(key): name for name, key in owner_keys.items()}
        for fingerprint in nodes.keys() - names_by_fingerprint.keys():
            self.client.UnregisterNode(api.UnregisterNodeRequest(node_id=nodes[fingerprint].node_id))
        for fingerprint in names_by_fingerprint.keys() - nodes.keys():
            name = names_by_fingerprint[fingerprint]
            public_key = public_key_to_bytes(owner_keys[name])
            self.client.RegisterNode(api.RegisterNodeRequest(public_key=public_key, name=name))

    def list_online_fingerprints(self) -> set[str]:
        return {fingerprint for fingerprint, node in self.list_nodes().items() if node.status == "online"}

    def start_run(self, run_id: str, bundle: bytes) -> int:
        """Start a Flower run of `bundle`, and return its Flower run id."""
        # Every node can read the run config, so it contains `run_id` and no path.
        fab = Fab(hash_str=hashlib.sha256(bundle).hexdigest(), content=bundle)
        request = api.StartRunRequest(fab=fab, override_config=user_config_to_proto({"run": run_id}))
        return self.client.StartRun(request).run_id

    def list_runs(self, flower_run_id: int | None = None) -> list[FlowerRun]:
        return list(self.client.ListRuns(api.ListRunsRequest(run_id=flower_run_id)).run_dict.values())

    def stop_all_runs(self, except_run_id: int | None = None) -> None:
        for run in self.list_runs():
            if run.status.status != "finished" and run.run_id != except_run_id:
                self.client.StopRun(api.StopRunRequest(run_id=run.run_id))
