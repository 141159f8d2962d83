"""The `fusekit init` command."""

import logging
from pathlib import Path

import click

logger = logging.getLogger(__name__)


@click.command("init")
@click.argument("arguments", nargs=-1, metavar="[EXAMPLE] [FILE]")
@click.option("--list", "list_only", is_flag=True, help="List the examples.")
@click.option(
    "--plugin", nargs=2, metavar="REGISTRY NAME", help="Write a plugin package to the given directory."
)
def run_command(arguments: tuple[str, ...], list_only: bool, plugin: tuple[str, str] | None) -> None:
    """Write an example config or a plugin package.

    EXAMPLE defaults to "recommended", and FILE to EXAMPLE.toml in the working directory.
    """
    from fusekit.core.config import examples

    if list_only:
        click.echo("\n".join(examples.list_examples()))
    elif plugin:
        from fusekit.core.scaffold import write_plugin

        if len(arguments) != 1:
            raise click.UsageError("write it as: fusekit init --plugin REGISTRY NAME DIR")
        write_plugin(*plugin, Path(arguments[0]))
        logger.info("Wrote %s. Its README says how to install and test it.", arguments[0])
    elif len(arguments) > 2:
        raise click.UsageError("give at most an example and a file.")
    else:
        is_file = len(arguments) == 1 and arguments[0].endswith(".toml")
        if is_file and arguments[0].removesuffix(".toml") not in examples.list_examples():
            arguments = (examples.RECOMMENDED, *arguments)
        paths = examples.write_example(*arguments)
        click.echo("\n".join(map(str, paths)))
        logger.info("Next: fusekit train %s --data my-scans/", paths[0])
