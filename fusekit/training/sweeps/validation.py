"""Make the trials of a sweep comparable, and validate all of them before any is trained."""

import logging
from contextlib import suppress
from pathlib import Path

from fusekit.core.config.resolve import resolve_config
from fusekit.core.console import progress
from fusekit.core.errors import ConfigError
from fusekit.core.records import Dataset
from fusekit.core.storage.cache import compute_digest
from fusekit.data.sources import DataLike
from fusekit.evaluation.alignment import check_same_metric
from fusekit.evaluation.variants import FOLD_KEY, SEED_KEY, TrialEntry, flatten_table
from fusekit.training.datasets import load_training_data
from fusekit.training.plan import TrainingPlan, create_plan
from fusekit.training.solvers.selection import select_solver
from fusekit.training.sweeps.effective_config import find_ignored_keys, get_ignore_reason, remove_ignored_keys
from fusekit.training.sweeps.trials import SweepTrial

logger = logging.getLogger(__name__)


def equalize_solvers(trials: list[SweepTrial]) -> None:
    """Override the configs of `trials` so that solver choice and training set size are not confounders.

    `data.few` is set to 0 for automatic solvers, since the comparison requires a test split.
    """
    configs = []
    for layers in {id(trial.layers): trial.layers for trial in trials}.values():
        with suppress(ConfigError):  # `validate_trials` reports it with the variant's name.
            configs.append((layers, resolve_config(layers)))
    full_batch = [pair for pair in configs if pair[1].settings.train.optimizer in ("auto", "lbfgs")]
    automatic = [pair for pair in full_batch if pair[1].settings.train.optimizer == "auto"]
    for layers, _ in automatic:
        layers.apply_overrides({"data.few": 0})
    fold_counts = {config.settings.train.cross_validation for _, config in full_batch}
    # If train.cross_validation varies, it is the subject of the sweep and must be kept.
    if len(full_batch) < len(configs) and len(fold_counts) == 1 and any(fold_counts):
        logger.info("Some variants train by epochs, so the others use L-BFGS, on the training split only.")
        for layers, _ in full_batch:
            layers.apply_overrides({"train.cross_validation": 0})
    elif len({select_solver(config, config.task.build()) for _, config in automatic}) > 1:
        logger.info("Not every variant has a closed form, so all are solved by L-BFGS.")
        for layers, _ in automatic:
            layers.apply_overrides({"train.optimizer": "lbfgs"})


def validate_trials(
    trials: list[SweepTrial], data: DataLike, *, allow_remote: bool
) -> tuple[list[TrialEntry], set[Path]]:
    """Plan all `trials`, and return their manifest entries and the paths of the data that they read."""
    data_paths: set[Path] = set()
    datasets: dict[str, Dataset] = {}
    planned: dict[tuple[int, int | None], TrialEntry] = {}
    held_out_by_fold: dict[int | None, tuple[str, str]] = {}
    entry_by_digest: dict[str, TrialEntry] = {}
    metrics, entries = {}, []
    for trial in progress(trials, "Checking trials", len(trials)):
        fold = trial.overrides.get(FOLD_KEY)
        # Planning does not depend on the seed, so all seeds of a variant and fold use one plan.
        if (key := (id(trial.layers), fold)) not in planned:
            plan = _plan_trial(trial, data, datasets, allow_remote)
            data_paths.update(plan.list_data_paths())
            metrics[trial.variant] = plan.task.metric
            check_same_metric(metrics)
            identity, ignored = plan.compute_identity(), find_ignored_keys(plan)
            config = flatten_table(identity["config"])
            entry = planned[key] = TrialEntry(
                folder=trial.directory_name, variant=trial.variant, config=config, data=identity["data"]
            )
            digest = compute_digest(remove_ignored_keys(config | {SEED_KEY: 0}, ignored), entry.data)
            _check_distinct(entry_by_digest.setdefault(digest, entry), entry, ignored)
            held_out_digest = _hash_held_out_samples(plan, trial.variant)
            first_variant, expected = held_out_by_fold.setdefault(fold, (trial.variant, held_out_digest))
            if held_out_digest != expected:
                raise ConfigError(
                    f"{first_variant} and {trial.variant} would be scored on different pages, so they cannot "
                    "be compared. Keep the data and its split the same, or pass --folds."
                )
        config = planned[key].config | trial.overrides
        entries.append(planned[key].model_copy(update={"folder": trial.directory_name, "config": config}))
    return entries, data_paths


def _hash_held_out_samples(plan: TrainingPlan, variant: str) -> str:
    rows = [
        (sample.split, sample.identity, sample.label) for sample in plan.samples if sample.split != "train"
    ]
    if not rows:
        raise ConfigError(f"{variant}: no record is held out to compare on. Lower data.train.")
    return compute_digest(sorted(rows))


def _check_distinct(first: TrialEntry, entry: TrialEntry, ignored: dict[str, str]) -> None:
    """Raise `ConfigError` unless `entry` is `first`, the first trial with its effective config."""
    if first is entry:
        return
    for key in first.config | entry.config:
        if first.config.get(key) != entry.config.get(key) and (reason := get_ignore_reason(key, ignored)):
            raise ConfigError(
                f"{key} has no effect, since {reason}, so {first.variant} and {entry.variant} would be "
                "identical runs. Vary another key."
            )
    raise ConfigError(f"{first.variant} and {entry.variant} are the same config. Drop one.")


def _plan_trial(
    trial: SweepTrial, data: DataLike, datasets: dict[str, Dataset], allow_remote: bool
) -> TrainingPlan:
    """Create the plan of `trial`. `datasets` memoizes the listing and file hashes of every data source."""
    layers = trial.layers.copy()
    layers.apply_overrides(trial.overrides)
    try:
        config = resolve_config(layers)
        if (source := repr(config.source)) not in datasets:
            datasets[source] = load_training_data(config, data)[1]
        return create_plan(layers, datasets[source], allow_remote=allow_remote).drop_unreadable({})
    except ConfigError as error:
        raise ConfigError(f"{error} (In the variant {trial.variant}.)") from error.__cause__
