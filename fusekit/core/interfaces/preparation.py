"""The preprocessing interface of an encoder. It imports no torch, so ONNX Runtime inference can use it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

import numpy as np

from fusekit.core.interfaces.contracts import State

InputType = Literal["image", "text", "words", "file", "values"]


class Preparation(ABC):
    """Convert a page's input to NumPy arrays for a `PreparedEncoder`. Its module must not import torch.

    The keyword-only parameters of `__init__` are a subset of the encoder's options.
    """

    takes: InputType = "text"

    cache_version: ClassVar[int | None] = None
    """The version of the code in cache keys, as for an encoder's `cache_version`."""

    def setup(self, state: State) -> None:  # noqa: B027
        """Initialize from the `state` that the encoder's `fit` returned."""

    @abstractmethod
    def prepare(self, value: Any) -> Any:
        """Convert `value` to an array or a dict of arrays. The result is cached and must be deterministic."""

    def augment(self, prepared: Any, rng: np.random.Generator) -> Any:
        """Return a random augmentation of `prepared` for one training step, drawing only from `rng`."""
        return prepared

    def collate(self, prepared: list[Any]) -> Any:
        """Stack `prepared` into an array, or a dict of arrays, with the batch dimension first.

        By default, shorter inputs are zero-padded along their first axis.
        """
        if isinstance(prepared[0], dict):
            return {name: _pad_arrays([sample[name] for sample in prepared]) for name in prepared[0]}
        return _pad_arrays(prepared)


def _pad_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(batch, arrays, strict=True):
        row[: len(array)] = array
    return batch
