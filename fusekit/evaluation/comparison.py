"""Implement `fusekit.compare`: select the best variant on validation, and test its difference on test."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np

from fusekit.core.interfaces.tasks import Metric
from fusekit.evaluation import statistics
from fusekit.evaluation.alignment import ScoreMatrix, align_runs
from fusekit.evaluation.held_out import SPLIT_TITLES
from fusekit.evaluation.reports.metric_format import MetricFormat
from fusekit.evaluation.variants import (
    ALPHAS_KEY,
    TRIALS_DIRECTORY,
    RunGroup,
    RunLike,
    collect_runs,
    find_variant_index,
    format_settings,
)
from fusekit.inference.run.directory import Run

BETTER, WORSE, NOT_SIGNIFICANT = "better", "worse", "no clear difference"


@dataclass(frozen=True)
class Score:
    """A variant's metric on one split. A proportion, such as accuracy, is in [0, 1].

    Attributes:
        spread: The standard deviation across seeds, or `None` for a single seed.
        interval: The 95% confidence interval, including seed and document variance.
        by_seed: The metric, by seed.
        count: The number of scored documents.
    """

    mean: float
    spread: float | None
    interval: tuple[float, float]
    by_seed: dict[int, float]
    count: int


@dataclass(frozen=True)
class Difference:
    """A variant's metric minus the baseline's, paired by document. For an error metric, negative is better.

    Attributes:
        interval: The 95% confidence interval, not corrected for multiple comparisons.
        p: The two-sided p-value, with Holm's correction over all variants.
        verdict: "better", "worse" or "no clear difference".
    """

    mean: float
    interval: tuple[float, float]
    p: float
    verdict: str


@dataclass(frozen=True)
class Variant:
    """The runs of one config, which differ only in seed or fold.

    Attributes:
        settings: Its values of the dotted keys that differ between variants. Undefined keys are omitted.
        alphas: Its `fusion.alphas`, if configured.
        per_class: Accuracy by class or F1 by label, on `Comparison.split`. Empty if the task has neither.
        difference: The difference from the baseline, or `None` for the baseline.
        parameters: The number of trainable parameters.
        train_seconds: The median training time, excluding feature extraction.
        predict_seconds: The median latency of a single page through every cascade stage.
    """

    name: str
    settings: dict[str, Any]
    alphas: dict[str, float] | None
    runs: list[Run]
    val: Score | None
    test: Score | None
    per_class: dict[str, float]
    difference: Difference | None
    parameters: int
    frozen_parameters: int
    train_seconds: float
    predict_seconds: float

    @property
    def metric(self) -> Metric:
        return self.runs[0].manifest.metric

    def get_selection_score(self) -> float:
        """Return `val.mean`, negated if lower is better, and rounded so summation order breaks no tie."""
        mean = float(f"{self.val.mean:.12g}") if self.val else 0
        return mean if self.metric.higher_is_better else -mean


@dataclass(frozen=True)
class Comparison:
    """The result of `compare` and `sweep`.

    Attributes:
        winner: The best variant on validation, significant or not. `None` with a single variant or no
            validation split.
        split: The split of the significance tests: "test", or "val" if the runs have no test split.
        conclusion: A summary of the result, in one or two sentences.
        failed: The errors of a sweep's unfinished trials, by directory name.
    """

    variants: list[Variant]
    baseline: Variant
    winner: Variant | None
    split: str
    conclusion: str
    caveats: list[str]
    failed: dict[str, str]

    @property
    def metric(self) -> Metric:
        return self.baseline.metric

    @property
    def units(self) -> MetricFormat:
        return MetricFormat(self.metric, getattr(self.baseline, self.split).mean)

    @property
    def per_class_metric(self) -> str:
        """The name of the metric in `Variant.per_class`."""
        return self.metric.name if _is_single_label(self.baseline.runs[0], self.split) else "f1"

    @property
    def name(self) -> str:
        """The name of the sweep directory that contains all the runs, or else "Comparison"."""
        parents = {run.directory.resolve().parent for variant in self.variants for run in variant.runs}
        parent = parents.pop()
        return parent.parent.name if parent.name == TRIALS_DIRECTORY and not parents else "Comparison"

    def apart_from_alphas(self) -> dict[str, list[Variant]]:
        """Group the variants that set `fusion.alphas` by the name of their other varying settings."""
        variants = [variant for variant in self.variants if variant.alphas]
        groups: dict[str, list[Variant]] = {}
        for variant in variants:
            varying_settings = {
                key: value
                for key, value in variant.settings.items()
                if key != ALPHAS_KEY and any(peer.settings.get(key) != value for peer in variants)
            }
            groups.setdefault(format_settings(varying_settings), []).append(variant)
        return groups


def compare(runs: RunLike | Iterable[RunLike], *, baseline: str | None = None) -> Comparison:
    """Test every variant against a baseline, accounting for seed and document variance.

    Args:
        runs: Run directories, sweep directories or `Run`s. Runs that differ only in seed or fold form one
            variant.
        baseline: A variant's name or run directory. Defaults to the sweep's baseline, or the first variant.
    """
    collection = collect_runs([runs] if isinstance(runs, str | os.PathLike | Run) else runs)
    groups, matrices, caveats = align_runs(collection.groups)
    split = "test" if "test" in matrices[0] else "val"
    names = [group.name for group in groups]
    baseline_index = 0
    if baseline is not None:
        run_directories = {group.name: [run.directory for run in group.runs] for group in groups}
        baseline_index = find_variant_index(baseline, run_directories)
    elif collection.baseline in names:
        baseline_index = names.index(collection.baseline)
    elif collection.baseline:
        caveats.append(f"The baseline, {collection.baseline}, has no runs, so {names[0]} replaces it.")
    metric = groups[0].runs[0].manifest.metric
    differences = _compute_differences([by_split[split] for by_split in matrices], baseline_index, metric)
    variants = [
        _build_variant(group, matrices[index], split, differences.get(index))
        for index, group in enumerate(groups)
    ]
    reference, winner = variants[baseline_index], None
    if len(variants) > 1 and "val" in matrices[0]:
        winner = max([reference, *variants], key=Variant.get_selection_score)  # The baseline wins a tie.
    conclusion = _format_conclusion(variants, reference, winner, split)
    caveats += _list_caveats(variants, split)
    return Comparison(variants, reference, winner, split, conclusion, caveats, collection.failed)


def _compute_differences(
    matrices: list[ScoreMatrix], baseline_index: int, metric: Metric
) -> dict[int, Difference]:
    baseline = matrices[baseline_index]
    tests = {
        index: statistics.run_paired_test(
            matrix.scores, baseline.scores, baseline.groups, is_proportion=metric.is_share
        )
        for index, matrix in enumerate(matrices)
        if index != baseline_index
    }
    p_values = statistics.apply_holm_correction([test.p_value for test in tests.values()])
    differences = {}
    for (index, test), p_value in zip(tests.items(), p_values, strict=True):
        direction = BETTER if (test.mean > 0) == metric.higher_is_better else WORSE
        verdict = direction if p_value < statistics.SIGNIFICANCE_LEVEL else NOT_SIGNIFICANT
        differences[index] = Difference(test.mean, test.interval, p_value, verdict)
    return differences


def _summarize_scores(matrix: ScoreMatrix, metric: Metric) -> Score:
    means = matrix.scores.mean(1)
    return Score(
        float(means.mean()),
        float(means.std(ddof=1)) if len(means) > 1 else None,
        statistics.compute_mean_interval(matrix.scores, matrix.groups, is_proportion=metric.is_share),
        dict(zip(matrix.seeds, means.tolist(), strict=True)),
        len(matrix.labels),
    )


def _is_single_label(run: Run, split: str) -> bool:
    return run.manifest.metric.is_share and "confidence" in run.predictions.get(split, {})


def _compute_class_scores(runs: list[Run], matrix: ScoreMatrix, split: str) -> dict[str, float]:
    if _is_single_label(runs[0], split):
        scores, labels = matrix.scores, matrix.labels
        return {str(label): float(scores[:, labels == label].mean()) for label in np.unique(labels)}
    totals, counts = Counter[str](), Counter[str]()
    for run in runs:
        for label, row in run.metrics.get(split, {}).get("per_class", {}).items():
            if row.get("count") and "f1" in row:
                totals[label] += row["f1"] * row["count"]
                counts[label] += row["count"]
    return {label: totals[label] / counts[label] for label in sorted(counts)}


def _build_variant(
    group: RunGroup, matrices: dict[str, ScoreMatrix], split: str, difference: Difference | None
) -> Variant:
    runs, manifest = group.runs, group.runs[0].manifest
    scores = {name: _summarize_scores(matrix, manifest.metric) for name, matrix in matrices.items()}
    return Variant(
        name=group.name,
        settings=group.settings,
        alphas=runs[0].table["fusion"].get("alphas"),
        runs=runs,
        val=scores.get("val"),
        test=scores.get("test"),
        per_class=_compute_class_scores(runs, matrices[split], split),
        difference=difference,
        parameters=manifest.parameters["trainable"],
        frozen_parameters=manifest.parameters["frozen"],
        train_seconds=median(map(_get_train_seconds, runs)),
        predict_seconds=median(sum(run.manifest.stage_seconds.values()) for run in runs),
    )


def _get_train_seconds(run: Run) -> float:
    # The manifest of a resumed run omits the epochs before the interruption; the history includes them.
    return max(run.manifest.seconds["train"], sum(entry.get("seconds", 0) for entry in run.history))


def _format_conclusion(variants: list[Variant], baseline: Variant, winner: Variant | None, split: str) -> str:
    if len(variants) == 1:
        return "There is one variant, so nothing to compare it with."
    if winner is None:
        return "These runs have no validation split, so no variant is chosen."
    metric, baseline_wins = baseline.metric, winner is baseline
    alternatives = (variant for variant in variants if variant is not baseline)
    candidate = max(alternatives, key=Variant.get_selection_score)
    difference = candidate.difference
    assert difference is not None
    margin = -difference.mean if baseline_wins else difference.mean
    if difference.verdict == NOT_SIGNIFICANT:
        verdict = f"{NOT_SIGNIFICANT} from"
    else:
        verdict = f"{BETTER if (margin > 0) == metric.higher_is_better else WORSE} than"
    winner_text = f"{winner.name}, the baseline" if baseline_wins else winner.name
    reference_text = f"the runner-up, {candidate.name}" if baseline_wins else baseline.name
    if all(variant.get_selection_score() == baseline.get_selection_score() for variant in variants):
        winner_text = f"none, as all tie. The baseline, {baseline.name}, is kept"
        reference_text = candidate.name
    margin_text = MetricFormat(metric, getattr(baseline, split).mean).format_difference(margin)
    unit = "points" if metric.is_share else f"in {metric.title}"
    return (
        f"Best on validation: {winner_text}. On {SPLIT_TITLES[split]}: {verdict} {reference_text} "
        f"({margin_text} {unit}, p = {difference.p:.2g})."
    )


def _list_caveats(variants: list[Variant], split: str) -> list[str]:
    caveats = []
    single_seed_names = [variant.name for variant in variants if getattr(variant, split).spread is None]
    if single_seed_names and len(variants) > 1:
        names = "" if len(single_seed_names) == len(variants) else f" ({'; '.join(single_seed_names)})"
        caveats.append(
            f"One seed compares runs, not methods{names}: another seed may give a different result. "
            "Sweep with --seeds 3 or more."
        )
    if split == "val":
        caveats.append("These runs have no test split. Validation scores have selection bias.")
    runs = [run for variant in variants for run in variant.runs]
    if len({run.table["data"]["fold"] for run in runs}) > 1:
        caveats.append(
            "Folds are pooled. They share training documents, and one fold's validation documents are "
            "another's test documents, so the intervals are somewhat narrow and the best score somewhat high."
        )
    if len({run.manifest.cross_validated for run in runs}) > 1:
        caveats.append("Some variants were refitted on train and validation, so they had more training data.")
    if len(hardware := sorted({run.manifest.hardware for run in runs})) > 1:
        caveats.append(f"Times come from different hardware: {'; '.join(hardware)}.")
    return caveats
