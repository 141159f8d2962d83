"""Token and patch sequences for fusions that attend to them.

A sequence is packed into the encoding as one flat row, so the cache, training and export handle it unchanged.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusekit.core.fitting import thin
from fusekit.core.interfaces.networks import Adapter, Encoder, TokenLimits, Tokens
from fusekit.core.options import ComponentSpec, configure_component

MAX_FITTING_TOKENS = 10_000


class TokenLayout(NamedTuple):
    """Sizes of a packed row: the flattened tokens, then their mask, then the pooled encoding."""

    token_count: int
    token_width: int
    pooled_width: int

    @property
    def width(self) -> int:
        return self.token_count * (self.token_width + 1) + self.pooled_width

    def unpack_rows(self, rows: Tensor) -> tuple[Tensor, Tokens]:
        """Invert `pack_tokens` on [batch, width] `rows`. An all-zero row has no tokens."""
        count = self.token_count
        values, mask, pooled = rows.split([count * self.token_width, count, self.pooled_width], 1)
        return pooled, Tokens(values.unflatten(1, (count, self.token_width)), mask > 0.5)


def pack_tokens(pooled: Tensor, tokens: Tokens) -> Tensor:
    return torch.cat([tokens.values.flatten(1), tokens.mask.to(pooled.dtype), pooled], dim=1)


def resample_tokens(tokens: Tokens, count: int) -> Tokens:
    """Return `count` tokens per row, by padding short sequences and average-pooling long ones."""
    mask = tokens.mask.long()
    bin_indices = (mask.cumsum(1) - 1) * count // mask.sum(1, keepdim=True).clamp(min=count)
    bins = torch.arange(count, device=mask.device)
    membership = ((bin_indices[:, None] == bins[:, None]) & tokens.mask[:, None]).float()
    bin_sizes = membership.sum(2, keepdim=True)
    values = torch.where(tokens.mask[..., None], tokens.values.float(), 0)
    return Tokens((membership / bin_sizes.clamp(min=1) @ values).float(), bin_sizes[..., 0] > 0)


class TokenEncoder(nn.Module):
    """A proxy for the encoder `inner` whose output rows also contain `token_count` packed tokens."""

    def __init__(self, inner: Encoder, token_count: int) -> None:
        super().__init__()
        self.inner, self.token_count = inner, token_count

    def __getattr__(self, name: str) -> Any:
        inner = super().__getattr__("inner")
        return inner if name == "inner" else getattr(inner, name)

    @property
    def width(self) -> int:
        if not self.inner.token_width:
            return self.inner.width
        return TokenLayout(self.token_count, self.inner.token_width, self.inner.width).width

    def version(self) -> str:
        return f"{self.inner.version()}, with {self.token_count} tokens"

    def forward(self, batch: Any) -> Tensor:
        if not self.inner.token_width:
            return self.inner(batch)
        pooled, tokens = self.inner.forward_tokens(batch)
        return pack_tokens(pooled.float(), resample_tokens(tokens, self.token_count))


def get_token_limits(fusion: ComponentSpec | None) -> TokenLimits | None:
    return fusion.component.token_limits(fusion.options) if fusion else None


def wrap_token_encoder(encoder: Encoder, fusion: ComponentSpec | None) -> Any:
    """Wrap `encoder` in a `TokenEncoder` if `fusion` requests tokens and it implements `forward_tokens`."""
    limits = get_token_limits(fusion)
    if limits and type(encoder).forward_tokens is not Encoder.forward_tokens:
        return TokenEncoder(encoder, limits.tokens)
    return encoder


def get_pooled_width(encoder: Encoder) -> int:
    """Return the number of trailing columns of `encoder`'s output that hold the pooled encoding."""
    return encoder.inner.width if isinstance(encoder, TokenEncoder) else encoder.width


class TokenAdapter(Adapter):
    """Apply `adapter` to the pooled encoding, and project the tokens to unit vectors of `limits.width`.

    A frozen encoder's tokens are projected by PCA, which L-BFGS then computes only once. A trainable
    encoder's tokens change during training, so they are projected by a linear layer.
    """

    def __init__(self, adapter: Adapter, encoder: Encoder, limits: TokenLimits, *, frozen: bool) -> None:
        super().__init__()
        width = min(limits.width, encoder.token_width)
        self.input_layout = TokenLayout(limits.tokens, encoder.token_width, get_pooled_width(encoder))
        self.output_layout = TokenLayout(limits.tokens, width, adapter.width)
        self.width = self.output_layout.width
        self.adapter = adapter
        projection = {"kind": "normalize", "components": width} if frozen else {"kind": "linear"}
        self.narrow: Adapter = configure_component("adapters", projection).build(
            in_width=encoder.token_width, out_width=width
        )

    def fit(self, encodings: Tensor) -> None:
        self.adapter.fit(self.input_layout.unpack_rows(encodings)[0])
        max_rows = max(1, MAX_FITTING_TOKENS // self.input_layout.token_count)
        _, (values, mask) = self.input_layout.unpack_rows(
            encodings[list(thin(range(len(encodings)), max_rows))]
        )
        if mask.any():
            self.narrow.fit(values[mask])

    def forward(self, encoding: Tensor) -> Tensor:
        pooled, (values, mask) = self.input_layout.unpack_rows(encoding)
        values = nn.functional.normalize(self.narrow(values.flatten(0, 1)), dim=1)
        return pack_tokens(self.adapter(pooled), Tokens(values.unflatten(0, mask.shape), mask))
