"""The interfaces that are torch modules: encoders, adapters and fusions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, from_numpy, nn
from torch.utils.data import default_collate

from fusekit.core.interfaces.contracts import Component, State
from fusekit.core.interfaces.preparation import InputType, Preparation


class Tokens(NamedTuple):
    """A batch of padded sequences, such as text tokens or image patches.

    Attributes:
        values: Shape [batch, tokens, width].
        mask: Boolean, of shape [batch, tokens]; false for padding.
    """

    values: Tensor
    mask: Tensor


class TokenLimits(NamedTuple):
    """The sequence shape that a fusion requests.

    Attributes:
        tokens: The sequence length. Shorter sequences are padded, and longer ones average-pooled.
        width: The maximum token width. Wider tokens are projected to it.
    """

    tokens: int
    width: int


class Encoder(Component, nn.Module):
    """Preprocess one page's input and encode it as a vector.

    Training calls `fit`, `setup` and `load_pretrained`, in that order. Loading a run calls `setup` and
    then restores the saved weights. An encoder never receives an absent input. `prepare`, and `forward`
    outside training, are called from several threads concurrently.
    """

    takes: InputType = "text"
    """The argument of `prepare`: an upright PIL `image` (greyscale or RGB), `text`, a list of `words` with
    boxes, a `file`'s bytes, or `values`, a dict from each of the branch's inputs to a string or `None`."""

    width: int
    """The width of the encoding, available after `setup` at the latest."""

    token_width: int = 0
    """The token width of `forward_tokens`, available after `setup`. 0 if the encoder has no tokens."""

    @property
    def needs_data(self) -> bool:
        """Whether `fit` reads its `values`. If not, pages are encoded during the first decoding pass."""
        return type(self).fit is not Encoder.fit

    def fit(self, values: Sequence[Any]) -> State:
        """Compute a deterministic state, such as a vocabulary, from training inputs without mutating `self`.

        `values` loads each item lazily, and may be empty.
        """
        return {}

    def setup(self, state: State) -> None:
        """Initialize from the `state` that `fit` returned, possibly in another process. Download nothing."""

    def load_pretrained(self) -> None:
        """Load the initial weights for training."""

    @abstractmethod
    def prepare(self, value: Any) -> Any:
        """Convert `value` to an array or a dict of arrays. The result is cached and must be deterministic."""

    def augment(self, prepared: Any, rng: np.random.Generator) -> Any:
        """Return a random augmentation of `prepared`, drawing only from `rng`. Not called when frozen."""
        return prepared

    def collate(self, prepared: list[Any]) -> Any:
        """Stack `prepared` into a tensor, or a dict of tensors, with the batch dimension first."""
        return default_collate(prepared)

    @abstractmethod
    def forward(self, batch: Any) -> Tensor:
        """Encode the result of `collate` as [batch, width]. In evaluation mode, rows must be independent."""

    def forward_tokens(self, batch: Any) -> tuple[Tensor, Tokens]:
        """Return the output of `forward` and a sequence of any length. Called if the fusion uses tokens."""
        raise NotImplementedError

    def describe(self, texts: Sequence[str]) -> np.ndarray | None:
        """Embed `texts` as [texts, k] in the space of the encoding's last k columns, or return `None`.

        The dot product with those columns is higher for an input that matches the text, which enables
        zero-shot classification from class names.
        """
        return None


class PreparedEncoder(Encoder):
    """An encoder that delegates preprocessing to a `Preparation`.

    Its `Entry` also names the preparation class. An override of `setup` must call `super().setup` first.
    """

    def __init__(self, preparation: Preparation) -> None:
        super().__init__()
        self.preparation, self.takes = preparation, preparation.takes

    def setup(self, state: State) -> None:
        self.preparation.setup(state)

    def prepare(self, value: Any) -> Any:
        return self.preparation.prepare(value)

    def augment(self, prepared: Any, rng: np.random.Generator) -> Any:
        return self.preparation.augment(prepared, rng)

    def collate(self, prepared: list[Any]) -> Any:
        batch = self.preparation.collate(prepared)
        if isinstance(batch, dict):
            return {name: from_numpy(array) for name, array in batch.items()}
        return from_numpy(batch)


class Adapter(Component, nn.Module):
    """Project or normalize a branch's encoding before the fusion.

    `__init__` may declare `in_width`, the encoder's width, and `out_width`, the width that the fusion
    requires or `None` if it accepts any. If `width` differs from `out_width`, a linear adapter is appended.
    """

    width: int

    @classmethod
    def needs_frozen(cls, options: Mapping[str, Any]) -> bool:
        """Return whether `options` require `fit`, which is called only if the encoder is frozen."""
        return False

    def fit(self, encodings: Tensor) -> None:
        """Set buffers from a frozen encoder's training `encodings`, of shape [pages, in_width]."""

    @abstractmethod
    def forward(self, encoding: Tensor) -> Tensor:
        """Map `encoding` of shape [batch, in_width] to [batch, width]."""


@dataclass
class Fused:
    """A fusion's output, with optional branch weights and auxiliary losses.

    Attributes:
        output: Features or logits, of shape [batch, width].
        weights: Each branch's contribution, of shape [batch], for reports.
        losses: Terms added to the training loss: scalars, or functions from the task's targets to a scalar.
            Under torchrun, a parameter that only such a function uses must also affect `output`.
    """

    output: Tensor
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    losses: Mapping[str, Tensor | Callable[[Tensor], Tensor]] = field(default_factory=dict)


class Fusion(Component, nn.Module):
    """Combine the encodings of the branches.

    `__init__` may declare `widths`, a mapping from branch name to width, `classes`, the task's output count,
    and `loss`, the task's function from outputs and targets to per-row losses. With `token_limits`, it may
    also declare `token_widths`, a mapping like `widths` for the branches that have a sequence.
    """

    equal_widths: ClassVar[bool] = False
    """If true, all encodings are projected to the same width before the fusion."""

    gives_logits: ClassVar[bool] = False
    """If true, the output is [batch, classes] and no head is added."""

    width: int

    @classmethod
    def uses(cls, branches: Sequence[str], options: Mapping[str, Any]) -> Sequence[str]:
        """Return the subset of `branches` to run. Raise `ValueError` if `options` are invalid for them."""
        return branches

    @classmethod
    def token_limits(cls, options: Mapping[str, Any]) -> TokenLimits | None:
        """Return limits to request sequences. `forward` then receives `Tokens` by branch as a third argument.

        Each token has unit L2 norm. Padding is zero, and an absent row is all padding.
        """
        return None

    @abstractmethod
    def forward(self, encodings: Mapping[str, Tensor], present: Mapping[str, Tensor]) -> Tensor | Fused:
        """Map each branch's [batch, width] encoding and boolean [batch] mask to [batch, self.width].

        Absent rows are zero. The output must be finite even for a sample with no branch present.
        """
