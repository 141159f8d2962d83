"""The arguments of `train` for the labels of a review. Refitting and finalisation both use them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fusekit.apps.review.documents import ReviewSnapshot
from fusekit.apps.sort.naming import fold_name
from fusekit.core.config.schema import DataSection

UNLIMITED_FEW_SHOT_COUNT = 10**6
"""As `data.few`, it replaces the test split with cross-validation for any number of labels."""
MIN_UNLABELLED_PER_LABEL = 4
"""Pseudo-labelling requires this many unlabelled documents per labelled document.

Below that ratio, the unlabelled documents are mostly hard cases, and their pseudo-labels are often wrong.
"""


class TrainingJob(NamedTuple):
    """The `data` and `overrides` arguments of `train`."""

    data: Path | None
    overrides: dict[str, Any]


def create_training_job(
    snapshot: ReviewSnapshot,
    unusable_ids: Collection[str],
    settings: DataSection,
    *,
    supports_unlabelled: bool,
    use_class_names: bool,
) -> TrainingJob:
    """Choose the labelled data, the unlabelled data and the zero-shot classes for `snapshot`.

    Args:
        unusable_ids: The ids of the blank and unreadable documents.
        settings: The `data` section of the config.
        supports_unlabelled: The config's solver accepts `data.unlabelled`.
        use_class_names: Classes without examples are learned by zero-shot classification.
    """
    documents, labels = snapshot.documents.values(), snapshot.reviewed_labels
    unlabelled = [
        document for document in documents if not (document.is_reviewed or document.id in unusable_ids)
    ]
    directories = {snapshot.root if document.filed else snapshot.inbox for document in unlabelled}
    paths = (sorted(map(str, directories)) if supports_unlabelled else []) or list(settings.unlabelled)
    names = (snapshot.classes if use_class_names else settings.classes) if paths else []
    zero_shot_classes = {snapshot.class_renames.get(name, name) for name in names} - labels
    label_count = sum(document.is_reviewed and document.is_from_inbox for document in documents)
    if not zero_shot_classes and len(unlabelled) < MIN_UNLABELLED_PER_LABEL * label_count:
        paths = [
            path
            for path in settings.unlabelled
            if Path(path).resolve() not in (snapshot.inbox, snapshot.root)
        ]
    overrides = {
        "data.few": UNLIMITED_FEW_SHOT_COUNT,
        "data.skip_unreadable": True,
        "data.classes": sorted(zero_shot_classes),
        "data.unlabelled": paths,
    }
    return TrainingJob(snapshot.root if labels else None, overrides)


def find_missing_classes(
    actual: Iterable[str], expected: Sequence[str], renames: Mapping[str, str]
) -> list[str]:
    """Return the `expected` classes that are not in `actual`, ignoring case and applying `renames`."""
    actual_keys = {fold_name(renames.get(label, label)) for label in actual}
    return [label for label in expected if fold_name(renames.get(label, label)) not in actual_keys]
