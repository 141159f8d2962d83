"""Out-of-distribution detection for pages, texts and table cells."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fusekit.core.console import first_few
from fusekit.core.interfaces.contracts import State
from fusekit.core.records import Record
from fusekit.inference.backends.interface import Arrays, BaseBranch
from fusekit.inference.columns import find_anomalies
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.language_model import LanguageModel


@dataclass
class SubspaceDetector:
    """Detects outliers by the PCA reconstruction error of one branch's standardized encodings.

    Attributes:
        directions: [components, width] orthonormal principal directions.
        limit: The reconstruction error above which a page is out of distribution.
    """

    branch: str
    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    limit: float = float("inf")

    def compute_distances(self, encodings: np.ndarray) -> np.ndarray:
        """Map [pages, width] `encodings` to their [pages] L2 distances from the principal subspace."""
        # Only the trailing columns are the pooled encoding. Packed tokens may precede them.
        rows = (encodings[:, -len(self.mean) :] - self.mean) / self.scale
        # Unlike `@`, `einsum` starts no BLAS threads, which would contend with the worker threads.
        projections = np.einsum("pw,dw->pd", rows, self.directions)
        return np.sqrt(np.maximum(np.square(rows).sum(1) - np.square(projections).sum(1), 0))

    def is_out_of_distribution(self, encodings: Arrays, present: Arrays) -> bool:
        """Return whether the distance of every present page of a document exceeds `limit`."""
        rows = encodings[self.branch][present[self.branch]]
        return bool(len(rows) and self.compute_distances(rows).min() > self.limit)


@dataclass
class OutOfDistributionDetector:
    """A run's checks for inputs that its training data does not cover.

    Attributes:
        subspace: The detector on one branch's encodings.
        language_models: One model per text branch.
        sensitivities: By branch, column and kind of anomaly, the expected error from such a cell at a
            distance of one standard deviation, as a multiple of the tolerated error.
    """

    subspace: SubspaceDetector | None = None
    language_models: dict[str, LanguageModel] = field(default_factory=dict)
    sensitivities: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)

    @classmethod
    def from_state(cls, state: State) -> "OutOfDistributionDetector":
        """Invert `dataclasses.asdict`."""
        return cls(
            state["subspace"] and SubspaceDetector(**state["subspace"]),
            {name: LanguageModel(**fields) for name, fields in state["language_models"].items()},
            state["sensitivities"],
        )

    def is_out_of_distribution(
        self,
        document: EncodedDocument,
        branches: Mapping[str, BaseBranch],
        encodings: Arrays,
        present: Arrays,
    ) -> bool:
        """Return whether all pages fail the subspace check, or all their texts fail a language model."""
        for name, language_model in self.language_models.items():
            pages = (page for page, has_text in zip(document.pages, present[name], strict=True) if has_text)
            texts = [text for page in pages if (text := page.get_input(branches[name].input_spec).strip())]
            if texts and all(map(language_model.is_out_of_distribution, texts)):
                return True
        return self.subspace is not None and self.subspace.is_out_of_distribution(encodings, present)

    def describe_anomalies(
        self, record: Record, branches: Mapping[str, BaseBranch], present: Arrays
    ) -> str | None:
        """List the anomalous cells of `record`, worst first, if their expected errors' L2 norm exceeds 1."""
        errors = {
            f'"{column}" {description}': distance * sensitivity
            for name, columns in self.sensitivities.items()
            if present[name].any()
            for column, kind, distance, description in find_anomalies(branches[name], record)
            if (sensitivity := columns.get(column, {}).get(kind))
        }
        if math.hypot(*errors.values()) <= 1:
            return None
        return f"outside the training data: {first_few(sorted(errors, key=errors.__getitem__, reverse=True))}"
