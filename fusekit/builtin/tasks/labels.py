"""Label parsing, validation and class weights, shared by `classification` and `multilabel`."""

import re
from collections import Counter
from collections.abc import Mapping

from fusekit import ConfigError, FusekitError, first_few, is_number

SEPARATOR = ";"
MIN_CALIBRATION_RECORDS = 10
MIN_NUMERIC_LABELS = 10
LITERAL_LABELS_HINT = "If every label is a class, set task.literal_labels=true."


def split_labels(cell: str) -> list[str]:
    """Split `cell` at semicolons into sorted, unique labels."""
    return sorted({part.strip() for part in cell.split(SEPARATOR)} - {""})


def compute_class_weights(option: str | Mapping[str, float], counts: Counter[str]) -> dict[str, float]:
    """Return the weight per class for the `class_weights` value `option` and the class `counts`."""
    if option == "balanced":
        return {label: counts.total() / len(counts) / count for label, count in sorted(counts.items())}
    explicit_weights = {} if isinstance(option, str) else option
    if counts and (unknown_labels := explicit_weights.keys() - counts.keys()):
        raise ConfigError(
            f'task.class_weights: "{min(unknown_labels)}" is not a class of the training split. '
            f"Its classes are {first_few(sorted(counts), 20)}."
        )
    return {label: explicit_weights.get(label, 1.0) for label in sorted(counts)}


def check_classes(counts: Counter[str]) -> None:
    """Raise `FusekitError` if the labels in `counts` appear to be regression or multilabel targets."""
    if _are_continuous_values(counts):
        raise FusekitError(
            f"the labels are {len(counts):,} different numbers ({first_few(counts)}), so they are unlikely "
            f"to be classes. To predict a number, pass --set task.kind=regression. {LITERAL_LABELS_HINT}"
        )
    joined_labels = [label for label in counts if SEPARATOR in label]
    part_counts = Counter(part for label in counts for part in split_labels(label))
    if any(all(part_counts[part] > 1 for part in split_labels(label)) for label in joined_labels):
        raise FusekitError(
            f'labels such as "{joined_labels[0]}" contain several classes. To predict several per record, '
            f"pass --set task.kind=multilabel. {LITERAL_LABELS_HINT}"
        )


def _are_continuous_values(counts: Counter[str]) -> bool:
    """Return whether the labels in `counts` are continuous values, as opposed to numeric class ids."""
    numbers = [label for label in counts if is_number(label)]
    if len(numbers) < max(MIN_NUMERIC_LABELS, 0.9 * len(counts)):
        return False
    if not all(re.fullmatch(r"\d+", label) for label in numbers):
        return len(numbers) > 2 * MIN_NUMERIC_LABELS or min(counts.values()) == 1
    if max(map(int, numbers)) <= len(numbers):
        return False
    singleton_count = sum(count == 1 for count in counts.values())
    lengths = set(map(len, numbers))
    return 4 * singleton_count > len(counts) or (len(numbers) > 4 * MIN_NUMERIC_LABELS and len(lengths) > 1)
