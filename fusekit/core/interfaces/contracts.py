"""The component base class, and the interfaces of sources, OCR engines and word vectors."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from fusekit.core.records import Dataset, Word

if TYPE_CHECKING:
    import numpy as np
    from PIL.Image import Image

State = dict[str, Any]
"""The result of `fit`: JSON values and NumPy arrays, nested in dicts and lists."""


class Component(ABC):  # noqa: B024
    """Base class of everything that a config selects by `kind`.

    The keyword-only parameters of `__init__` are its options, validated against their annotations.
    `__init__` must be fast and download nothing. A `ValueError` from it is reported as a config error.
    """

    origin: str = ""
    """The source of its pretrained weights, such as `owner/name@commit`. It is saved in `run.json`."""

    cache_version: ClassVar[int | None] = None
    """The version of the code in cache keys. Increment it when the output changes. A class that does not set
    it in its own body is keyed by its source code and its package's version."""

    def version(self) -> str:
        """Return the versions of external dependencies that affect the output, for use in cache keys."""
        return ""

    def check(self) -> None:  # noqa: B027
        """Raise `FusekitError`, with the remedy, if a dependency or file that training needs is missing."""

    def download(self) -> None:  # noqa: B027
        """Download the files that training needs. Called after `check`, before any page is read."""

    def bundle(self, folder: Path) -> Mapping[str, Any]:
        """Copy the external files that the component uses into `folder`, and return the updated options.

        A value of `None` removes that option.
        """
        return {}


class Source(Component):
    """List the records of a dataset."""

    fallback: ClassVar[bool] = False
    """If true, `locate` is called only after every other source has returned `None`."""

    @classmethod
    def locate(cls, location: str, labelled: bool) -> Mapping[str, Any] | None:
        """Return the options that read `--data location`, or `None` if this source does not support it.

        `labelled` is false when the records are used only for prediction or text extraction.
        """
        return None

    @abstractmethod
    def load(self) -> Dataset:
        """List the records without reading their files."""


class OcrEngine(Component):
    """Recognize the words in a page image."""

    concurrency: int = 1
    """The maximum number of threads that may call `read` concurrently."""

    remote: bool = False
    """If true, pages are sent to another machine, so the engine requires `allow_remote`."""

    @abstractmethod
    def read(self, page: "Image") -> Sequence[Word]:
        """Return the words of an upright greyscale or RGB `page` in reading order, or raise `InputError`.

        If the returned sequence has a `note` attribute, it is cached with the words and logged once.
        """


class Vectors(Component):
    """Map words to fixed embedding vectors."""

    dim: int
    """The vector dimension, available after `setup`."""

    def fit(self, sentences: Iterable[list[str]]) -> State:
        """Compute a deterministic state from the tokenized training `sentences`, which may be empty."""
        return {}

    def setup(self, state: State) -> None:
        """Initialize from the `state` that `fit` returned, possibly in another process."""

    @abstractmethod
    def lookup(self, words: Sequence[str]) -> "np.ndarray":
        """Return a float32 array of shape [words, dim]. Rows of out-of-vocabulary words are zero."""
