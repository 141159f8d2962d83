"""Run benchmarks on an otherwise idle machine: python -m benchmarks DATA [NAME]...

DATA holds the data sets that docs/benchmarks.md describes.
"""

import platform
from importlib import import_module
from pathlib import Path

import click

from fusekit import cores

NAMES = (
    "epoch",
    "ocr",
    "reading",
    "field",
    "raw_training",
    "examples",
    "confidence",
    "damage",
    "tasks",
    "splitting",
    "suggesting",
    "reviewing",
    "watching",
    "distilling",
    "components",
    "commands",
    "serving",
    "sweeps",
    "scale",
    "gpu",
)


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
def main(data: Path, names: tuple[str, ...]) -> None:
    click.echo(f"{platform.system()} {platform.machine()}, {cores()} cores")
    for name in names or NAMES:
        click.echo(f"\n| {name} | |\n|---|---|")
        for label, result in import_module(f"benchmarks.{name}").run_benchmark(data).items():
            click.echo(
                f"| {label} | {result:.4g} |" if isinstance(result, float) else f"| {label} | {result} |"
            )


main()
