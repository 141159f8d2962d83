"""Multilabel classification."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from fusekit import Answer, FusekitError, Metric, State, is_missing
from fusekit.builtin.tasks.labels import MIN_CALIBRATION_RECORDS, compute_class_weights, split_labels
from fusekit.builtin.tasks.vectorized import VectorizedTask

if TYPE_CHECKING:
    from torch import Tensor

MAX_ABSTENTION_RATE = 0.02
LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,][^,]*)""")
INDICATOR = re.compile(r"[01]+(?:\.0*)?|true|false", re.IGNORECASE)
# These also occur inside single labels, such as "science fiction".
WEAK_SEPARATOR = re.compile(r"( and |\s*[+&\\、，；]\s*|\s+-\s+|[\s_-])")


class Multilabel(VectorizedTask):
    """Predicts one or more labels per record, from cells such as `Comedy; Drama`. The metric is micro F1.

    The probabilities and the decision threshold are calibrated on held-out predictions. The most probable
    label is always returned.

    Args:
        class_weights: The weight of each label's positive examples. `balanced` favours rare labels. A table
            sets weights by label, with a default of 1.
        label_smoothing: The fraction by which each target is moved towards 0.5.
        literal_labels: Split cells at semicolons only, even if they look like 0/1 vectors or other lists.
    """

    metric = Metric("micro_f1", "micro F1", is_share=True)

    def __init__(
        self,
        *,
        class_weights: Literal["balanced", "none"] | dict[str, PositiveFloat] = "none",
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        literal_labels: bool = False,
    ) -> None:
        self.class_weights, self.label_smoothing = class_weights, label_smoothing
        self.literal_labels = literal_labels

    def read(self, labels: Sequence[str]) -> list[str | None]:
        labels = list(map(_parse_list_literal, labels))
        spellings: dict[str, str] = {}
        for name in (name for cell in dict.fromkeys(labels) for name in split_labels(cell)):
            if (first := spellings.setdefault(name.casefold(), name)) != name:
                raise FusekitError(
                    f'the labels "{name}" and "{first}" differ only in case. Use one spelling.'
                )
        if not self.literal_labels:
            _reject_indicator_vectors(labels)
            _reject_other_separators(set(spellings.values()), has_lists=any(";" in cell for cell in labels))
        return ["; ".join(split_labels(cell)) or None for cell in labels]

    def join(self, labels: Sequence[str]) -> str:
        return "; ".join(split_labels(";".join(labels)))

    def strata(self, labels: Sequence[str]) -> list[list[str]]:
        return list(map(split_labels, labels))

    def fit(self, labels: Sequence[str]) -> State:
        counts = Counter(name for cell in labels for name in split_labels(cell))
        names = sorted(counts)
        if len(names) == 1:
            raise FusekitError(f"training needs two labels or more, and has only {names[0]}. Add a label.")
        return {"labels": names, "weights": compute_class_weights(self.class_weights, counts)}

    def setup(self, state: State) -> None:
        self.outputs = state["labels"]
        self._weights = [state["weights"][name] for name in self.outputs]

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return _encode_multi_hot(self.strata(labels), self.outputs).astype(np.float32)

    def loss(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        smoothed = targets * (1 - self.label_smoothing) + self.label_smoothing / 2
        weights = outputs.new_tensor(self._weights)
        losses = binary_cross_entropy_with_logits(outputs, smoothed, reduction="none", pos_weight=weights)
        return losses.sum(1)

    @property
    def least_squares(self) -> bool:
        return not self.label_smoothing and type(self).loss is Multilabel.loss

    def linear_targets(self, labels: Sequence[str]) -> np.ndarray:
        """Return targets of -2 and 2, the linearization of the logit around a probability of 0.5."""
        return 4 * self.targets(labels) - 2

    def calibrate(self, outputs: np.ndarray, labels: Sequence[str]) -> State:
        """Fit a shared scale and per-label offsets, then the threshold that maximizes micro F1."""
        from scipy.optimize import minimize
        from sklearn.metrics import precision_recall_curve

        if len(labels) < MIN_CALIBRATION_RECORDS:
            return {}
        targets = self.targets(labels)
        # Smoothed targets keep a small, error-free sample from yielding certainty.
        smoothed_targets = np.clip(targets, 1 / (targets.size + 2), 1 - 1 / (targets.size + 2))

        def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            # An L2 penalty shrinks per-label offsets to the shared offset, as rare labels have little data.
            scale, shared_offset, label_offsets = parameters[0], parameters[1], parameters[2:]
            logits = scale * outputs + shared_offset + label_offsets
            errors = _apply_sigmoid(logits) - smoothed_targets
            total = (
                np.logaddexp(0, logits) - smoothed_targets * logits
            ).sum() + label_offsets @ label_offsets / 2
            return total, np.array([(errors * outputs).sum(), errors.sum(), *(errors.sum(0) + label_offsets)])

        initial_parameters = np.array([1.0, 0.0, *np.zeros(len(self.outputs))])
        # A positive scale keeps noise from inverting the ranking of a weak model.
        bounds = [(0.01, None), *[(None, None)] * (len(initial_parameters) - 1)]
        scale, shared_offset, *label_offsets = minimize(
            compute_loss_and_gradient, initial_parameters, jac=True, method="L-BFGS-B", bounds=bounds
        ).x
        offsets = shared_offset + np.array(label_offsets)
        probabilities = _apply_sigmoid(scale * outputs + offsets)
        min_probability = np.quantile(probabilities.max(1), MAX_ABSTENTION_RATE, method="lower")
        # The most probable label is returned at any threshold.
        probabilities[np.arange(len(labels)), probabilities.argmax(1)] = 1
        precision, recall, thresholds = precision_recall_curve(targets.ravel(), probabilities.ravel())
        best_index = int((precision * recall / np.maximum(precision + recall, 1e-12))[:-1].argmax())
        threshold = (thresholds[best_index] + thresholds[max(best_index - 1, 0)]) / 2
        return {
            "scale": float(scale),
            "offsets": offsets.tolist(),
            "threshold": float(threshold),
            "min_probability": float(min(min_probability, threshold, 0.5)),
        }

    def _compute_answers(self, outputs: np.ndarray, calibration: State) -> list[Answer]:
        probabilities = _apply_sigmoid(_compute_logits(outputs, calibration))
        thresholds = np.minimum(calibration.get("threshold", 0.5), probabilities.max(1, keepdims=True))
        label_counts = (probabilities >= thresholds).sum(1).tolist()
        rankings = np.argsort(-probabilities, kind="stable").tolist()
        return [
            {
                "labels": [self.outputs[index] for index in ranking[:label_count]],
                "probabilities": dict(zip(self.outputs, row, strict=True)),
            }
            for row, ranking, label_count in zip(probabilities.tolist(), rankings, label_counts, strict=True)
        ]

    def get_abstention_reason(self, answer: Answer, calibration: State) -> str | None:
        is_unlikely = max(answer["probabilities"].values()) < calibration.get("min_probability", 0)
        return "no label is likely" if is_unlikely else None

    def describe(self, answer: Answer) -> str:
        return "; ".join(answer["labels"])

    def scores(self, answers: Sequence[Answer], labels: Sequence[str]) -> np.ndarray:
        """Return micro F1 plus each record's first-order influence on it, so that the mean is micro F1."""
        pairs = [
            (set(answer["labels"]), set(expected))
            for answer, expected in zip(answers, self.strata(labels), strict=True)
        ]
        numerators = np.array([2 * len(predicted & expected) for predicted, expected in pairs])
        denominators = np.array([len(predicted) + len(expected) for predicted, expected in pairs])
        f1 = numerators.sum() / denominators.sum()
        return f1 + (numerators - f1 * denominators) / denominators.mean()

    def metrics(self, answers: Sequence[Answer], labels: Sequence[str]) -> dict[str, Any]:
        from sklearn.metrics import precision_recall_fscore_support

        expected = self.strata(labels)
        names = [
            *self.outputs,
            *sorted({name for record_labels in expected for name in record_labels} - set(self.outputs)),
        ]
        predicted = _encode_multi_hot([answer["labels"] for answer in answers], names)
        precision, recall, f1, counts = precision_recall_fscore_support(
            _encode_multi_hot(expected, names), predicted, average=None, zero_division=np.nan
        )
        rows = [{"recall": r, "precision": p, "f1": f} for r, p, f in zip(recall, precision, f1, strict=True)]
        return {
            "macro_f1": float(np.nanmean(f1)),
            "per_class": {
                name: {key: None if np.isnan(value) else float(value) for key, value in row.items()}
                | {"count": int(count)}
                for name, row, count in zip(names, rows, counts, strict=True)
            },
        }

    def log_odds(self, outputs: np.ndarray, label: str, calibration: State) -> np.ndarray:
        return _compute_logits(outputs, calibration)[:, self.outputs.index(label)]

    def export(self, outputs: "Tensor", calibration: State) -> Mapping[str, "Tensor"]:
        offsets = outputs.new_tensor(calibration.get("offsets", 0.0))
        return {"probabilities": (calibration.get("scale", 1.0) * outputs + offsets).sigmoid()}


def _parse_list_literal(cell: str) -> str:
    """Convert a list saved to CSV, such as `['Comedy', 'Drama']`, to `Comedy; Drama`."""
    # Tuples and sets are saved likewise, but "(other)" is a label.
    if not re.fullmatch(r"""\[[^\[\]]*\]|[({]['"\d].*[,'"].*[)}]|\((?:True|False),.*\)""", cell):
        return cell
    return "; ".join("".join(item) for item in LIST_ITEM.findall(cell[1:-1]))


def _reject_indicator_vectors(cells: Sequence[str]) -> None:
    """Raise `FusekitError` if `cells` are multi-hot vectors, which would yield the labels `0` and `1`."""
    rows = {cell: re.findall(r"[^\s,;|]+", cell) for cell in cells if not is_missing(cell)}
    if not all(INDICATOR.fullmatch(item) for row in rows.values() for item in row):
        return
    # Lists of the class ids 0 and 1 differ in length, and repeat no id.
    has_fixed_length = len({len(row) for row in rows.values()}) == 1
    for cell, row in rows.items():
        if len(set(row)) < len(row) or (has_fixed_length and re.fullmatch(r"[01]{2,}|.+[\s,;|].+", cell)):
            raise FusekitError(
                f'the label "{cell[:60]}" is a 0/1 vector (multi-hot encoding), which names no labels. '
                'Write the names of the labels that apply, separated by semicolons: "billing; account".'
            )


def _reject_other_separators(names: set[str], *, has_lists: bool) -> None:
    for name, separator in _find_joined_labels(names, has_lists=has_lists):
        raise FusekitError(
            f'"{name}" looks like several labels, with "{separator}" as the separator. Separate them with '
            "semicolons. If it is one label, set task.literal_labels=true."
        )


def _find_joined_labels(names: set[str], *, has_lists: bool) -> Iterator[tuple[str, str]]:
    """Yield each name that is probably several labels, with its separator.

    `Comedy, Drama` is two labels if its parts occur elsewhere, whereas `Books, used` alone may be one.
    """
    for separator in ",|" if has_lists else ",|/":
        parts = {name: {part.strip() for part in name.split(separator)} for name in sorted(names)}
        counts = Counter(part for name_parts in parts.values() for part in name_parts)
        for name, name_parts in parts.items():
            # If other cells use semicolons, only a name composed of other labels is suspect.
            is_list = name_parts <= names if has_lists else any(counts[part] > 1 for part in name_parts)
            if len(name_parts) > 1 and is_list:
                yield name, separator
    if has_lists:
        return
    tokenized = {name: WEAK_SEPARATOR.split(name) for name in sorted(names)}
    counts = Counter(word for tokens in tokenized.values() for word in set(tokens[::2]))
    for name, tokens in tokenized.items():
        for index in range(1, len(tokens), 2):
            sides = {"".join(tokens[:index]), "".join(tokens[index + 1 :])}
            if sides <= names or all(counts[word] > 1 for word in tokens[::2]):
                yield name, tokens[index]


def _encode_multi_hot(rows: Sequence[Sequence[str]], names: Sequence[str]) -> np.ndarray:
    """Encode `rows` of labels as a boolean array of shape [rows, names]."""
    return np.array([[name in row for name in names] for row in map(set, rows)], bool).reshape(-1, len(names))


def _compute_logits(outputs: np.ndarray, calibration: State) -> np.ndarray:
    return calibration.get("scale", 1.0) * outputs + calibration.get("offsets", 0.0)


def _apply_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
