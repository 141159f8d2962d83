"""Single-label classification."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from fusekit import UNKNOWN_SHARE, Answer, FusekitError, Metric, State, confidence_metrics
from fusekit.builtin.tasks.labels import MIN_CALIBRATION_RECORDS, check_classes, compute_class_weights
from fusekit.builtin.tasks.vectorized import VectorizedTask

if TYPE_CHECKING:
    from torch import Tensor

TARGET_LOGIT = 8.0
SLOPE_BOUNDS = (0.3, 3.0)


class Classification(VectorizedTask):
    """Predicts one class per record, with calibrated probabilities. The metric is accuracy.

    Args:
        class_weights: `balanced` gives all classes the same total weight. `none` gives all records the same
            weight, so the model learns the training class priors. A table sets weights by class, with a
            default of 1.
        label_smoothing: The fraction of each target that is distributed uniformly over the classes.
        literal_labels: Treat every label as a class, even if the labels look like amounts or lists.
    """

    metric = Metric("accuracy", "accuracy", is_share=True)
    single_label = True

    def __init__(
        self,
        *,
        class_weights: Literal["balanced", "none"] | dict[str, PositiveFloat] = "balanced",
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        literal_labels: bool = False,
    ) -> None:
        self.class_weights, self.label_smoothing = class_weights, label_smoothing
        self.literal_labels = literal_labels

    def strata(self, labels: Sequence[str]) -> list[list[str]]:
        return [[label] for label in labels]

    def fit(self, labels: Sequence[str]) -> State:
        counts = Counter(labels)
        if len(counts) == 1:
            raise FusekitError(f"training needs two classes or more, and has only {labels[0]}. Add a class.")
        if not self.literal_labels:
            check_classes(counts)
        return {"labels": sorted(counts), "weights": compute_class_weights(self.class_weights, counts)}

    def setup(self, state: State) -> None:
        self.outputs = state["labels"]
        self._weights = state["weights"]

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """Return the output index of each label, or -1 for a label that was not seen in training."""
        indices = {label: index for index, label in enumerate(self.outputs)}
        return np.array([indices.get(label, -1) for label in labels], np.int64)

    def weights(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([self._weights.get(label, 0) for label in labels], np.float32)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets, reduction="none", label_smoothing=self.label_smoothing)

    @property
    def least_squares(self) -> bool:
        return not self.label_smoothing and type(self).loss is Classification.loss

    def linear_targets(self, labels: Sequence[str]) -> np.ndarray:
        return TARGET_LOGIT * np.eye(len(self.outputs))[self.targets(labels)]

    def calibrate(self, outputs: np.ndarray, labels: Sequence[str]) -> State:
        """Fit the temperature by cross-entropy and, if any `labels` are empty, an unknown-class gate."""
        from scipy.optimize import minimize

        class_indices, weights = self.targets(labels), self.weights(labels).astype(np.float64)
        record_count, class_count = int((class_indices >= 0).sum()), len(self.outputs)
        if record_count < MIN_CALIBRATION_RECORDS:
            return {}
        # Platt's smoothed targets keep a small, error-free sample from yielding certainty.
        targets = np.full(outputs.shape, 1 / (record_count + 2) / (class_count - 1))
        targets[np.arange(len(class_indices)), class_indices] = (record_count + 1) / (record_count + 2)
        weights /= weights.sum()
        unknown_outputs = outputs[np.array(labels) == ""]

        def build_calibration(parameters: np.ndarray) -> State:
            gate = (
                {"known_above": float(parameters[1]), "known_slope": float(parameters[2])}
                if len(unknown_outputs)
                else {}
            )
            return {"temperature": float(np.exp(parameters[0])), **gate}

        def compute_loss(parameters: np.ndarray) -> float:
            total = -weights @ (
                targets * _compute_log_probabilities(outputs, build_calibration(parameters))
            ).sum(1)
            if len(unknown_outputs):
                total += (
                    UNKNOWN_SHARE
                    * np.logaddexp(
                        0, _compute_known_logit(unknown_outputs, build_calibration(parameters))
                    ).mean()
                )
            return total

        initial_parameters = [0, np.quantile(outputs.max(1), 0.1), 1]
        bounds = [np.log([1 / 100, 20]), (None, None), SLOPE_BOUNDS]
        return build_calibration(minimize(compute_loss, initial_parameters, bounds=bounds, tol=1e-10).x)

    def _compute_answers(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        probabilities = np.exp(_compute_log_probabilities(outputs, calibration)).tolist()
        return [
            {
                "label": self.outputs[index],
                "confidence": max(row),
                "probabilities": dict(zip(self.outputs, row, strict=True)),
            }
            for index, row in zip(outputs.argmax(1).tolist(), probabilities, strict=True)
        ]

    def describe(self, answer: Answer) -> str:
        return answer["label"]

    def scores(self, answers: Sequence[Answer], labels: Sequence[str]) -> np.ndarray:
        return (np.array([answer["label"] for answer in answers]) == np.array(labels)).astype(float)

    def metrics(self, answers: Sequence[Answer], labels: Sequence[str]) -> dict[str, Any]:
        """Return per-class metrics. `confusion[i][j]` counts records of class `i` predicted as class `j`."""
        from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

        names = [*self.outputs, *sorted(set(labels) - set(self.outputs))]
        predicted_labels = [answer["label"] for answer in answers]
        precision, recall, f1, counts = precision_recall_fscore_support(
            labels, predicted_labels, labels=names, average=None, zero_division=np.nan
        )
        confidence = np.array([answer["confidence"] for answer in answers])
        return confidence_metrics(confidence, self.scores(answers, labels) > 0) | {
            "macro_f1": float(np.nanmean(f1)),
            "labels": names,
            "per_class": {
                name: {
                    "accuracy": float(recall[index]) if counts[index] else None,
                    "precision": None if np.isnan(precision[index]) else float(precision[index]),
                    "f1": float(np.nan_to_num(f1[index])),
                    "count": int(counts[index]),
                }
                for index, name in enumerate(names)
            },
            "confusion": confusion_matrix(labels, predicted_labels, labels=names).tolist(),
        }

    def log_odds(self, outputs: np.ndarray, label: str, calibration: State) -> np.ndarray:
        logits, index = outputs / calibration.get("temperature", 1.0), self.outputs.index(label)
        return logits[:, index] - np.logaddexp.reduce(np.delete(logits, index, 1), 1)

    def export(self, outputs: "Tensor", calibration: State) -> Mapping[str, "Tensor"]:
        probabilities = (outputs / calibration.get("temperature", 1.0)).softmax(1)
        if "known_above" in calibration:
            max_output = outputs.amax(1, keepdim=True)
            known_probability = (
                (max_output - calibration["known_above"]) * calibration["known_slope"]
            ).sigmoid()
            probabilities = known_probability * probabilities + (1 - known_probability) / len(self.outputs)
        return {"probabilities": probabilities}


def _compute_known_logit(outputs: np.ndarray, calibration: State) -> np.ndarray:
    """Return the logit that a record has a known class. Least squares gives others a low maximum output."""
    return (outputs.max(-1, keepdims=True) - calibration["known_above"]) * calibration["known_slope"]


def _compute_log_probabilities(outputs: np.ndarray, calibration: State) -> np.ndarray:
    """Compute the calibrated log-softmax, with the unknown-class probability distributed uniformly."""
    logits = outputs / calibration.get("temperature", 1.0)
    logits = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    if "known_above" not in calibration:
        return logits
    known = _compute_known_logit(outputs, calibration)
    # The logarithm of k * softmax + (1 - k) / classes, where k = sigmoid(known).
    return np.logaddexp(logits + known, -np.log(logits.shape[-1])) - np.logaddexp(0, known)
