"""The `fusekit prepare` command."""

import logging
from typing import Any

import click

import fusekit
from fusekit.cli import options

logger = logging.getLogger(__name__)


@click.command("prepare")
@options.config
@options.data
@options.overrides
@options.allow_remote
def run_command(**arguments: Any) -> None:
    """Cache OCR results and frozen encodings before training."""
    logger.info("Prepared %s pages.", fusekit.prepare(**arguments))
