"""Estimates a model's accuracy and coverage from a random sample of the inbox."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fusekit.apps.review.documents import ReviewDocument
from fusekit.core.metrics import compute_wilson_interval

MIN_SAMPLE_SIZE = 20


def iter_sample_order(
    documents: Iterable[ReviewDocument], excluded_ids: Container[str]
) -> Iterator[ReviewDocument]:
    """Yield the inbox's `documents` in sampling order, which is the order of their hashed ids.

    The random sample is the longest reviewed prefix of this order. It needs no stored state, and neither
    the model nor the user selects it.
    """
    return (document for document in documents if document.is_from_inbox and document.id not in excluded_ids)


def estimate_quality(outcomes: Sequence[tuple[float, bool]], threshold: float) -> dict[str, Any] | None:
    """Return the accuracy and the coverage at `threshold`, or `None` below `MIN_SAMPLE_SIZE`.

    Args:
        outcomes: The confidence of every held-out prediction, and whether it is correct.
    """
    if len(outcomes) < MIN_SAMPLE_SIZE:
        return None
    confidences, is_correct = map(np.array, zip(*outcomes, strict=True))
    metrics = {
        name: {"share": float(mask.mean()), "bounds": compute_wilson_interval(int(mask.sum()), len(mask))}
        for name, mask in {"accuracy": is_correct, "filed": confidences >= threshold}.items()
    }
    return {"count": len(outcomes), **metrics}
