"""Implement `fusekit.sweep`: train every trial as an ordinary run, and compare the runs."""

import gc
import logging
import os
from pathlib import Path

import torch

from fusekit.core.config.layers import RECOMMENDED, ConfigLayers, Overrides, read_layers
from fusekit.core.errors import FusekitError
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.locks import hold_exclusive_lock
from fusekit.data.sources import DataLike
from fusekit.evaluation.comparison import Comparison, compare
from fusekit.evaluation.reports.sweep_report import write_sweep_report
from fusekit.evaluation.variants import SWEEP_FILENAME, TRIALS_DIRECTORY, SweepManifest, find_variant_index
from fusekit.inference.run.directory import REPORT_FILE
from fusekit.training.datasets import ConfigLike, select_config
from fusekit.training.destination import LOCK_FILE, is_finished
from fusekit.training.sweeps.trials import SweepTrial, Vary, expand_trials
from fusekit.training.sweeps.validation import equalize_solvers, validate_trials
from fusekit.training.trainer import train

logger = logging.getLogger(__name__)


def sweep(
    config: ConfigLike = None,
    *,
    data: DataLike = None,
    out: str | os.PathLike[str] | None = None,
    vary: Vary = (),
    seeds: int | None = None,
    folds: int | None = None,
    overrides: Overrides = (),
    baseline: str | None = None,
    allow_remote: bool = False,
) -> Comparison:
    """Train variants of `config` and compare them. Repeating the call resumes an interrupted sweep.

    Args:
        config: As for `train`. Its `[sweep]` table may define a grid and named variants.
        data: As for `train`.
        out: The sweep directory. Defaults to `runs/NAME-sweep`.
        vary: The values to try by config key, such as `{"fusion.kind": ["concat", "gated"]}`.
        seeds: The number of seeds per variant.
        folds: The number of cross-validation folds, over the pooled data.
        overrides: Config keys to change in every trial.
        baseline: The variant that the others are tested against. Defaults to the first.
        allow_remote: Allow an OCR engine to send pages to another machine.

    Returns:
        The comparison. A failed trial is listed in its `failed`, and does not stop the other trials.
    """
    name = Path(config).stem if isinstance(config, str | Path) else RECOMMENDED if config is None else "run"
    directory = Path(out or Path("runs", f"{name}-sweep"))
    _check_output_directory(directory)
    config = select_config(config, data)
    layers = config if isinstance(config, ConfigLayers) else read_layers(config)
    settings = {"seeds": seeds, "folds": folds, "baseline": baseline}
    trials, baseline = expand_trials(layers, vary, overrides, settings, name=name, has_data=data is not None)
    equalize_solvers(trials)
    variants = dict.fromkeys((trial.variant for trial in trials), ())
    baseline = list(variants)[0 if baseline is None else find_variant_index(baseline, variants)]
    entries, data_paths = validate_trials(trials, data, allow_remote=allow_remote)
    manifest = SweepManifest(baseline=baseline, trials=entries)

    lock_error = f"another process is sweeping {directory}. Wait, or choose another --out."
    with hold_exclusive_lock(directory / LOCK_FILE, lock_error, sources=data_paths):
        if (directory / SWEEP_FILENAME).exists() and any((directory / TRIALS_DIRECTORY).glob("*")):
            _check_resumable(SweepManifest.from_directory(directory), manifest, directory)
        _write_manifest(manifest, directory)
        # The first optimizer step imports much of torch, which would count as the first trial's time.
        torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()
        for number, (trial, entry) in enumerate(zip(trials, manifest.trials, strict=True), 1):
            run_directory = directory / TRIALS_DIRECTORY / trial.directory_name
            title = f"Trial {number} of {len(trials)}"
            if is_finished(run_directory):
                logger.info("%s is already finished: %s", title, trial.directory_name)
                continue
            logger.info("%s: %s", title, trial.directory_name)
            entry.error = _run_trial(trial, data, run_directory, allow_remote)
            if entry.error:
                logger.warning(f"{trial.directory_name} failed: {entry.error}")
                _write_manifest(manifest, directory)
        comparison = compare(directory)
        write_sweep_report(comparison, directory / REPORT_FILE)
    logger.info("Saved %s, with %s.", directory, directory / REPORT_FILE)
    return comparison


def _run_trial(trial: SweepTrial, data: DataLike, directory: Path, allow_remote: bool) -> str | None:
    """Train `trial` into `directory`, and return the error message if it fails."""
    try:
        train(
            trial.layers,
            data=data,
            out=directory,
            overrides=trial.overrides,
            resume=True,
            allow_remote=allow_remote,
        )
    except Exception as error:
        return str(error) if isinstance(error, FusekitError) else f"{type(error).__name__}: {error}"
    finally:
        # The model's reference cycles would otherwise retain its memory during the next trial.
        gc.collect()
    return None


def _check_output_directory(directory: Path) -> None:
    if (directory / SWEEP_FILENAME).is_file() or not directory.exists():
        return
    if directory.is_file() or any(path.name[0] != "." for path in directory.iterdir()):
        raise FusekitError(f"{directory} exists and is not a sweep directory. Choose another --out.")


def _check_resumable(saved: SweepManifest, current: SweepManifest, directory: Path) -> None:
    """Raise `FusekitError` if a trial of `saved` is missing or changed in `current`. New trials are valid."""
    current_entries = {entry.folder: entry for entry in current.trials}
    changes = []
    for old in saved.trials:
        if (new := current_entries.get(old.folder)) is None:
            changes.append("the list of trials")
            continue
        changes += [key for key in old.config | new.config if old.config.get(key) != new.config.get(key)]
        if old.data != new.data:
            changes.append("the data")
    if changes:
        summary = ", ".join(dict.fromkeys(changes))
        raise FusekitError(f"cannot resume {directory}: {summary} changed. Choose another --out.")


def _write_manifest(manifest: SweepManifest, directory: Path) -> None:
    with write_atomically(directory / SWEEP_FILENAME, durable=True) as staging_path:
        staging_path.write_text(manifest.model_dump_json(indent=1), encoding="utf-8")
