"""`fusekit serve`."""

import logging
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import fusekit
from fusekit.cli import options

logger = logging.getLogger(__name__)


@click.command("serve")
@options.run
@click.option("--port", type=click.IntRange(0, 65535), default=8000, metavar="N", help="[default: 8000]")
@click.option(
    "--host", default="127.0.0.1", metavar="H", show_default=True, help="Beyond loopback, set FUSEKIT_TOKEN."
)
@click.option(
    "--max-upload",
    type=click.IntRange(1, 2000),
    default=50,
    metavar="MB",
    help="The largest request.  [default: 50]",
)
@click.option(
    "--queue",
    type=click.IntRange(0),
    default=32,
    metavar="N",
    help="Requests that may wait for a core before the next gets 503.  [default: 32]",
)
@options.overrides
@options.engine
@options.device
@options.allow_remote
def run_command(run: Path, port: int, host: str, max_upload: int, queue: int, **load_options: Any) -> None:
    """Answers uploads over HTTP with RUN, and shows a page to drop scans on."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "python_multipart"))):
        raise fusekit.FusekitError(
            "serving needs FastAPI. Install it with: pip install fastapi uvicorn python-multipart"
        )
    from fusekit.apps.serve.listener import (
        create_server,
        get_environment_token,
        get_listener_url,
        open_listener,
    )

    token = get_environment_token()
    with open_listener(host, port, token) as listener:
        classifier = options.load_classifier(run, **load_options)
        from fusekit.apps.serve.app import create_app

        app = create_app(classifier, token=token, max_bytes=max_upload * 10**6, queue=queue)
        logger.info("Serving %s at %s (Ctrl+C stops it)", run, get_listener_url(listener))
        create_server(app).run([listener])
