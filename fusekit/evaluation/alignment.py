"""Align the per-document scores of runs, and reject runs that were scored on different documents."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import compress, product
from typing import Any

import numpy as np

from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.tasks import Metric
from fusekit.evaluation.held_out import SPLIT_TITLES
from fusekit.evaluation.variants import RunGroup
from fusekit.inference.run.directory import PREDICTIONS_FILE, Run

COMPARED_SPLITS = ("val", "test")

SplitScores = dict[tuple[str, str], float]
"""The scores of one split, keyed by (content hash, label)."""


@dataclass(frozen=True)
class ScoreMatrix:
    """The scores of one variant on one split.

    Attributes:
        scores: Shape [seeds, documents]. Its mean is the metric. Runs with the same seed are averaged.
        labels: Shape [documents].
        groups: Shape [documents]. Equal for correlated documents.
    """

    seeds: list[int]
    scores: np.ndarray
    labels: np.ndarray
    groups: np.ndarray


def align_runs(groups: list[RunGroup]) -> tuple[list[RunGroup], list[dict[str, ScoreMatrix]], list[str]]:
    """Return the comparable `groups`, their score matrices by split, and caveats about exclusions."""
    runs = [run for group in groups for run in group.runs]
    check_same_metric({str(run.directory): run.manifest.metric for run in runs})
    scores = {run: _read_scores(run) for run in runs}
    unreadable_count = _drop_unreadable(scores)
    reference_by_fold: dict[int, Run] = {}
    for run in runs:
        reference = reference_by_fold.setdefault(_get_fold(run), run)
        for split in COMPARED_SPLITS:
            expected, actual = scores[reference].get(split, {}).keys(), scores[run].get(split, {}).keys()
            if expected != actual:
                raise FusekitError(
                    f"{reference.directory} and {run.directory} were scored on different pages: "
                    f"{len(expected)} and {len(actual)} {SPLIT_TITLES[split]} documents, "
                    f"{len(expected & actual)} with equal content and label. Train them on the same data, "
                    "with the same [data] settings."
                )
    if not (splits := {split for run in runs for split in scores[run] if scores[run][split]}):
        raise FusekitError(f"{runs[0].directory} has no val or test split to compare on. Lower data.train.")
    groups, caveats = _drop_incomplete_seeds(groups, set(reference_by_fold))
    if unreadable_count:
        caveats.append(f"Documents excluded because some runs could not read them: {unreadable_count}.")
    group_by_identity: dict[str, str] = {}
    for run in reference_by_fold.values():
        for split in scores[run]:
            columns = run.predictions[split]
            group_by_identity.update(zip(columns["identity"], columns["group"], strict=True))
    matrices = [
        {
            split: _build_score_matrix(
                {run: scores[run].get(split, {}) for run in group.runs}, group_by_identity
            )
            for split in splits
        }
        for group in groups
    ]
    return groups, matrices, caveats


def check_same_metric(metrics: Mapping[str, Metric]) -> None:
    """Raise `FusekitError` unless all `metrics`, keyed by run or variant name, are equal."""
    first_name, expected = next(iter(metrics.items()))
    for name, metric in metrics.items():
        if metric != expected:
            raise FusekitError(
                f"{first_name} is scored by {expected.title} and {name} by {metric.title}, so they cannot be "
                "compared. Keep task.kind the same, or choose tasks with the same metric."
            )


def _get_seed(run: Run) -> int:
    return run.table["train"]["seed"]


def _get_fold(run: Run) -> int:
    return run.table["data"]["fold"]


def _read_scores(run: Run) -> dict[str, SplitScores]:
    scores = {}
    try:
        for split in run.predictions.keys() & COMPARED_SPLITS:
            columns = run.predictions[split]
            keys = zip(columns["identity"], columns["label"], strict=True)
            scores[split] = dict(zip(keys, columns["score"], strict=True))
    except (KeyError, TypeError, ValueError) as error:
        raise run.make_read_error(PREDICTIONS_FILE, error) from None
    return scores


def _drop_unreadable(scores: dict[Run, dict[str, SplitScores]]) -> int:
    """Remove from `scores` the documents that any run skipped as unreadable, and return their count.

    A text-only variant scores a record whose corrupt image another variant had to skip.
    """
    skipped_ids = {record_id for run in scores for record_id in run.manifest.skipped}
    if not skipped_ids:
        return 0
    unreadable: set[Any] = set()
    for run, scores_by_split in scores.items():
        for columns in (run.predictions[split] for split in scores_by_split):
            keys = zip(columns["identity"], columns["label"], strict=True)
            unreadable.update(compress(keys, (record_id in skipped_ids for record_id in columns["id"])))
    for scores_by_split in scores.values():
        for split_scores, key in product(scores_by_split.values(), unreadable):
            split_scores.pop(key, None)
    return len(unreadable)


def _drop_incomplete_seeds(groups: list[RunGroup], folds: set[int]) -> tuple[list[RunGroup], list[str]]:
    """Return `groups` without the seeds that lack any of `folds`, and caveats that list those seeds."""
    complete_groups, caveats = [], []
    for group in groups:
        folds_by_seed = defaultdict(set)
        for run in group.runs:
            folds_by_seed[_get_seed(run)].add(_get_fold(run))
        if runs := [run for run in group.runs if folds_by_seed[_get_seed(run)] == folds]:
            complete_groups.append(replace(group, runs=runs))
        elif not group.is_incomplete:
            raise FusekitError(
                f"{group.name} was scored on different pages: none of its seeds has all of the folds "
                f"{', '.join(map(str, sorted(folds)))}. Give every variant the same folds."
            )
        if incomplete_seeds := [str(seed) for seed in folds_by_seed if folds_by_seed[seed] != folds]:
            caveats.append(f"Excluded for a missing fold: {group.name}, seed {', '.join(incomplete_seeds)}.")
        if len(group.runs) > sum(map(len, folds_by_seed.values())):
            caveats.append(f"Runs of {group.name} that repeat a seed are averaged, and count as one seed.")
    if not complete_groups:
        raise FusekitError("no variant has finished every fold. Run the sweep again.")
    return complete_groups, caveats


def _build_score_matrix(scores: dict[Run, SplitScores], group_by_identity: dict[str, str]) -> ScoreMatrix:
    seeds = sorted(set(map(_get_seed, scores)))
    keys = sorted(set().union(*scores.values()))
    column_by_key = {key: column for column, key in enumerate(keys)}
    totals, counts = np.zeros((2, len(seeds), len(keys)))
    for run, run_scores in scores.items():
        cells = seeds.index(_get_seed(run)), [column_by_key[key] for key in run_scores]
        totals[cells] += list(run_scores.values())
        counts[cells] += 1
    labels = np.array([label for _, label in keys])
    groups = np.array([group_by_identity[identity] for identity, _ in keys])
    return ScoreMatrix(seeds, totals / counts, labels, groups)
