"""The training entry points: `fit` in memory, `train` to a run directory, and `prepare`."""

import logging
import os
import time
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState
from accelerate.utils import broadcast_object_list

from fusekit.core.config.layers import RECOMMENDED, Overrides, parse_override
from fusekit.core.console import first_few
from fusekit.core.errors import ConfigError
from fusekit.core.registry import get_plugin_registry
from fusekit.data.sources import DataLike
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.run.directory import Run, get_staging_path
from fusekit.training import destination, distributed
from fusekit.training.datasets import ConfigLike
from fusekit.training.feature_extraction import extract_features
from fusekit.training.fitted_classifier import FittedClassifier
from fusekit.training.fitting import fit_model
from fusekit.training.loop import EpochMetrics
from fusekit.training.plan import TrainingPlan, create_plan
from fusekit.training.run_metadata import create_run
from fusekit.training.solvers.base import SolverContext

logger = logging.getLogger(__name__)

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


@distributed.isolate_accelerate_state()
def fit(
    config: ConfigLike = None,
    *,
    data: DataLike = None,
    unlabelled: Paths = (),
    classes: str | Sequence[str] = (),
    overrides: Overrides = (),
    allow_remote: bool = False,
) -> FittedClassifier:
    """Fit a model in memory. It predicts and evaluates, and its `save(path)` writes a run directory.

    The arguments are those of `train`. No checkpoints or tracker logs are written.
    """
    start_time = time.perf_counter()
    overrides = _add_data_overrides(overrides, unlabelled, classes)
    plan = create_plan(config, data, overrides, allow_remote=allow_remote)
    if plan.config.settings.train.trackers:
        logger.warning("train.trackers is ignored by fit, which has no run directory. Use train.")
    accelerator = distributed.create_accelerator(plan.branches[0].hardware)
    distributed.check_same_job(plan.compute_identity())
    _log_plan(plan)
    return fit_plan(plan, accelerator, start_time=start_time)


@distributed.isolate_accelerate_state()
def train(
    config: ConfigLike = None,
    *,
    data: DataLike = None,
    out: str | os.PathLike[str] | None = None,
    unlabelled: Paths = (),
    classes: str | Sequence[str] = (),
    overrides: Overrides = (),
    resume: bool = False,
    overwrite: bool = False,
    allow_remote: bool = False,
) -> Classifier:
    """Fit a model and save it as a run directory.

    Args:
        config: The path of a TOML file, a dict of the same structure, or `"fast"` for the small
            composition. The default is the recommended composition.
        data: A directory of class directories, the path of a table, `hf://owner/name` or a DataFrame.
        out: The run directory. The default is a new directory under `runs/`.
        unlabelled: One or more directories or tables of unlabelled documents, for pseudo-labelling.
        classes: Zero-shot class names, as a list or comma-separated. Requires `unlabelled`.
        overrides: Config keys to change, such as `{"train.epochs": 10}`.
        resume: Continue an interrupted run from its last checkpoint.
        overwrite: Replace the run at `out`, once the new run is complete.
        allow_remote: Allow an OCR engine that sends pages to another machine.
    """
    start_time = time.perf_counter()
    name = Path(config).stem if isinstance(config, str | Path) else RECOMMENDED if config is None else "run"
    directory = Path(out) if out else destination.get_default_output_directory(name, resume=resume)
    destination.check_destination(directory, resume=resume, overwrite=overwrite)

    overrides = _add_data_overrides(overrides, unlabelled, classes)
    plan = create_plan(config, data, overrides, allow_remote=allow_remote)
    accelerator = start_accelerator(plan, directory)
    [directory] = broadcast_object_list([directory])
    identity = plan.compute_identity()
    distributed.check_same_job(identity)
    if resume and destination.is_finished(directory):
        run = Run(directory)
        run.table["data"].pop("source", None)
        destination.check_resumable({"config": run.table, "data": run.manifest.identity}, identity, directory)
        logger.info("%s is already finished.", directory)
        return load(directory, allow_remote=allow_remote)

    _log_plan(plan)
    with destination.open_staging_directory(
        directory, identity, accelerator, resume=resume, sources=plan.list_data_paths()
    ) as staging_directory:
        classifier = fit_plan(plan, accelerator, staging_directory, start_time=start_time)
        if accelerator.is_main_process:
            classifier.write(staging_directory)
    run = Run(directory)
    # A plain Classifier releases the training data and features, which only `save` uses.
    return Classifier(run, run.config(), classifier.predictor)


@distributed.isolate_accelerate_state()
def prepare(
    config: ConfigLike = None, *, data: DataLike = None, overrides: Overrides = (), allow_remote: bool = False
) -> int:
    """Fill the cache with the OCR and encodings that training requires, and return the page count."""
    plan = create_plan(config, data, overrides, allow_remote=allow_remote)
    _log_plan(plan)
    distributed.create_accelerator(plan.branches[0].hardware)
    return len(extract_features(plan)[1].sample_indices)


def fit_plan(
    plan: TrainingPlan,
    accelerator: Accelerator,
    staging_directory: Path | None = None,
    *,
    start_time: float | None = None,
) -> FittedClassifier:
    """Extract the features of `plan` and fit its model, reporting progress to hooks and trackers.

    Args:
        staging_directory: The directory for checkpoints. With `None`, none are read or written.
        start_time: The `time.perf_counter()` value that the run's timings start from. The default is now.
    """
    start_time, data_digest = start_time or time.perf_counter(), plan.compute_identity()["data"]
    plan, features = extract_features(plan)
    extraction_end_time, metric = time.perf_counter(), plan.task.metric

    def report_epoch(metrics: EpochMetrics) -> None:
        accelerator.log(metrics, step=int(metrics["epoch"]))
        emit_event("epoch", metrics)
        if "seconds" in metrics:
            value = metrics.get(f"val_{metric.name}")
            score = "" if value is None else f", validation {metric.title} {metric.show(value)}"
            logger.info(
                "Epoch %d: loss %.3f%s, %.1f s", metrics["epoch"], metrics["loss"], score, metrics["seconds"]
            )

    accelerator.init_trackers(destination.LOGS_DIRECTORY)
    emit_event("start", plan.config.to_dict())
    checkpoint_path = staging_directory / destination.CHECKPOINT_FILE if staging_directory else None
    result = fit_model(plan, features, SolverContext(accelerator, checkpoint_path, report_epoch))
    seconds = {
        "prepare": extraction_end_time - start_time,
        "train": time.perf_counter() - extraction_end_time,
    }
    run = create_run(plan, result, identity=data_digest, text_sources=features.text_sources, seconds=seconds)
    emit_event("end", run.metrics)
    for tracker in accelerator.trackers:
        tracker.finish()
    return FittedClassifier(run, result.predictor, plan, features)


def start_accelerator(plan: TrainingPlan, output_directory: Path) -> Accelerator:
    """Create an accelerator whose trackers log to the staging directory of `output_directory`."""
    trackers = list(plan.config.settings.train.trackers)
    if trackers and not find_spec("tensorboard"):
        raise ConfigError("train.trackers: TensorBoard is missing. Install it with: pip install tensorboard")
    log_directory = get_staging_path(output_directory)
    return distributed.create_accelerator(plan.branches[0].hardware, trackers, log_directory)


def emit_event(event: str, values: dict[str, Any]) -> None:
    """Call the `fusekit_training_event` hooks, in the main process only."""
    if PartialState().is_main_process:
        get_plugin_registry().manager.hook.fusekit_training_event(event=event, values=values)


def to_absolute_paths(paths: Paths) -> list[str]:
    path_list = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [str(Path(path).expanduser().absolute()) for path in path_list or ()]


def _add_data_overrides(overrides: Overrides, unlabelled: Paths, classes: str | Sequence[str]) -> Overrides:
    """Return `overrides` with `data.unlabelled` and `data.classes` set from the arguments."""
    merged = dict(overrides if isinstance(overrides, Mapping) else map(parse_override, overrides))
    if paths := to_absolute_paths(unlabelled):
        merged["data.unlabelled"] = paths
    if names := classes.split(",") if classes and isinstance(classes, str) else classes:
        merged["data.classes"] = [
            unicodedata.normalize("NFC", name).strip() for name in names if name.strip()
        ]
    return merged


def _log_plan(plan: TrainingPlan) -> None:
    sizes = Counter(sample.split for sample in plan.samples)
    outputs = f" of {first_few(plan.task.outputs)}" if plan.task.labelled else ""
    counts = f"{sizes['train']} train, {sizes['val']} validation and {sizes['test']} test records"
    logger.info("%s, for %s%s; on %s.", counts, plan.config.task.kind, outputs, plan.branches[0].hardware)
    for note in plan.notes:
        logger.info("%s", note)
