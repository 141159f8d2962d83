"""The `fusekit export` command."""

from pathlib import Path

import click

import fusekit
from fusekit.cli import options
from fusekit.cli.display import print_line


@click.command("export")
@options.run
@click.option(
    "--onnx", metavar="DIR", type=click.Path(path_type=Path), help="Write the network and its manifest."
)
@click.option(
    "--bundle", metavar="DIR", type=click.Path(path_type=Path), help="Copy the run with its word vectors."
)
@options.create_single_data_option("Pages to verify the exported network on.  [default: the run's own data]")
@options.allow_remote
def run_command(
    run: Path, onnx: Path | None, bundle: Path | None, data: str | None, allow_remote: bool
) -> None:
    """Export RUN's network as ONNX, or copy RUN with all the external files that it uses."""
    if not (onnx or bundle):
        raise click.UsageError("Give --onnx DIR, --bundle DIR, or both.")
    if data and not onnx:
        raise click.UsageError("--data is for checking --onnx.")
    if onnx and bundle and onnx.resolve() == bundle.resolve():
        raise click.UsageError("--onnx and --bundle need different directories.")
    if bundle:
        print_line(f"Wrote {fusekit.bundle(run, bundle)}, which needs no other file.")
    if onnx:
        check = fusekit.export_onnx(run, onnx, data=data, allow_remote=allow_remote)["check"]
        print_line(
            f"Wrote {onnx}. On {check['pages']} pages, ONNX Runtime's answers are within "
            f"{check['largest_difference']:.1e} of PyTorch's."
        )
