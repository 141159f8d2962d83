"""Arguments and options that several commands share."""

import logging
from pathlib import Path
from typing import Any

import click

import fusekit

logger = logging.getLogger(__name__)

config = click.argument("config", required=False)
run = click.argument("run", type=click.Path(path_type=Path))
data = click.option(
    "--data",
    multiple=True,
    metavar="D",
    callback=lambda context, option, values: list(values) or None,
    help="A directory of class directories, a table, or hf://owner/name. Repeat it to use several.",
)
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override one key of the config."
)
allow_remote = click.option(
    "--allow-remote", is_flag=True, help="Allow an OCR engine to send pages to another machine."
)
keep_cache = click.option(
    "--cache", is_flag=True, help="Keep these documents' text and encodings in the cache."
)
engine = click.option(
    "--engine",
    type=click.Choice(["auto", "onnx", "torch"]),
    default="auto",
    help="The inference backend.  [default: ONNX Runtime on a CPU, if the run allows]",
)
device = click.option(
    "--device",
    type=click.Choice(["auto", "cpu", "cuda", "mps"]),
    default="auto",
    help="The inference device.  [default: CUDA if available, else the CPU]",
)
min_confidence = click.option(
    "--min-confidence", type=click.FloatRange(0, 1), default=0.0, metavar="P", help="Unsure below P."
)
separators = click.option(
    "--separator",
    "separators",
    multiple=True,
    metavar="FILE",
    help="A scan of the sheet that separates your stacks' documents. One with a patch code needs none.",
)
no_early_exit = click.option(
    "--no-early-exit", is_flag=True, help="Read every input, even if an earlier stage is confident."
)
overwrite_file = click.option("--overwrite", is_flag=True, help="Replace the file at --out.")
overwrite_run = click.option("--overwrite", is_flag=True, help="Replace the run at --out on success.")
skip_unreadable = click.option("--skip-unreadable", is_flag=True, help="Skip and list unreadable files.")
baseline = click.option(
    "--baseline", metavar="NAME", help="The variant to test against. [default: the first]"
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def load_classifier(run: Path, **load_options: Any) -> "fusekit.Classifier":
    """Load `run` with `load_options`, and log the selected inference backend."""
    classifier = fusekit.load(run, **load_options)
    logger.info("Using %s.", classifier.engine)
    return classifier


def create_single_data_option(help: str, *, required: bool = False) -> Any:
    """Create a `--data` option that rejects repetition, where click would silently keep the last value."""

    def get_single_value(context: click.Context, _: object, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.UsageError(f"{context.info_name} takes --data only once. Choose one of them.")
        return values[0] if values else None

    return click.option(
        "--data", metavar="D", multiple=True, callback=get_single_value, required=required, help=help
    )
