"""Serialises the state of a review for the page. Every view is a list of groups of documents."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice, takewhile
from typing import Any, Literal

from fusekit.apps.review import quality
from fusekit.apps.review.cuts import iter_uncertain_cuts
from fusekit.apps.review.documents import ReviewDocument
from fusekit.apps.review.session import ReviewSession
from fusekit.apps.review.suggestion_snapshot import LabelSuggestion

ViewName = Literal["groups", "sample", "doubted", "cuts", "class", "aside"]
JsonObject = dict[str, Any]

MAX_GROUP_SIZE = 12
MIN_CONFIRMATIONS = 2


class ReviewView:
    """A read-only copy of a session's state, for one response."""

    def __init__(self, session: ReviewSession) -> None:
        self.session, self.version, self.snapshot = session, session.version, session.snapshot
        worker, self.documents = session.worker, self.snapshot.documents
        self.is_busy, self.model_output, self.errors = (
            worker.is_busy,
            worker.suggestions,
            worker.errors.copy(),
        )
        self.pending = {
            key: document
            for key, document in self.documents.items()
            if not document.is_reviewed and key not in self.errors
        }
        self.sample_order = list(
            quality.iter_sample_order(self.documents.values(), worker.get_unusable_ids())
        )
        self.cuts = list(iter_uncertain_cuts(self.documents.values()))
        self.suspects = [
            document
            for key, label in self.model_output.suspect_labels.items()
            if (document := self.documents.get(key))
            and document.decision == label
            and not _is_confirmed(document)
        ]

    def serialize_state(
        self, view: ViewName, label: str | None, limit: int, pinned_ids: Sequence[str]
    ) -> JsonObject:
        """Return the totals and the first `limit` groups of `view`.

        Args:
            label: The class that the view "class" lists.
            pinned_ids: Documents that the client displays. Those still in `view` are returned as `held`.
        """
        groups = list(islice(self._iter_groups(view, label), limit + 1))
        pinned = (self.documents[key] for key in pinned_ids if key in self.documents)
        return {
            "version": self.version,
            "groups": groups[:limit],
            "more": len(groups) > limit,
            "held": {
                document.id: self._serialize_document(document)
                for document in pinned
                if self._is_in_view(document, view, label)
            },
            "pile": str(self.snapshot.inbox),
            "to": str(self.snapshot.root),
            "move": self.session.options.move,
            "counts": self._count_documents(),
            "classes": self._serialize_classes(),
            "quality": self.model_output.quality,
            "is_probe": self.model_output.is_probe,
            "behind": self.is_busy,
            "failure": self.session.worker.failure,
            "last": self._serialize_last_action(),
            "finishing": self.session.finalization_status,
        }

    def _count_documents(self) -> dict[str, int]:
        documents, infos = self.documents.values(), self.session.worker.infos
        return {
            "total": len(documents),
            "read": sum(key in infos or key in self.errors for key in self.documents),
            "decided": sum(document.is_reviewed for document in documents),
            "filed": sum(bool(document.label) and not document.is_reviewed for document in documents),
            "groups": len(self.pending),
            "sample": len(list(takewhile(lambda document: document.is_reviewed, self.sample_order))),
            "to_check": sum(
                not document.is_reviewed for document in self.sample_order[: quality.MIN_SAMPLE_SIZE]
            ),
            "drawn": len(self.sample_order),
            "fewest": quality.MIN_SAMPLE_SIZE,
            "doubted": len(self.suspects),
            "cuts": len(self.cuts),
            "aside": sum(self._is_in_view(document, "aside", None) for document in documents),
        }

    def _serialize_classes(self) -> list[JsonObject]:
        counts = Counter((document.label, document.is_reviewed) for document in self.documents.values())
        return [
            {"name": name, "person": counts[name, True], "model": counts[name, False]}
            for name in self.snapshot.classes
        ]

    def _serialize_last_action(self) -> JsonObject | None:
        if not (action := self.snapshot.last_action):
            return None
        entries = (document.entry for document in self.documents.values())
        labels = [entry.label for entry in entries if entry and entry.action == action.id]
        return {
            "id": action.id,
            "kind": action.kind,
            "count": len(labels),
            "label": next(iter([*action.renamed.values(), *action.classes.values(), *labels]), None),
            "old": next(iter(action.renamed), None),
        }

    def _is_in_view(self, document: ReviewDocument, view: ViewName, label: str | None) -> bool:
        if view == "class":
            return document.label == label
        if view == "aside":
            return document.decision == "" or document.id in self.errors
        if view == "doubted":
            return document in self.suspects
        return document.id in self.pending

    def _iter_groups(self, view: ViewName, label: str | None) -> Iterator[JsonObject]:
        if view == "groups":
            yield from self._iter_clusters()
        elif view == "sample":
            # A suggestion would bias the user's label, and therefore the quality estimate.
            unreviewed = (document for document in self.sample_order if not document.is_reviewed)
            yield from (self._serialize_group("drawn", [document]) for document in unreviewed)
        elif view == "cuts":
            yield from (
                self._serialize_group("cut", cut.documents) | {"pages": cut.pages} for cut in self.cuts
            )
        elif view == "doubted":
            for document in self.suspects:
                yield self._serialize_group("doubted", [document], self._suggest_label([document]))
        else:
            matches = [
                document for document in self.documents.values() if self._is_in_view(document, view, label)
            ]
            predicted = sorted(
                (document for document in matches if not document.is_reviewed), key=_get_logged_confidence
            )
            yield from self._iter_batches("failed" if view == "aside" else "filed", predicted, label)
            yield from self._iter_batches(
                "placed", [document for document in matches if document.is_reviewed], None
            )

    def _iter_clusters(self) -> Iterator[JsonObject]:
        """Yield the model's clusters, then the unclustered documents grouped by their logged prediction."""
        unclustered = dict(self.pending)
        for ids in self.model_output.groups:
            if documents := [unclustered.pop(key) for key in ids if key in unclustered]:
                yield self._serialize_group("alike", documents, self._suggest_label(documents))
        by_prediction = defaultdict(list)
        for document in sorted(unclustered.values(), key=lambda document: document.label is not None):
            label = document.label or (document.entry.guess if document.entry else None)
            by_prediction[label and self.snapshot.class_renames.get(label, label), document.label].append(
                document
            )
        for (label, _), documents in by_prediction.items():
            yield from self._iter_batches("sorted" if label else "unread", documents, label)

    def _suggest_label(self, documents: Sequence[ReviewDocument]) -> LabelSuggestion | None:
        """Return the majority label of `documents`, with its mean confidence over all of them."""
        suggestions = [
            *filter(None, (self.model_output.suggestions.get(document.id) for document in documents))
        ]
        if not suggestions:
            return None
        [(label, _)] = Counter(suggestion.label for suggestion in suggestions).most_common(1)
        total = sum(suggestion.confidence for suggestion in suggestions if suggestion.label == label)
        # The class may have been renamed or removed since the last refit.
        label = self.snapshot.class_renames.get(label, label)
        return LabelSuggestion(label, total / len(documents)) if label in self.snapshot.classes else None

    def _iter_batches(
        self, kind: str, documents: Iterable[ReviewDocument], label: str | None
    ) -> Iterator[JsonObject]:
        for batch in batched(documents, MAX_GROUP_SIZE):
            confidence = sum(map(_get_logged_confidence, batch)) / len(batch)
            yield self._serialize_group(kind, batch, LabelSuggestion(label, confidence) if label else None)

    def _serialize_group(
        self, kind: str, documents: Sequence[ReviewDocument], suggestion: LabelSuggestion | None = None
    ) -> JsonObject:
        serialized = list(map(self._serialize_document, documents))
        return {"kind": kind, "guess": suggestion and suggestion._asdict(), "documents": serialized}

    def _serialize_document(self, document: ReviewDocument) -> JsonObject:
        suggestion = self._suggest_label([document])
        return {
            "id": document.id,
            "name": document.name,
            "label": document.label,
            "decision": document.decision,
            "guess": suggestion and suggestion._asdict(),
            "is_filed": document.filed is not None,
            "error": self.errors.get(document.id),
            "reason": document.entry.reason if document.entry and not document.is_reviewed else None,
        }


def _get_logged_confidence(document: ReviewDocument) -> float:
    return (document.entry and document.entry.confidence) or 0


def _is_confirmed(document: ReviewDocument) -> bool:
    """Return whether the user assigned the label twice. A pre-existing example counts as assigned once."""
    entry = document.entry
    return entry is not None and entry.confirmations >= MIN_CONFIRMATIONS - (not document.is_from_inbox)
