"""`fusekit review`."""

import logging
import unicodedata
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from fusekit.cli import options

logger = logging.getLogger(__name__)

PATH_TYPE = click.Path(path_type=Path)


@click.command("review")
@click.argument("pile", type=PATH_TYPE)
@click.option("--to", required=True, metavar="DIR", type=PATH_TYPE, help="Gets the class folders.")
@click.option(
    "--run", metavar="RUN", type=PATH_TYPE, help="Starts from it.  [default: the run that sorted DIR]"
)
@click.option("--classes", default="", metavar="A,B", help="Names of classes to start from.")
@click.option("--config", metavar="CONFIG", help="With no run, the composition to use, such as fast.")
@click.option(
    "--out", metavar="DIR", type=PATH_TYPE, help="Where finishing saves the run.  [default: runs/review]"
)
@click.option("--overwrite", is_flag=True, help="Replaces the run at --out.")
@click.option("--move", is_flag=True, help="On finishing, removes the filed documents from PILE.")
@click.option("--port", type=click.IntRange(0, 65535), default=8001, metavar="N", help="[default: 8001]")
@click.option(
    "--host", default="127.0.0.1", metavar="H", show_default=True, help="Beyond loopback, set FUSEKIT_TOKEN."
)
@options.allow_remote
def run_command(pile: Path, to: Path, classes: str, port: int, host: str, **option_values: Any) -> None:
    """Serves a page on which to label and correct the documents in PILE, a group at a time."""
    from fusekit.apps.review.app import create_app
    from fusekit.apps.review.options import ReviewOptions
    from fusekit.apps.review.session import ReviewSession
    from fusekit.apps.serve.listener import (
        create_server,
        get_environment_token,
        get_listener_url,
        open_listener,
    )

    names = [unicodedata.normalize("NFC", name).strip() for name in classes.split(",") if name.strip()]
    token = get_environment_token()
    review_options = ReviewOptions(classes=names, **option_values)
    with (
        open_listener(host, port, token) as listener,
        closing(ReviewSession(pile, to, review_options)) as session,
    ):
        logger.info("Review %s at %s (Ctrl+C stops it, and loses nothing)", pile, get_listener_url(listener))
        create_server(create_app(session, token=token)).run([listener])
