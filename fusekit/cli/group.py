"""The click group that loads commands from the `fusekit_commands` hook and maps errors to exit codes."""

import logging
from typing import Any

import click

from fusekit.cli import commands
from fusekit.core.console import escape_lines
from fusekit.core.errors import FULL_INSTALL_HINT, ConfigError, FusekitError
from fusekit.core.hooks import CommandEntry
from fusekit.core.registry import get_plugin_registry, import_target, notify_plugins

logger = logging.getLogger(__name__)

BUILTIN_PACKAGE = "fusekit"


def collect_commands() -> dict[str, list[tuple[str, CommandEntry]]]:
    """Map each command name to the packages and entries that declare it, with built-in commands first."""
    registry = get_plugin_registry()
    if not registry.manager.is_registered(commands):
        registry.add_plugin(commands, BUILTIN_PACKAGE)
    declarations: dict[str, list[tuple[str, CommandEntry]]] = {}
    results = sorted(notify_plugins("fusekit_commands"), key=lambda result: result[0] != BUILTIN_PACKAGE)
    for package, entries in results:
        for entry in entries if isinstance(entries, list | tuple | set) else filter(None, [entries]):
            if not (isinstance(entry, CommandEntry) and isinstance(entry.name, str)):
                logger.warning("the plugin %s returned %r instead of a fusekit.CommandEntry.", package, entry)
            elif package != BUILTIN_PACKAGE and entry.name in commands.SUMMARIES:
                logger.warning('the plugin %s cannot replace the built-in command "%s".', package, entry.name)
            else:
                declarations.setdefault(entry.name, []).append((package, entry))
    return declarations


def load_command(declarations: list[tuple[str, CommandEntry]]) -> click.Command:
    """Import the command of `declarations`. Raise `ConfigError` if it is ambiguous or invalid."""
    package, entry = declarations[0]
    if len(declarations) > 1:
        packages = " and ".join(package for package, _ in declarations)
        raise ConfigError(f'{packages} both provide the command "{entry.name}". Uninstall one of them.')
    title = f'the command "{entry.name}" of the package {package}'
    if not isinstance(command := import_target(entry.target, title), click.Command):
        raise ConfigError(f"{title} must be a click.Command, not {type(command).__name__}.")
    return command


class LazyCommandGroup(click.Group):
    """Import a command only when it is invoked, and exit with code 2 on errors that a user can act on."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(collect_commands())

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, str(items[0][1].summary)) for name, items in collect_commands().items()]
            )

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if not (declarations := collect_commands().get(cmd_name)):
            return None
        try:
            return load_command(declarations)
        except ConfigError as error:
            # Shell completion loads every command, so the error is deferred until this one is invoked.
            def raise_error(error: ConfigError = error) -> None:
                raise error

            settings = {"ignore_unknown_options": True, "allow_extra_args": True}
            return click.Command(cmd_name, settings, raise_error, add_help_option=False)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except FusekitError as error:
            message = str(error)
        except ModuleNotFoundError as error:
            message = f"this needs the module {error.name}, which is not installed. {FULL_INSTALL_HINT}."
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            message = f"{prefix}{error.strerror or error}"
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            raise SystemExit(130) from None
        # The log handler prints on rank 0 only, and any rank can fail.
        click.echo(escape_lines(f"error: {message}"), err=True)
        raise SystemExit(2)
