"""The network interface that the torch and ONNX Runtime backends implement."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.data.pages import Page
from fusekit.data.reader import InputSpec, get_source_inputs

Arrays = Mapping[str, np.ndarray]


@dataclass(slots=True)
class EncodingItem:
    """One page's input to a branch: its cache `key`, and the `prepared` arrays or the final `encoding`."""

    key: str
    prepared: Any = None
    encoding: np.ndarray | None = None


class NetworkOutput(NamedTuple):
    """The result of scoring a batch of pages.

    Attributes:
        outputs: [rows, outputs] from the head.
        embedding: [rows, width] from the fusion.
        weights: [rows] fusion weights per branch. Empty if the backend or the fusion reports none.
    """

    outputs: np.ndarray
    embedding: np.ndarray
    weights: dict[str, np.ndarray]


class BaseBranch(ABC):
    """Preprocesses and encodes pages, and caches the results by content hash.

    Attributes:
        frozen: Whether the weights are constant. If so, encodings are cached instead of prepared inputs.
    """

    name: str
    input_spec: InputSpec
    frozen: bool

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of columns of an encoding."""

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """A hash of everything except the input that determines a cached value."""

    @abstractmethod
    def prepare(self, value: Any) -> Any:
        """Convert one input `value` to an array or a dict of arrays."""

    @abstractmethod
    def collate(self, prepared: list[Any]) -> Arrays:
        """Stack `prepared` inputs into named batch arrays. A single unnamed array gets the key `""`."""

    @abstractmethod
    def encode_inputs(self, prepared: Sequence[Any]) -> np.ndarray:
        """Encode `prepared` inputs to [pages, width] without gradients."""

    def preprocess_page(self, page: Page) -> EncodingItem | None:
        """Return the cached encoding or the prepared input of `page`, or `None` if the input is absent."""
        if (input_key := page.get_input_key(self.input_spec)) is None:
            return None
        cache, key = page.reader.cache, compute_digest(self.cache_key, input_key)

        def prepare_input() -> Any:
            return self.prepare(page.get_input(self.input_spec))

        if not self.frozen:
            return EncodingItem(key, cache.get_or_compute("prepared", key, prepare_input))
        if (encoding := cache.get("encodings", key)) is not None:
            return EncodingItem(key, encoding=encoding)
        return EncodingItem(key, prepare_input())

    def encode_batch(self, items: Sequence[EncodingItem | None], cache: Cache) -> None:
        """Set `encoding` on the `items` that lack one. A frozen branch also stores it in `cache`."""
        pending = [item for item in items if item is not None and item.encoding is None]
        encodings = self.encode_inputs([item.prepared for item in pending])
        for item, encoding in zip(pending, encodings, strict=True):
            item.prepared, item.encoding = None, encoding
            if self.frozen:
                cache.put("encodings", item.key, encoding)

    def stack_encodings(self, items: Sequence[EncodingItem | None]) -> np.ndarray:
        """Stack the encodings of `items` into [pages, width], with a zero row for each `None`."""
        rows = np.zeros((len(items), self.width), np.float32)
        for index, item in enumerate(items):
            if item is not None:
                rows[index] = item.encoding
        return rows


class Network(ABC):
    """A set of branches and the layers that score their encodings. Implementations are thread-safe.

    Attributes:
        batch_size: The preferred number of pages per encoder call.
        engine: A description of the backend and the device, such as `torch on cpu`.
    """

    branches: Mapping[str, BaseBranch]
    batch_size: int
    engine: str

    @abstractmethod
    def score_encodings(self, encodings: Arrays, present: Arrays | None = None) -> NetworkOutput:
        """Score [rows, width] `encodings` per branch, masked by the boolean [rows] arrays in `present`.

        A branch omitted from `encodings` is absent. An omitted mask is all true.
        """

    def group_modalities(self) -> dict[str, list[str]]:
        """Group the branch names by their source inputs. A group is present or absent as a unit."""
        groups: dict[str, list[str]] = {}
        for name, branch in self.branches.items():
            groups.setdefault(", ".join(get_source_inputs(branch.input_spec.inputs)), []).append(name)
        return groups

    def _fill_omitted_branches(self, encodings: Arrays, present: Arrays | None) -> tuple[Arrays, Arrays]:
        """Return `encodings` and `present` with an entry for every branch."""
        row_count = len(next(iter(encodings.values())))
        rows, masks = dict(encodings), dict(present or {})
        for name, branch in self.branches.items():
            if name not in encodings:
                rows[name] = np.zeros((row_count, branch.width), np.float32)
                masks[name] = np.zeros(row_count, bool)
            elif name not in masks:
                masks[name] = np.ones(row_count, bool)
        return rows, masks
