"""Creates the listening socket and the uvicorn server."""

import os
import socket
from ipaddress import ip_address
from typing import Any

import uvicorn

from fusekit.core.errors import FusekitError


def get_environment_token() -> str | None:
    return os.environ.get("FUSEKIT_TOKEN", "").strip() or None


def open_listener(host: str, port: int, token: str | None) -> socket.socket:
    """Bind a socket to `host` and `port`. A non-loopback `host` requires `token`."""
    if token and not (token.isascii() and token.isprintable()):
        raise FusekitError("FUSEKIT_TOKEN is not a valid header value. Use only printable ASCII characters.")
    try:
        # Prefer IPv4: some clients resolve "localhost" only to 127.0.0.1.
        family, *_, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        if not token and not ip_address(address[0]).is_loopback:
            raise FusekitError(
                f"--host {host} is not loopback, so it requires a token. Set FUSEKIT_TOKEN to a long "
                'random secret, which clients then send as "Authorization: Bearer TOKEN".'
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise FusekitError(
            f"cannot listen on {host}:{port}: {error}. Choose another --host or --port."
        ) from None
    # Accepted connections inherit this. Nagle's algorithm would delay every response body by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def create_server(app: Any) -> uvicorn.Server:
    """Create a uvicorn server for `app` that logs only errors."""
    config = uvicorn.Config(
        app, log_level="error", access_log=False, server_header=False, ws="none", timeout_graceful_shutdown=30
    )
    return uvicorn.Server(config)
