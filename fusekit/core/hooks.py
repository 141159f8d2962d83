"""The plugin hook specifications. A package names its plugin module in the `fusekit` entry-point group."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pluggy

if TYPE_CHECKING:
    import click

hookspec = pluggy.HookspecMarker("fusekit")
hookimpl = pluggy.HookimplMarker("fusekit")

RegistryName = Literal["sources", "decoders", "ocr", "vectors", "encoders", "adapters", "fusions", "tasks"]


@dataclass(frozen=True)
class Entry:
    """Declaration of a component, returned by the `fusekit_components` hook.

    Attributes:
        registry: The registry that the component belongs to.
        name: The value of `kind` that selects it in a config.
        target: `"module:Class"`, imported on first use, or the class itself.
        requires: Top-level modules that it imports and that may not be installed.
        install: The shell command that installs `requires`.
        preparation: `"module:Class"` of an encoder's `Preparation`, if it has one.
    """

    registry: RegistryName
    name: str
    target: str | type
    requires: tuple[str, ...] = ()
    install: str = ""
    preparation: str = ""


@dataclass(frozen=True)
class CommandEntry:
    """Declaration of a CLI command, returned by the `fusekit_commands` hook.

    Attributes:
        name: The subcommand, as in `fusekit NAME`.
        target: `"module:attribute"` of a `click.Command`, imported on first use, or the command itself.
        summary: Its line in `fusekit --help`, which does not import `target`.
    """

    name: str
    target: "str | click.Command"
    summary: str = ""


@hookspec
def fusekit_components() -> Iterable[Entry]:  # type: ignore[empty-body]
    """Return the plugin's components. Every command imports the plugin module, so keep its imports light."""


@hookspec
def fusekit_commands() -> Iterable[CommandEntry]:  # type: ignore[empty-body]
    """Return the plugin's CLI commands."""


@hookspec
def fusekit_training_event(event: Literal["start", "epoch", "end"], values: Mapping[str, Any]) -> None:
    """Receive the config at the `start`, the history row of each `epoch`, and the metrics at the `end`."""


@hookspec
def fusekit_document_filed(path: Path, directory: Path, entry: Mapping[str, Any]) -> None:
    """Receive a document after it is committed to a sorted directory. Exceptions are logged, not raised.

    Args:
        path: The absolute path of the filed document.
        directory: The sorted directory.
        entry: The document's line in the sort log.
    """


@hookspec(firstresult=True)
def fusekit_label_history(directories: Sequence[Path]) -> Any:
    """Return the `LabelHistory` of the data `directories` if an application labelled them, or else `None`."""
