from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from fusekit.builtin.tasks.multilabel import Multilabel
from fusekit.evaluation import statistics
from fusekit.evaluation.statistics import apply_holm_correction
from tests.factories import classified

SINGLETON_GROUPS = np.arange(400)
run_paired_test = partial(statistics.run_paired_test, is_proportion=True)
compute_accuracy_interval = partial(statistics.compute_mean_interval, is_proportion=True)


def simulate_accuracy(rng, seeds, seed_noise, *, gain=0.0, group_size=1):
    """Simulate 0/1 scores of two methods on 400 documents, with document and seed random effects."""
    groups, count = SINGLETON_GROUPS // group_size, 400 // group_size
    latent_scores = rng.normal(1.2, 1, count)
    logits = (
        latent_scores + rng.normal(offset, 0.4, count) + rng.normal(0, noise, (seed_count, 1))
        for offset, seed_count, noise in zip((gain, 0), seeds, seed_noise, strict=True)
    )
    return *((values[:, groups] > 0).astype(float) for values in logits), groups


def estimate_rejection_rate(trial_count, *settings, **options):
    rng = np.random.default_rng(0)
    return np.mean(
        [
            run_paired_test(*simulate_accuracy(rng, *settings, **options)).p_value < 0.05
            for _ in range(trial_count)
        ]
    )


@pytest.mark.parametrize("seeds", [1, 3])
def test_zero_seed_variance_matches_scipy_paired_t_test(seeds):
    scores, baseline, _ = simulate_accuracy(np.random.default_rng(1), (seeds, seeds), (0, 0), gain=0.2)
    expected, actual = (
        stats.ttest_rel(scores[0], baseline[0]),
        run_paired_test(scores, baseline, SINGLETON_GROUPS),
    )
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_zero_document_variance_matches_scipy_welch_test():
    scores, baseline = np.array([0.9, 0.84, 0.88]), np.array([0.8, 0.83, 0.71])
    expected = stats.ttest_ind(scores, baseline, equal_var=False)
    actual = run_paired_test(np.tile(scores[:, None], 400), np.tile(baseline[:, None], 400), SINGLETON_GROUPS)
    assert actual.p_value == pytest.approx(expected.pvalue)
    assert actual.interval == pytest.approx(tuple(expected.confidence_interval()))


def test_group_counts_as_one_document():
    scores, baseline, groups = simulate_accuracy(
        np.random.default_rng(2), (1, 1), (0, 0), gain=0.1, group_size=4
    )
    expected = stats.ttest_rel(scores[0, ::4], baseline[0, ::4]).pvalue
    assert run_paired_test(scores, baseline, groups).p_value == pytest.approx(expected)


def test_p_value_is_at_least_exact_sign_test():
    baseline = (SINGLETON_GROUPS >= 5)[None].astype(float)
    assert run_paired_test(np.ones((1, 400)), baseline, SINGLETON_GROUPS).p_value == pytest.approx(
        stats.binomtest(5, 5).pvalue
    )
    assert run_paired_test(np.ones((1, 3)), np.zeros((1, 3)), SINGLETON_GROUPS[:3]).p_value == pytest.approx(
        0.25
    )


def test_identical_scores_or_single_group_give_p_value_one():
    result = run_paired_test(np.ones((3, 400)), np.ones((3, 400)), SINGLETON_GROUPS)
    assert result.p_value == 1 and result.interval[0] < 0 < result.interval[1]
    assert run_paired_test(np.ones((3, 400)), np.zeros((3, 400)), SINGLETON_GROUPS * 0).p_value == 1


@pytest.mark.parametrize("correct_count", [0, 310, 400])
def test_single_run_interval_matches_scipy_wilson_interval(correct_count):
    expected = stats.binomtest(correct_count, 400).proportion_ci(method="wilson")
    actual = compute_accuracy_interval(
        (correct_count > SINGLETON_GROUPS)[None].astype(float), SINGLETON_GROUPS
    )
    assert actual == pytest.approx(tuple(expected), abs=3e-4)


def test_interval_covers_true_accuracy_under_seed_variance():
    rng, truth = np.random.default_rng(0), stats.norm.cdf(1.2 / (1 + 0.4**2 + 0.2**2) ** 0.5)
    bounds = [
        compute_accuracy_interval(simulate_accuracy(rng, (3, 1), (0.2, 0))[0], SINGLETON_GROUPS)
        for _ in range(1000)
    ]
    assert 0.94 <= np.mean([low < truth < high for low, high in bounds]) <= 0.99


def test_holm_correction_matches_hand_computed_values():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.6, 0.7]) == pytest.approx([0.12, 0.05, 0.12, 1, 1])
    assert apply_holm_correction([]) == []


@pytest.mark.parametrize(
    ("seeds", "seed_noise", "group_size"),
    [
        ((3, 3), (0, 0), 1),
        ((3, 3), (0.1, 0.1), 1),
        ((3, 3), (0.4, 0.4), 1),
        ((3, 3), (0.3, 0), 1),
        ((2, 2), (0.2, 0.2), 1),
        ((2, 5), (0.2, 0.2), 1),
        ((3, 3), (0.1, 0.1), 5),
    ],
)
def test_false_positive_rate_is_about_five_percent(seeds, seed_noise, group_size):
    # The upper bound is 5% plus two standard errors of this simulation.
    assert 0.01 < estimate_rejection_rate(2000, seeds, seed_noise, group_size=group_size) < 0.06


def test_five_point_difference_is_detected_with_high_power():
    assert estimate_rejection_rate(300, (3, 3), (0.05, 0.05), gain=0.33) > 0.8


def simulate_price_errors(rng, count, seeds, *, gain=1.0):
    """Simulate two methods' absolute errors on log-normal prices, with equal MAE if `gain` is 1.

    Only the first method's error is proportional to the price, so the differences are skewed.
    """
    price = rng.lognormal(-0.5, 1, count)
    seed_factors = rng.lognormal(0, 0.02, (2, seeds, 1))
    return price * rng.exponential(1, count) * seed_factors[0] / gain, rng.exponential(
        1, count
    ) * seed_factors[1]


def simulate_f1_scores(rng, count, seeds, *, gain=0.0):
    """Simulate two methods' linearized micro F1 scores, with eight labels of unequal frequency."""
    names = np.array(list("abcdefgh"))
    truth = rng.random((count, 8)) < np.geomspace(0.5, 0.03, 8)
    truth[~truth.any(1), 0] = True
    shared = 2 * truth + rng.normal(0, 0.8, truth.shape)
    labels = ["; ".join(names[row]) for row in truth]

    def simulate_method(offset):
        logits = shared + offset * truth + rng.normal(0, 0.3, truth.shape)
        runs = (logits + rng.normal(0, 0.1, truth.shape) > 1.3 for _ in range(seeds))
        return np.array(
            [Multilabel().scores([{"labels": names[row]} for row in run], labels) for run in runs]
        )

    return simulate_method(gain), simulate_method(0)


def estimate_task_rejection_rate(trial_count, simulate, count, seeds, *, is_proportion, **options):
    rng = np.random.default_rng(0)
    pairs = (simulate(rng, count, seeds, **options) for _ in range(trial_count))
    return np.mean(
        [
            run_paired_test(*pair, SINGLETON_GROUPS[:count], is_proportion=is_proportion).p_value < 0.05
            for pair in pairs
        ]
    )


def test_skewed_errors_keep_false_positive_rate_and_power():
    # The plain t-test has a false positive rate of about 8% here.
    assert (
        0.01 < estimate_task_rejection_rate(3000, simulate_price_errors, 100, 1, is_proportion=False) < 0.06
    )
    assert (
        estimate_task_rejection_rate(200, simulate_price_errors, 400, 3, is_proportion=False, gain=1.5) > 0.7
    )


def test_micro_f1_keeps_false_positive_rate_and_power():
    assert 0.01 < estimate_task_rejection_rate(600, simulate_f1_scores, 100, 1, is_proportion=True) < 0.07
    assert estimate_task_rejection_rate(30, simulate_f1_scores, 200, 1, is_proportion=True, gain=0.3) > 0.8


def test_skewed_error_interval_covers_true_mean():
    rng = np.random.default_rng(0)
    samples = (simulate_price_errors(rng, 200, 1)[0] for _ in range(2000))
    bounds = [
        statistics.compute_mean_interval(errors, SINGLETON_GROUPS[:200], is_proportion=False)
        for errors in samples
    ]
    assert 0.935 < np.mean([low < 1 < high for low, high in bounds]) < 0.98


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_result_is_invariant_to_error_unit(unit):
    scores, baseline = simulate_price_errors(np.random.default_rng(0), 400, 3, gain=1.4)
    unscaled, scaled = (
        run_paired_test(factor * scores, factor * baseline, SINGLETON_GROUPS, is_proportion=False)
        for factor in (1, unit)
    )
    assert unscaled.p_value < 0.05 and scaled.p_value == pytest.approx(unscaled.p_value)
    assert np.divide(scaled.interval, unit) == pytest.approx(unscaled.interval)


def test_classification_metrics_match_scikit_learn():
    rng, labels = np.random.default_rng(0), ["a", "b", "c", "d"]
    truth = rng.choice([*labels, "unseen"], 300).tolist()
    probabilities = rng.dirichlet([1, 2, 1, 0.001], 300)
    predicted, names = [labels[index] for index in probabilities.argmax(1)], [*labels, "unseen"]
    actual, _ = classified(truth, probabilities, labels)
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        truth, predicted, average=None, zero_division=0
    )
    assert actual["accuracy"] == pytest.approx(metrics.accuracy_score(truth, predicted))
    assert actual["macro_f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="macro"))
    assert actual["confusion"] == metrics.confusion_matrix(truth, predicted, labels=names).tolist()
    for key, expected in {"precision": precision, "accuracy": recall, "f1": f1}.items():
        assert [actual["per_class"][name][key] or 0 for name in names] == pytest.approx(expected)
    wilson_interval = stats.binomtest(round(300 * actual["accuracy"]), 300).proportion_ci(method="wilson")
    assert actual["accuracy_bounds"] == pytest.approx(tuple(wilson_interval))
