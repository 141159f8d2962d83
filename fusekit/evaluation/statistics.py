"""Confidence intervals and significance tests for scores that vary with the seed and the document sample.

A score array has shape [seeds, documents], and its mean is the metric. `groups` has shape [documents], and
is equal for correlated documents. `is_proportion` states that the metric is in [0, 1].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit

from fusekit.core.metrics import compute_wilson_interval

SIGNIFICANCE_LEVEL = 0.05
VARIANCE_BOUND_CONFIDENCE = 0.8

VarianceComponent = tuple[float, float]
"""A component of the variance of a mean, and the degrees of freedom of its estimate."""


@dataclass(frozen=True)
class PairedTestResult:
    """A mean difference, its 95% confidence interval, and its two-sided p-value."""

    mean: float
    interval: tuple[float, float]
    p_value: float


def run_paired_test(
    scores: np.ndarray, baseline_scores: np.ndarray, groups: np.ndarray, *, is_proportion: bool
) -> PairedTestResult:
    """Test the mean of `scores` against `baseline_scores` on the same documents. Seed counts may differ.

    With zero seed variance this is the paired t-test over documents. With zero document variance it is
    Welch's test over seeds, or more conservative if the seed counts differ.
    """
    differences = scores.mean(0) - baseline_scores.mean(0)
    mean, limit = float(differences.mean()), 1.0 if is_proportion else math.inf
    totals, sizes = _sum_by_group(differences, groups)
    if len(sizes) < 2:
        return PairedTestResult(mean, (-limit, limit), 1.0)
    document_variance = _estimate_document_variance(totals, sizes, heavy_tailed=not is_proportion)
    variance, dof = _combine_variances(document_variance, [scores, baseline_scores])
    # A sample with no disagreement does not prove zero variance, so one document's effect is the floor.
    score_scale = 1.0 if is_proportion else float(np.concatenate([scores, baseline_scores]).std()) or 1.0
    standard_error = max(variance**0.5, score_scale / len(differences))
    skewness = 0.0 if is_proportion else _estimate_skewness(totals, sizes, standard_error)
    low, high = _compute_t_interval(mean, standard_error, dof, skewness)
    t = mean / standard_error
    t = min(abs(t), _apply_hall_transform(t, skewness) * np.sign(mean))
    # With few discordant groups, the t distribution underestimates the exact sign test's p-value.
    sign_test_p_value = 2 * 0.5 ** int(np.count_nonzero((totals / score_scale).round(9)))
    p_value = max(2 * float(stdtr(dof, -t)), sign_test_p_value)
    return PairedTestResult(mean, (max(low, -limit), min(high, limit)), min(p_value, 1.0))


def compute_mean_interval(
    scores: np.ndarray, groups: np.ndarray, *, is_proportion: bool
) -> tuple[float, float]:
    """Return the 95% interval of `scores.mean()`: for a proportion, Wilson's at the effective sample size."""
    mean = float(scores.mean())
    totals, sizes = _sum_by_group(scores.mean(0), groups)
    if len(sizes) < 2:
        return (0.0, 1.0) if is_proportion else (-math.inf, math.inf)
    variance, dof = _combine_variances(_estimate_document_variance(totals, sizes), [scores])
    if not is_proportion:
        low = high = mean
        if standard_error := variance**0.5:
            skewness = _estimate_skewness(totals, sizes, standard_error)
            low, high = _compute_t_interval(mean, standard_error, dof, skewness)
        return max(low, 0.0) if scores.min() >= 0 else low, high
    effective_size = mean * (1 - mean) / variance if variance and 0 < mean < 1 else len(sizes)
    if np.isin(scores, (0, 1)).all():
        effective_size = min(effective_size, len(groups))
    critical_value = float(stdtrit(dof, 1 - SIGNIFICANCE_LEVEL / 2))
    low, high = compute_wilson_interval(mean * effective_size, effective_size, critical_value)
    return low, high


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by the Holm-Bonferroni method, which controls the family-wise error rate."""
    order = np.argsort(p_values)
    corrected = np.empty(len(order))
    corrected[order] = np.maximum.accumulate(np.take(p_values, order) * np.arange(len(order), 0, -1))
    return np.minimum(corrected, 1).tolist()


def _sum_by_group(values: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `values` and the size of every distinct group."""
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.bincount(group_indices, values), sizes


def _compute_residuals(totals: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the influence of every group on the overall mean."""
    return (totals - sizes * totals.sum() / sizes.sum()) / sizes.sum()


def _estimate_document_variance(
    totals: np.ndarray, sizes: np.ndarray, *, heavy_tailed: bool = False
) -> VarianceComponent:
    """Estimate the cluster-robust variance of the mean, with the Bell-McCaffrey correction."""
    fractions = sizes / sizes.sum()
    terms = _compute_residuals(totals, sizes) ** 2 / (1 - fractions)
    # Unequal group sizes reduce the effective number of groups.
    dof = 1 / float((fractions**2).sum()) - 1
    if heavy_tailed and terms.any():
        # So do unbounded scores, if a few groups dominate the variance.
        dof = min(dof, 1 / float(((terms / terms.sum()) ** 2).sum()))
    return float(terms.sum()), max(dof, 1)


def _estimate_seed_variance(scores: np.ndarray) -> VarianceComponent:
    seed_count = len(scores)
    return (float(scores.mean(1).var(ddof=1)) / seed_count, seed_count - 1) if seed_count > 1 else (0.0, 1)


def _combine_variances(document_variance: VarianceComponent, arrays: list[np.ndarray]) -> VarianceComponent:
    """Add the seed variances of `arrays` to `document_variance`, with Satterthwaite's degrees of freedom."""
    variances, dofs = np.array([document_variance, *map(_estimate_seed_variance, arrays)]).T
    if variances.sum() < 1e-30:
        return 0.0, float(dofs[0])
    # Few seeds often underestimate their variance, which gives the plain formula a false positive rate of up
    # to 13% with two seeds. Weighting the components by their upper confidence bounds corrects that.
    bounds = variances * dofs / chdtri(dofs, VARIANCE_BOUND_CONFIDENCE)
    return float(variances.sum()), float(bounds.sum() ** 2 / (bounds**2 / dofs).sum())


def _estimate_skewness(totals: np.ndarray, sizes: np.ndarray, standard_error: float) -> float:
    return float(((_compute_residuals(totals, sizes) / standard_error) ** 3).sum())


def _apply_hall_transform(t: float, skewness: float) -> float:
    """Remove the effect of `skewness` from the statistic `t` by Hall's transformation (1992)."""
    return t + skewness * t**2 / 3 + skewness**2 * t**3 / 27 + skewness / 6


def _invert_hall_transform(t: float, skewness: float) -> float:
    root = float(np.cbrt(1 + skewness * (t - skewness / 6)))
    return 3 * (t - skewness / 6) / (root**2 + root + 1)


def _compute_t_interval(
    mean: float, standard_error: float, dof: float, skewness: float
) -> tuple[float, float]:
    """Return the 95% t interval, widened towards the heavy tail, which most samples underrepresent."""
    t = float(stdtrit(dof, 1 - SIGNIFICANCE_LEVEL / 2))
    upper_t = max(t, _invert_hall_transform(t, skewness))
    lower_t = min(-t, _invert_hall_transform(-t, skewness))
    return mean - standard_error * upper_t, mean - standard_error * lower_t
