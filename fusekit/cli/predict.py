"""The `fusekit predict` command."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import fusekit
from fusekit.cli import options
from fusekit.core.console import escape_control_characters, format_percent

if TYPE_CHECKING:
    from fusekit.inference.prediction import Prediction


@click.command("predict")
@options.run
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "csv", "jsonl"]),
    help="[default: table, or by --out]",
)
@click.option("--per-page", is_flag=True, help="Classify each page instead of each file.")
@options.min_confidence
@options.no_early_exit
@click.option(
    "--out", type=click.Path(dir_okay=False, path_type=Path), help="Write CSV or JSON Lines to a new file."
)
@click.option("--resume", is_flag=True, help="Keep the predictions in --out that are still valid.")
@options.overrides
@options.keep_cache
@options.engine
@options.device
@options.allow_remote
def run_command(
    paths: tuple[str, ...],
    output_format: str | None,
    per_page: bool,
    min_confidence: float,
    no_early_exit: bool,
    out: Path | None,
    resume: bool,
    **load_options: Any,
) -> None:
    """Classify files, directories or a table with RUN."""
    from fusekit.inference.formats import PredictionFormatter, get_csv_columns
    from fusekit.inference.prediction_file import compute_run_key, write_predictions
    from fusekit.inference.predictor import PredictOptions

    output_format = output_format or (
        "table" if out is None else "csv" if out.suffix.lower() == ".csv" else "jsonl"
    )
    if (resume and not out) or (out and output_format == "table"):
        raise click.UsageError("--resume needs --out, and --out needs the csv or jsonl format.")
    if out and out.exists() and not resume:
        raise fusekit.FusekitError(f"{out} exists. Choose another --out, or pass --resume to add to it.")
    classifier = options.load_classifier(**load_options)
    records = classifier.records(paths)
    if not records:
        raise fusekit.FusekitError(f"there is nothing to predict in {', '.join(paths)}.")
    formatter = PredictionFormatter(output_format, get_csv_columns(classifier.task, per_page=per_page))
    predict_options = PredictOptions(per_page, min_confidence, not no_early_exit)
    classifier.predictor.validate_options(predict_options)
    if out:
        key = compute_run_key(classifier.run, classifier.config, predict_options)
        raise SystemExit(
            write_predictions(classifier.predictor, key, records, predict_options, out, formatter, paths) > 0
        )
    predictions = classifier.stream(records, **predict_options._asdict())
    if not sys.stdout.isatty():
        predictions = fusekit.progress(predictions, "Predicting", None if per_page else len(records))
    if output_format == "table":
        raise SystemExit(_print_predictions(predictions, classifier.task, classifier.threshold))
    has_errors = False
    sys.stdout.write(formatter.format_header())
    for prediction in predictions:
        has_errors |= bool(prediction.error)
        sys.stdout.write(formatter.format_row(prediction))
        sys.stdout.flush()
    raise SystemExit(has_errors)


def _print_predictions(predictions: "Iterable[Prediction]", task: "fusekit.Task", threshold: float) -> bool:
    """Print one aligned line per prediction, and return whether any of them is an error."""
    has_errors, width = False, max(map(len, [*task.outputs, "unsure"]))
    for prediction in predictions:
        has_errors |= bool(prediction.error)
        notes = [f"page {prediction['page']}"] if "page" in prediction else []
        if prediction.get("pages", 1) > 1:
            notes.append(f"{prediction['pages_read']} of {prediction['pages']} pages")
        if task.single_label and prediction.label and prediction["confidence"] < threshold:
            notes.append(f"doubtful: under the run's threshold of {format_percent(threshold)}")
        notes += filter(None, [prediction.reason, prediction.error])
        label = "error" if prediction.error else "unsure" if prediction.reason else task.describe(prediction)
        confidence = f"{format_percent(prediction.confidence):>6}  " if task.single_label else ""
        width = max(width, len(label))
        suffix = f"  ({'; '.join(notes)})" if notes else ""
        click.echo(escape_control_characters(f"{label:<{width}}  {confidence}{prediction.path}{suffix}"))
    return has_errors
