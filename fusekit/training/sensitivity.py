"""Measures the sensitivity of a model's answers to every column and branch, by permutation."""

from collections import defaultdict
from functools import cache, cached_property
from statistics import NormalDist

import numpy as np

from fusekit.core.fitting import thin
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.columns import find_anomalies, get_column_preparation
from fusekit.inference.postprocessing import Postprocessor, format_branch_subset
from fusekit.models.tokens import get_pooled_width
from fusekit.training.feature_store import FeatureStore
from fusekit.training.scoring import SampleScores

MAX_PERMUTED_ROWS, MAX_HELD_OUT_ROWS = 256, 2000
MIN_ANOMALOUS_ROWS = 10
VALUE_TOLERANCE = 0.5
"""In residual standard deviations. An extra error of this size cuts a 90% interval's coverage to 86%."""
PROBABILITY_TOLERANCE = 0.2
NOISE_MARGIN = 4
"""A fit to `n` rows gives a noise column of `width` slots about `width / n` of the residual variance.
Only variance beyond that of a column this much wider counts."""


class PermutationTest:
    """Compares responses on a sample of training rows before and after shuffling some slots among them.

    A response is the calibrated probabilities if the task gives any, and otherwise the head's outputs.
    """

    def __init__(self, model: TorchNetwork, postprocessor: Postprocessor, features: FeatureStore) -> None:
        self.model, self.postprocessor, self.features = model, postprocessor, features
        rows = features.get_rows("train", "val")
        self.row_count, self.rows = len(rows), np.random.default_rng(0).permutation(rows)[:MAX_PERMUTED_ROWS]
        self.present = features.get_presence_masks(self.rows)
        self.has_probabilities = "probabilities" in postprocessor.compute_answer(
            np.zeros(len(postprocessor.task.outputs)), ""
        )

    @cached_property
    def encodings(self) -> dict[str, np.ndarray]:
        self.model.eval()
        return {name: self.features.get_encodings(name, self.rows) for name in self.model.branches}

    @cached_property
    def responses(self) -> np.ndarray:
        """The unpermuted responses, of shape [rows, outputs]."""
        return self._compute_responses(self.encodings)

    @property
    def total_variance(self) -> float:
        return float(np.square(self.responses - self.responses.mean(0)).max(1).mean())

    def measure_variance(self, name: str, start: int = 0, stop: int | None = None) -> float:
        """Return the response variance that is due to the slots `start:stop` of the branch `name`."""
        if len(rows := np.flatnonzero(self.present[name])) < 2:
            return 0.0
        shuffled = self.encodings[name].copy()
        shuffled[rows, start:stop] = shuffled[np.roll(rows, 1), start:stop]
        changes = self._compute_responses(self.encodings | {name: shuffled}) - self.responses
        return float(np.square(changes[rows]).max(1).mean() / 2)

    def _compute_responses(self, encodings: dict[str, np.ndarray]) -> np.ndarray:
        outputs = self.model.score_encodings(encodings, self.present).outputs.astype(np.float64)
        if not self.has_probabilities:
            return outputs
        answers = self.postprocessor.compute_answers(outputs, format_branch_subset(self.model.branches))
        return np.array([list(answer["probabilities"].values()) for answer in answers])


def fit_sensitivities(
    test: PermutationTest, held_out: SampleScores | None
) -> dict[str, dict[str, dict[str, float]]]:
    """Compute `OutOfDistributionDetector.sensitivities`. Columns with no measurable effect are omitted."""
    sensitivities: dict[str, dict[str, dict[str, float]]] = {}
    measure_variance = cache(test.measure_variance)
    for name, branch in test.model.branches.items():
        if not (test.row_count and (preparation := get_column_preparation(branch))):
            continue
        residuals = _compute_residuals(test, held_out)
        if test.has_probabilities:
            noise = float((test.responses * (1 - test.responses)).max(1).mean())
            tolerance = PROBABILITY_TOLERANCE
        else:
            # From a quantile, as the interval is, so that a few outliers do not set it.
            errors = np.abs(test.responses - test.responses.mean(0)) if residuals is None else residuals
            noise = max(float(np.quantile(errors, 0.9)) / NormalDist().inv_cdf(0.95), 1e-6) ** 2
            tolerance = VALUE_TOLERANCE * noise**0.5
        observed = _observe_excess_variances(test, name, held_out, residuals, noise) if held_out else {}
        offset = branch.width - get_pooled_width(branch.encoder)
        for (column, kind), (start, stop) in preparation.get_spans().items():
            variance = measure_variance(name, offset + start, offset + stop)
            variance -= noise * (stop - start + NOISE_MARGIN) / test.row_count
            if (variance := min(variance, observed.get((column, kind), np.inf))) > 0:
                sensitivities.setdefault(name, {}).setdefault(column, {})[kind] = variance**0.5 / tolerance
    return sensitivities


def _compute_residuals(test: PermutationTest, held_out: SampleScores | None) -> np.ndarray | None:
    """Return [records] of absolute held-out errors, if the task's outputs estimate its targets directly."""
    if held_out is None or test.has_probabilities:
        return None
    outputs = next(iter(held_out.outputs.values()))
    targets = test.postprocessor.task.targets(test.features.get_labels(held_out.sample_indices))
    return np.abs(targets - outputs).max(1) if targets.shape == outputs.shape else None


def _observe_excess_variances(
    test: PermutationTest, name: str, held_out: SampleScores, residuals: np.ndarray | None, noise: float
) -> dict[tuple[str, str], float]:
    """Return the held-out error variance beyond `noise` of every frequent kind of empty or unknown cell.

    The model has been fitted on such cells, as when an empty `garage_area` means no garage. Probabilities
    already account for that, whereas an interval has one width for all records.
    """
    indices = defaultdict(list)
    for index in thin(np.flatnonzero(held_out.present[name]).tolist(), MAX_HELD_OUT_ROWS):
        record = test.features.samples[held_out.sample_indices[index]].record
        for column, kind, *_ in find_anomalies(test.model.branches[name], record):
            indices[column, kind].append(index)
    variances = {}
    for key, anomalous in indices.items():
        if key[1] != "range" and len(anomalous) >= MIN_ANOMALOUS_ROWS:
            squares = (
                np.zeros(1) if residuals is None else np.square(residuals[anomalous]).clip(max=16 * noise)
            )
            standard_error = noise * (2 / len(anomalous)) ** 0.5
            variances[key] = float(squares.mean()) - noise - standard_error
    return variances
