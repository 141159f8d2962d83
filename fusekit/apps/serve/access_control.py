"""Access control by request headers: a bearer token, or else loopback `Host` and same-origin checks."""

import secrets
from contextlib import suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from fastapi import Depends, FastAPI, HTTPException, Request, params
from fastapi.security import HTTPBearer


def create_restricted_app(token: str | None, **options: Any) -> FastAPI:
    """Create an app with telemetry disabled. Without `token`, it accepts only loopback host names."""
    return FastAPI(
        dependencies=[] if token else [Depends(_require_local_origin)],
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        **options,
    )


def create_token_dependencies(token: str | None) -> list[params.Depends]:
    """Return the route dependencies that require `token`, or none if it is not set."""
    if not token:
        return []

    async def check_token(request: Request) -> None:
        _require_token(request, token)

    # `HTTPBearer` only declares the security scheme in the OpenAPI document.
    return [Depends(HTTPBearer(auto_error=False)), Depends(check_token)]


def _require_token(request: Request, token: str) -> None:
    scheme, _, client_token = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(
        client_token.strip().encode(), token.encode()
    ):
        message = 'The token is missing or wrong. Send it as "Authorization: Bearer TOKEN".'
        raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


async def _require_local_origin(request: Request) -> None:
    """Reject DNS rebinding and cross-origin requests, which a local browser can send to loopback."""
    host = request.headers.get("host", "")
    if not _is_loopback(host):
        raise HTTPException(403, "Without FUSEKIT_TOKEN, this server answers only to localhost or 127.0.0.1.")
    if request.headers.get("origin", f"http://{host}") != f"http://{host}":
        raise HTTPException(403, "Requests from other sites' pages are refused.")


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        hostname = urlsplit(f"//{host}").hostname or ""
        return hostname == "localhost" or ip_address(hostname).is_loopback
    return False
