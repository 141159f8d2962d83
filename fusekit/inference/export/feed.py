"""The input arrays of an exported model. This module does not import torch."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fusekit.inference.backends.interface import BaseBranch
from fusekit.inference.classifier import Classifier
from fusekit.inference.preprocessing import PreparedPage, collate_pages, preprocess_records

Feed = dict[str, np.ndarray]
"""A batch: `BRANCH` or `BRANCH.KEY` for each collated array, then the mask `BRANCH.present`."""


def build_feed(branches: Iterable[BaseBranch], pages: Sequence[PreparedPage]) -> Feed:
    """Collate `pages` for `branches` under the exported model's input names."""
    feed: dict[str, np.ndarray] = {}
    for branch in branches:
        arrays, present = collate_pages(branch, pages)
        feed |= {f"{branch.name}.{key}" if key else branch.name: array for key, array in arrays.items()}
        feed[f"{branch.name}.present"] = present
    return feed


def onnx_inputs(classifier: Classifier, inputs: Any) -> dict[str, np.ndarray]:
    """Convert `inputs` to the input arrays of an exported model, as one batch with one row per page.

    Args:
        classifier: The exported run, from `fusekit.load`.
        inputs: The same types as for `Classifier.predict`.
    """
    pages = preprocess_records(classifier.predictor, classifier.records(inputs))
    return build_feed(classifier.predictor.model.branches.values(), pages)
