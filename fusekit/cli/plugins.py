"""The `fusekit plugins` command."""

import json
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import click

from fusekit.core import catalogue


@click.command("plugins")
@click.argument("name", required=False)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. With NAME, it includes the JSON Schema.")
def run_command(name: str | None, as_json: bool) -> None:
    """List the installed components, or show the options of the one called NAME."""
    result: Any = catalogue.describe_component(name) if name else catalogue.list_components()
    if as_json:
        click.echo(json.dumps(result, indent=2))
    elif name:
        click.echo("\n\n".join("\n".join(_format_details(description)) for description in result))
    else:
        click.echo("\n".join(_format_overview(result)))


def _format_overview(listing: Mapping[str, list[dict[str, Any]]]) -> Iterator[str]:
    width = max((len(item["name"]) for components in listing.values() for item in components), default=0)
    for registry, components in listing.items():
        yield click.style(registry, bold=True)
        names = [component["name"] for component in components]
        for name, component in zip(names, components, strict=True):
            conflict = "  (duplicate name: uninstall one package)" if names.count(name) > 1 else ""
            yield f"  {name:{width}}  {_format_package(component)}{conflict}"
    yield "\nFor a component's options: fusekit plugins NAME"


def _format_details(description: Mapping[str, Any]) -> Iterator[str]:
    title = click.style(description["name"], bold=True)
    yield f"{title} in {description['registry']}, from {_format_package(description)}"
    for paragraph in description["doc"].split("\n\n"):
        yield "\n" + _wrap_text(paragraph, "")
    yield "\nOptions:" if description["options"] else ""
    for option in description["options"]:
        name = click.style(option["name"], bold=True)
        yield f"  {name}: {option['type']} ({catalogue.format_default(option)})"
        if option["help"]:
            yield _wrap_text(option["help"], " " * 6)


def _format_package(component: Mapping[str, Any]) -> str:
    return component["package"] + ("" if component["available"] else f"  (needs: {component['install']})")


def _wrap_text(text: str, indent: str) -> str:
    width = min(shutil.get_terminal_size().columns, 100)
    return textwrap.fill(text, width, initial_indent=indent, subsequent_indent=indent)
