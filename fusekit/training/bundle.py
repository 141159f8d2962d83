"""Write a self-contained copy of a run that holds no record ids, record labels or paths."""

import os
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path, PureWindowsPath
from typing import Any

import tomli_w

from fusekit.core.storage.atomic import create_directory_atomically
from fusekit.core.storage.serialization import serialize_value
from fusekit.data.combining import merge_source_options
from fusekit.data.sources import TABLE_LAYOUT_OPTIONS
from fusekit.evaluation.held_out import compute_metric_interval
from fusekit.evaluation.reports.rendering import map_strings
from fusekit.evaluation.reports.run_report import write_run_report
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.run.directory import (
    CONFIG_FILE,
    DISTILLATION_FILE,
    FITTED_FILE,
    GRAPHS_FILE,
    HISTORY_FILE,
    MANIFEST_FILE,
    METRICS_FILE,
    PREDICTIONS_FILE,
    SPLIT_FILE,
    WEIGHTS_FILE,
    Run,
    write_json,
)

BUNDLED_DIRECTORY = "files"


def bundle(run: str | os.PathLike[str], to: str | os.PathLike[str]) -> Path:
    """Write a copy of a run for sharing, and return its directory.

    The copy includes the files that the run references, such as word vectors. It omits the ids, labels and
    predictions of records, the training notes and all paths.

    Args:
        run: The run directory.
        to: A new or empty directory.
    """
    with create_directory_atomically(to, sources=[run]) as staging_directory:
        classifier = load(run, engine="torch", device="cpu")
        source_run = classifier.run
        for name in (WEIGHTS_FILE, FITTED_FILE, HISTORY_FILE):
            shutil.copyfile(source_run.directory / name, staging_directory / name)
        if source_run.manifest.format > 1:
            graphs = source_run.read_graphs()
            graphs["config"] = map_strings(_redact_path, graphs["config"])
            (staging_directory / GRAPHS_FILE).write_bytes(serialize_value(graphs))
        config = _bundle_config(classifier, staging_directory)
        (staging_directory / CONFIG_FILE).write_text(tomli_w.dumps(config), encoding="utf-8")
        for name, content in _anonymize_results(source_run).items():
            write_json(staging_directory / name, content)
        # Loading verifies the copied files by their checksums.
        write_run_report(load(staging_directory, device="cpu").run, name=Path(to).resolve().name)
    return Path(to)


def _bundle_config(classifier: Classifier, directory: Path) -> dict[str, Any]:
    """Copy the components' files into `directory`, and return the config table that refers to the copies."""
    table = classifier.run.table
    (directory / BUNDLED_DIRECTORY).mkdir()
    for branch in classifier.predictor.model.branches.values():
        for spec, component in branch.config.encoder.iter_components(branch.encoder):
            options = reduce(getitem, spec.key, table)
            for name, value in component.bundle(directory / BUNDLED_DIRECTORY).items():
                if value is None:
                    options.pop(name, None)
                elif isinstance(value, Path):
                    options[name] = value.relative_to(directory).as_posix()
                else:
                    options[name] = value
    if not any((directory / BUNDLED_DIRECTORY).iterdir()):
        (directory / BUNDLED_DIRECTORY).rmdir()
    source = merge_source_options(table["data"].get("source", {}))
    table["data"]["source"] = {name: source[name] for name in TABLE_LAYOUT_OPTIONS if name in source}
    table["data"].pop("unlabelled", None)
    return map_strings(_redact_path, table)


def _anonymize_results(run: Run) -> dict[str, Any]:
    """Return the contents of the bundle's JSON files, by filename."""
    manifest = run.info | {"is_bundle": True, "notes": [], "skipped": {}}
    if "reason" in (run.manifest.through_ocr or {}):  # The reason may contain a record id.
        manifest["through_ocr"] = None
    bounds_key = f"{run.manifest.metric.name}_bounds"
    files = {
        MANIFEST_FILE: manifest,
        METRICS_FILE: {
            split: scores | {bounds_key: compute_metric_interval(run, split)}
            for split, scores in run.metrics.items()
        },
        PREDICTIONS_FILE: {},
        # The content hashes let `evaluate` exclude training records. Their original order follows the labels.
        SPLIT_FILE: sorted(
            ({"marks": row["marks"][:1], "split": row["split"]} for row in run.split),
            key=lambda row: row["marks"],
        ),
    }
    if summary := run.distillation:
        training_hashes = sorted(hashes[:1] for hashes in summary["learned"])
        summary = map_strings(_redact_path, summary)
        files[DISTILLATION_FILE] = summary | {"learned": training_hashes, "warnings": []}
    return files


def _redact_path(text: str) -> str:
    """Reduce `text` to `./` and its last component if it is an absolute POSIX or Windows path."""
    path = PureWindowsPath(text)
    return f"./{path.name}" if path.root and path.name else text
