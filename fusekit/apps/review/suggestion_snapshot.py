"""Derives the page's groups, suggested labels and quality estimate from a model's predictions."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from fusekit.apps.review.active_learning import cluster_documents
from fusekit.apps.review.documents import ReviewSnapshot
from fusekit.apps.review.quality import estimate_quality, iter_sample_order
from fusekit.core.interfaces.tasks import Answer

MAX_GROUPED_DOCUMENTS = 1500
MIN_MISLABEL_CONFIDENCE = 0.7
"""A label is flagged if the held-out probability of another class is at least this."""
MIN_MISLABEL_CLASS_SIZE = 3
"""Held-out predictions for a smaller class are too noisy to flag a label."""


class LabelSuggestion(NamedTuple):
    label: str
    confidence: float


class ReviewPredictions(NamedTuple):
    """A model's output for the documents of a review.

    Attributes:
        answers: By document id. Those of labelled documents are out-of-fold, except for `trained_ids`.
        threshold: The model's abstention threshold.
        trained_ids: The documents that are in the model's training data.
        is_probe: The model is a frozen-encoder substitute for the one that would be saved.
    """

    answers: dict[str, Answer]
    threshold: float
    trained_ids: frozenset[str] = frozenset()
    is_probe: bool = False


@dataclass(frozen=True)
class SuggestionSnapshot:
    """The result of one refit, by document id. It may lag behind the sorted directory.

    Attributes:
        groups: Clusters of unreviewed documents, in descending order of total uncertainty.
        suspect_labels: The labels that are probably wrong, in descending order of the model's confidence.
        quality: The result of `estimate_quality` on the random sample.
        is_probe: See `ReviewPredictions`. A probe has no `quality`.
    """

    groups: list[list[str]] = field(default_factory=list)
    suggestions: dict[str, LabelSuggestion] = field(default_factory=dict)
    suspect_labels: dict[str, str] = field(default_factory=dict)
    quality: dict[str, Any] | None = None
    is_probe: bool = False


def build_suggestions(
    snapshot: ReviewSnapshot,
    embeddings: Mapping[str, np.ndarray],
    predictions: ReviewPredictions | None,
    unusable_ids: Collection[str],
    pretrained_classes: Collection[str],
) -> SuggestionSnapshot:
    """Cluster the unreviewed documents and, with `predictions`, evaluate the reviewed ones.

    Args:
        unusable_ids: Blank and unreadable documents, which get no suggestion.
        pretrained_classes: The classes of the run that the review started from.
    """
    documents, answers = snapshot.documents, predictions.answers if predictions else embeddings
    ids = [
        key for key in embeddings if key in answers and key in documents and not documents[key].is_reviewed
    ]
    ids = ids[:MAX_GROUPED_DOCUMENTS]
    probabilities = None
    if predictions:
        probabilities = np.array([list(predictions.answers[key]["probabilities"].values()) for key in ids])
    clusters = cluster_documents(np.array([embeddings[key] for key in ids]), probabilities)
    groups = [[ids[index] for index in cluster] for cluster in clusters]
    if not predictions:
        return SuggestionSnapshot(groups)
    suggestions = {
        key: LabelSuggestion(
            snapshot.class_renames.get(answer["label"]) or answer["label"], answer["confidence"]
        )
        for key, answer in predictions.answers.items()
        if key not in unusable_ids
    }
    ordered = iter_sample_order(documents.values(), {*unusable_ids, *predictions.trained_ids})
    sample = takewhile(lambda document: document.is_reviewed and document.id in suggestions, ordered)
    outcomes = [
        (suggestions[document.id].confidence, suggestions[document.id].label == document.label)
        for document in sample
    ]
    quality = None if predictions.is_probe else estimate_quality(outcomes, predictions.threshold)
    suspect_labels = _find_suspect_labels(snapshot, suggestions, pretrained_classes)
    return SuggestionSnapshot(groups, suggestions, suspect_labels, quality, predictions.is_probe)


def _find_suspect_labels(
    snapshot: ReviewSnapshot, suggestions: Mapping[str, LabelSuggestion], pretrained_classes: Collection[str]
) -> dict[str, str]:
    labels = {key: document.decision for key, document in snapshot.documents.items() if document.decision}
    class_sizes = Counter(labels.values())
    suspects = [
        (key, label)
        for key, label in labels.items()
        if (label in pretrained_classes or class_sizes[label] >= MIN_MISLABEL_CLASS_SIZE)
        and key in suggestions
        and suggestions[key].label != label
        and suggestions[key].confidence >= MIN_MISLABEL_CONFIDENCE
    ]
    return dict(sorted(suspects, key=lambda suspect: -suggestions[suspect[0]].confidence))
