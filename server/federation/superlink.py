"""Starts Flower's SuperLink with additional access checks and limits. It uses Flower's private API.

- The Control API requires a token, because it executes code and every local user can connect to loopback.
- All state is in memory, so no frame is written to disk. `federation up` restores it after a restart.
- A node can store only one bounded reply to each request that was addressed to it.

python -m ucda.server.federation.superlink FEDERATION [options of flower-superlink]
"""

import hmac
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

from flwr.common.constant import ACCESS_TOKEN_KEY
from flwr.server.superlink.linkstate import linkstate_factory
from flwr.supercore.auth.typing import AuthenticatedUser
from flwr.superlink.auth_plugin import NoOpControlAuthnPlugin
from flwr.superlink.servicer.fleet import fleet_handlers

from ucda.common.patching import replace_attributes
from ucda.common.terminal import escape_log_records
from ucda.server.federation.control import read_connection
from ucda.server.federation.directory import Federation
from ucda.server.federation.link_state import BoundedLinkState, push_expected_reply

Metadata = Sequence[tuple[str, str | bytes]]


class _TokenAuthenticator(NoOpControlAuthnPlugin):
    """Accepts only the Control API requests that carry the access token."""

    def __init__(self, token: str) -> None:
        self._token = token

    def validate_tokens_in_metadata(self, metadata: Metadata) -> tuple[bool, AuthenticatedUser | None]:
        if hmac.compare_digest(str(dict(metadata).get(ACCESS_TOKEN_KEY)).encode(), self._token.encode()):
            return super().validate_tokens_in_metadata(metadata)
        return False, None

    def refresh_tokens(self, metadata: Metadata) -> tuple[None, None]:
        return None, None


def main(federation: Federation) -> None:
    escape_log_records()
    authenticator = partial(_TokenAuthenticator, read_connection(federation).token)
    command_module = import_module("flwr.superlink.cli.flower_superlink")  # a function shadows its name
    replace_attributes(command_module, load_control_authn_plugin=authenticator)
    replace_attributes(linkstate_factory, InMemoryLinkState=BoundedLinkState)
    replace_attributes(fleet_handlers, push_messages=push_expected_reply)
    command_module.flower_superlink()


if __name__ == "__main__":
    main(Federation(Path(sys.argv.pop(1))))
