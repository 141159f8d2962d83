"""Scores pages against class names, with an encoder that embeds text in its own space."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.networks import Encoder
from fusekit.core.interfaces.tasks import Task
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.training.feature_store import FeatureStore

MAX_EXAMPLES_PER_CLASS = 25
"""Above this average, class names do not improve accuracy, so the text encoder is not loaded."""
PROMPT_TEMPLATES = ("a scanned {} document.", "this is a photo of {}.", "a scan of a {}.")


@dataclass
class ZeroShotPrior:
    """A linear function of the last columns of one branch's encoding, normalised to unit length.

    Attributes:
        matrix: [columns + 1, classes]. The last row is a bias that centres every class's scores.
        scores: [pages, classes] for the pages that it was fitted on, with a standard deviation of 1.
    """

    branch: str
    matrix: np.ndarray
    scores: np.ndarray

    def to_head_state(
        self, branches: Sequence[str], features: FeatureStore, weight: float
    ) -> dict[str, torch.Tensor]:
        """Return the state that adds this prior, times `weight`, to a `RidgeHead` over `branches`."""
        stops = np.cumsum([features.branch_features[name].branch.width for name in branches])
        stop = stops[branches.index(self.branch)]
        columns = torch.arange(stop - len(self.matrix) + 1, stop)
        return {"columns": columns, "names": torch.tensor(weight * self.matrix)}


def check_zero_shot_support(
    branches: Sequence[TorchBranch], classes: Sequence[str], labels: Sequence[str]
) -> None:
    """Raise `FusekitError` if some of `classes` are not in `labels` and no encoder implements `describe`."""
    known_labels = {label.casefold() for label in labels}
    methods = {getattr(type(branch.encoder), "describe", Encoder.describe) for branch in branches}
    if methods == {Encoder.describe} and (
        unseen := [name for name in classes if name.casefold() not in known_labels]
    ):
        raise create_unsupported_error(unseen)


def create_unsupported_error(classes: Sequence[str]) -> FusekitError:
    return FusekitError(
        f"--classes: there are no examples of {first_few(classes)}, and zero-shot classification requires "
        "class names that are words, and the recommended composition over images."
    )


def find_zero_shot_prior(
    model: TorchNetwork, task: Task, features: FeatureStore, rows: np.ndarray
) -> ZeroShotPrior | None:
    """Return the prior for `rows` from the first branch that supports zero-shot classification."""
    for branch in model.branches.values() if task.single_label else ():
        stored = features.branch_features[branch.name]
        encodings, present = stored.encodings[rows], stored.present[rows]
        if prior := compute_zero_shot_prior(branch, task.outputs, encodings, present, features.reader.cache):
            return prior
    return None


def compute_zero_shot_prior(
    branch: TorchBranch, labels: Sequence[str], encodings: np.ndarray, present: np.ndarray, cache: Cache
) -> ZeroShotPrior | None:
    """Score `encodings` [pages, width]. Return `None` if no label is a word or `branch` cannot embed text."""
    names = [re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", label).strip().lower() for label in labels]
    if not any(re.search(r"[^\W\d]{2}", name) for name in names):
        return None
    prompts = [template.format(name) for name in names for template in PROMPT_TEMPLATES]
    key = compute_digest("names", branch.code_key, prompts)
    [vectors] = cache.get_or_compute("fitted", key, lambda: [branch.encoder.describe(prompts)])
    if vectors is None:
        return None
    vectors = _normalize_rows(vectors.reshape(len(names), len(PROMPT_TEMPLATES), -1).mean(1)).T
    encodings = _normalize_rows(encodings[:, -len(vectors) :])
    # Remove the component that all names share. The bias then removes every class's mean score.
    vectors -= vectors.mean(1, keepdims=True)
    scores = encodings[present] @ vectors
    matrix = np.vstack([vectors, -scores.mean(0)]) / max((scores - scores.mean(0)).std(), 1e-6)
    return ZeroShotPrior(branch.name, matrix, (encodings @ matrix[:-1] + matrix[-1]) * present[:, None])


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
