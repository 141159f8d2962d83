"""The side-tuning paper's text CNN, after Kim (2014)."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fusekit import PreparedEncoder, State, Vectors, default
from fusekit.builtin.encoders.kim_cnn_preparation import KimCnnPreparation

# oneDNN builds a convolution primitive per shape, so lengths are rounded up to a multiple of this.
PACKED_LENGTH_MULTIPLE = 128


class KimCnn(PreparedEncoder):
    """Parallel convolutions over fixed word vectors, with ReLU and max-over-time pooling.

    Text is split on whitespace, keeping case, punctuation, digits and OCR noise.

    Args:
        windows: The kernel size of each convolution, in words.
        filters: The number of filters per window. The output width is `filters` times the number of windows.
        max_words: The number of words read from the start of a page. Shorter texts are zero-padded.
        dropout: The dropout probability of the encoding.
        vectors: The word vectors, which stay frozen.
    """

    cache_version = 1
    preparation: KimCnnPreparation

    def __init__(
        self,
        *,
        windows: Annotated[list[PositiveInt], Field(min_length=1)] = [3, 4, 5],  # noqa: B006
        filters: PositiveInt = 512,
        max_words: PositiveInt = 500,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5,
        vectors: Vectors = default("fasttext"),
    ) -> None:
        super().__init__(KimCnnPreparation(windows=windows, max_words=max_words, vectors=vectors))
        if max_words < max(windows):
            raise ValueError(f"max_words is {max_words}. Set it to at least max(windows), {max(windows)}.")
        self.windows, self.filters, self.vectors = tuple(windows), filters, vectors
        self.dropout = nn.Dropout(dropout)
        self.width = filters * len(windows)

    def fit(self, values: Sequence[str]) -> State:
        # Shuffle: pages are often sorted by class, and the vectors may read only a prefix of the corpus.
        order = np.random.default_rng(0).permutation(len(values)).tolist()
        return {"vectors": self.vectors.fit(self.preparation.tokenize(values[index]) for index in order)}

    def setup(self, state: State) -> None:
        super().setup(state)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(self.vectors.dim, self.filters, window) for window in self.windows
        )

    def forward(self, batch: Tensor) -> Tensor:
        """Map `batch` of shape [batch, length, dim] to [batch, width]."""
        if batch.is_cpu and not (batch.requires_grad or torch.compiler.is_compiling()) and len(batch) > 1:
            maxima = self._convolve_packed(batch)
        else:
            maxima = [convolution(batch.transpose(1, 2)).amax(dim=2) for convolution in self.convolutions]
        return self.dropout(torch.cat(maxima, dim=1).relu())

    def _convolve_packed(self, batch: Tensor) -> list[Tensor]:
        """Compute the max-pooled convolutions over the concatenated texts, which skips their padding."""
        word_counts = (batch.any(dim=2) * torch.arange(1, batch.shape[1] + 1)).amax(dim=1).numpy()
        lengths = self.preparation.get_padded_lengths(word_counts).clip(max=batch.shape[1]).tolist()
        texts = [text[:length] for text, length in zip(batch, lengths, strict=True)]
        packed = torch.cat([*texts, batch.new_zeros(-sum(lengths) % PACKED_LENGTH_MULTIPLE, batch.shape[2])])
        return [_ConvMaxPool.apply(layer.weight, packed, lengths) + layer.bias for layer in self.convolutions]


class _ConvMaxPool(torch.autograd.Function):
    """A convolution over packed texts, followed by max pooling per text.

    Only the argmax position has a gradient, so the backward pass sums one window per text and filter.
    Autograd would run a full convolution over a gradient that is almost all zeros.
    """

    @staticmethod
    def forward(context: Any, weight: Tensor, packed: Tensor, lengths: list[int]) -> Tensor:
        context.window = window = weight.shape[2]
        # As a channels-last image of width 1, the input needs no copy and the pooling is vectorized.
        scores = functional.conv2d(packed[None, :, None].permute(0, 3, 1, 2), weight.unsqueeze(3))
        maxima, indices, start = [], [], 0
        for length in lengths:
            text = scores[:, :, start : start + length - window + 1].float()
            maximum, argmax = functional.max_pool2d(text, (text.shape[2], 1), return_indices=True)
            maxima.append(maximum.flatten())
            indices.append(argmax.flatten() + start)
            start += length
        context.save_for_backward(packed, torch.stack(indices, dim=1))
        return torch.stack(maxima)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        packed, indices = context.saved_tensors
        weights = gradient.T.to(packed.dtype).contiguous()
        columns = [
            functional.embedding_bag(indices + offset, packed, mode="sum", per_sample_weights=weights)
            for offset in range(context.window)
        ]
        return torch.stack(columns, dim=2), None, None
