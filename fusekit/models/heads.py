"""The layers after the encoders: adapters, fusion and output heads."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusekit.core.interfaces.networks import Fused, Tokens
from fusekit.models.ridge_head import RidgeHead
from fusekit.models.tokens import TokenAdapter

Tensors = Mapping[str, Tensor]


class HeadOutput(NamedTuple):
    """The heads' concatenated `outputs` of shape [batch, outputs], and the fusion's result."""

    outputs: Tensor
    fused: Fused


class ProjectedEncodings(NamedTuple):
    """The fusion's inputs: [batch, width] `encodings` per branch, and `tokens` for branches with any."""

    encodings: dict[str, Tensor]
    tokens: dict[str, Tokens]


class FusionHead(nn.Module):
    """Adapters, projections, a fusion and output heads. The submodule names are saved weight keys.

    Args:
        adapters: One adapter per branch name.
        projections: One layer per branch, from its adapter's width to the fusion's input width.
        fusion: Combines the projected encodings.
        heads: Layers applied to the fusion's output. Their outputs are concatenated.
        ridge_head: Applied after `heads` in a model that is solved in closed form.
        uses_tokens: Whether `fusion` takes token sequences as its third argument.
    """

    def __init__(
        self,
        adapters: Mapping[str, nn.Module],
        projections: Sequence[nn.Module],
        fusion: nn.Module,
        heads: Sequence[nn.Module],
        *,
        ridge_head: RidgeHead | None = None,
        uses_tokens: bool = False,
    ) -> None:
        super().__init__()
        self.branch_names, self.uses_tokens = list(adapters), uses_tokens
        self.layouts = {
            name: adapter.output_layout
            for name, adapter in adapters.items()
            if isinstance(adapter, TokenAdapter)
        }
        self.adapters = nn.ModuleList(adapters.values())
        self.projections = nn.ModuleList(projections)
        self.fusion: Any = fusion
        self.solved = ridge_head
        self.head = heads[0]
        self.extra_heads = nn.ModuleList(heads[1:])

    def get_adapter(self, name: str) -> Any:
        return self.adapters[self.branch_names.index(name)]

    def apply_adapters(self, encodings: Tensors) -> dict[str, Tensor]:
        """Map [batch, encoder width] to [batch, adapter width] for each branch in `encodings`."""
        return {name: self.get_adapter(name)(encoding) for name, encoding in encodings.items()}

    def project_encodings(self, adapted: Tensors) -> ProjectedEncodings:
        """Unpack the tokens from `adapted`, and project the pooled encodings to the fusion's widths."""
        pooled, tokens = dict(adapted), {}
        for name, layout in self.layouts.items():
            pooled[name], tokens[name] = layout.unpack_rows(adapted[name])
        layers = zip(self.branch_names, self.projections, strict=True)
        return ProjectedEncodings({name: layer(pooled[name]) for name, layer in layers}, tokens)

    def fuse_encodings(self, projected: ProjectedEncodings, present: Tensors) -> HeadOutput:
        """Zero the rows where `present` is false, then apply the fusion and the heads."""
        encodings = {name: rows * present[name][:, None] for name, rows in projected.encodings.items()}
        tokens = {}
        for name, (values, mask) in projected.tokens.items():
            present_mask = mask & present[name][:, None]
            tokens[name] = Tokens(values * present_mask[..., None], present_mask)
        arguments = (encodings, present, tokens) if self.uses_tokens else (encodings, present)
        fused = self.fusion(*arguments)
        fused = fused if isinstance(fused, Fused) else Fused(fused)
        outputs = [head(fused.output) for head in (self.head, *self.extra_heads)]
        return HeadOutput(torch.cat(outputs, dim=1) if self.extra_heads else outputs[0], fused)

    def forward(self, encodings: Tensors, present: Tensors) -> HeadOutput:
        """Score [batch, width] `encodings` per branch, given a boolean [batch] mask per branch."""
        projected = self.project_encodings(self.apply_adapters(encodings))
        outputs, fused = self.fuse_encodings(projected, present)
        return HeadOutput(outputs if self.solved is None else self.solved(outputs, encodings, present), fused)
