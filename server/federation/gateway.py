"""Configures nginx, the only process of a federation that accepts connections from other machines."""

import os
import shutil
import socket
import subprocess
from pathlib import Path
from string import Template

from ucda.common.atomic_io import write_bytes
from ucda.common.errors import UserError
from ucda.common.protocol import messages
from ucda.common.protocol.bounded_download import MAX_OBJECT_BYTES
from ucda.common.protocol.invitation import Address
from ucda.server.federation.directory import SETTINGS_FILE, Federation


class _NginxTemplate(Template):
    """A template with `@name` placeholders, because nginx uses `$` for its variables."""

    delimiter = "@"


def find_nginx() -> str:
    """Return the path of the nginx executable. Raise UserError if it is missing or lacks limit_conn."""
    # Debian installs nginx in /usr/sbin, which is only on root's PATH.
    search_path = f"{os.environ.get('PATH', '')}{os.pathsep}/usr/sbin"
    if not (path := shutil.which("nginx", path=search_path)):
        raise UserError("nginx is not installed. On Debian or Ubuntu: apt-get install nginx.")
    build_options = subprocess.run([path, "-V"], capture_output=True, check=False).stderr
    if b"--without-http_limit_conn_module" in build_options:  # as in nginx-light 1.18
        raise UserError(
            f"{path}: was built without the limit_conn module, which limits each client's requests. "
            "On Debian or Ubuntu: apt-get install nginx-core."
        )
    return path


def check_port(federation: Federation) -> Address:
    """Return the `listen` address after checking that it can be bound."""
    listen = Address.parse(federation.settings.listen)
    try:
        family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
        socket.create_server((listen.host, listen.port), family=family).close()
    except OSError as error:
        privilege_hint = (
            "Ports under 1024 need root or CAP_NET_BIND_SERVICE. "
            if isinstance(error, PermissionError)
            else ""
        )
        raise UserError(
            f"Cannot listen on {listen}: {os.strerror(error.errno or 0)}. {privilege_hint}"
            "Free that port, or forward it to another and set `listen` in "
            f"{federation.directory / SETTINGS_FILE}."
        ) from None
    return listen


def build_nginx_command(federation: Federation, superlink_address: str) -> list[str]:
    """Write nginx.conf to the federation directory, and return the command that starts nginx with it."""
    config_text = _NginxTemplate(Path(__file__).with_name("nginx.conf").read_text()).substitute(
        superlink=superlink_address,
        listen=federation.settings.listen,
        max_object_bytes=MAX_OBJECT_BYTES,
        protocol_header=messages.PROTOCOL_HEADER,
        protocol_version=messages.VERSION,
        flower_header=messages.FLOWER_HEADER,
        flower_version=messages.FLOWER_VERSION,
    )
    write_bytes(federation.directory / "nginx.conf", config_text.encode())
    (federation.directory / "nginx").mkdir(exist_ok=True)
    # No `-e stderr`: nginx has that option only from 1.19.5, and Ubuntu 22.04 ships 1.18.
    return [find_nginx(), "-p", f"{federation.directory.resolve()}/", "-c", "nginx.conf"]
