"""A multimodal network assembled from torch modules."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusekit.core.interfaces.networks import Fused
from fusekit.core.options import configure_component
from fusekit.models.device import Hardware
from fusekit.models.heads import FusionHead

DEFAULT_HEAD = "default"


class FusionModel(nn.Module):
    """One encoder per branch, followed by a fusion and one or more named heads.

    Args:
        encoders: Maps each branch name to a module that turns a batch of inputs into [batch, width].
        encoder_dims: Maps each branch name to its encoder's output width.
        fusion: A registered fusion name, or a module whose `forward(encodings, present)` follows the `Fusion`
            contract. If it requires equal widths, linear layers project each branch to the first's width.
        output_dim: The number of logits, or a mapping from head name to number of logits.

    Attributes:
        encoders: The encoder modules, in the order of `encoder_dims`.
        top: The layers after the encoders: adapters, fusion and heads.
    """

    def __init__(
        self,
        encoders: Mapping[str, nn.Module],
        *,
        encoder_dims: Mapping[str, int],
        fusion: str | nn.Module,
        output_dim: int | Mapping[str, int],
    ) -> None:
        super().__init__()
        if not encoders or set(encoders) != set(encoder_dims):
            raise ValueError(
                f"encoders has the branches {list(encoders)} and encoder_dims has {list(encoder_dims)}. "
                "Pass at least one branch, with the same names in both."
            )
        self.encoder_dims = {name: encoder_dims[name] for name in encoders}
        self.output_dims = dict(output_dim) if isinstance(output_dim, Mapping) else {DEFAULT_HEAD: output_dim}
        if min(self.output_dims.values(), default=0) < 1:
            raise ValueError(f"output_dim={output_dim} is invalid. Pass at least one logit per head.")
        self._returns_mapping = isinstance(output_dim, Mapping)
        # A ModuleDict would reject branch names such as "values" and "page.1".
        self.encoders = nn.ModuleList(encoders.values())
        if not isinstance(fusion, FusionHead):
            fusion = _assemble_head(fusion, self.encoder_dims, self.output_dims)
        self.top: FusionHead = fusion

    @property
    def heads(self) -> dict[str, nn.Module]:
        """The output layers by head name. An integer `output_dim` creates one head named `default`."""
        first_head = self.top.head if self.top.solved is None else self.top.solved
        return dict(zip(self.output_dims, [first_head, *self.top.extra_heads], strict=True))

    def forward(
        self,
        inputs: Mapping[str, Any],
        present: Mapping[str, Any] | None = None,
        *,
        encodings: Mapping[str, Any] | None = None,
        return_fused: bool = False,
    ) -> Any:
        """Return logits of shape [batch, output_dim], or a dict of them if `output_dim` is a mapping.

        Args:
            inputs: A preprocessed batch per branch, with one row per sample or per present sample. A branch
                that is omitted or `None` is absent from every sample.
            present: A boolean mask of shape [batch] per branch. An omitted mask is all true.
            encodings: Precomputed [batch, width] encodings of branches whose encoders are skipped.
            return_fused: Return a `HeadOutput`, which also holds the fusion's output and auxiliary losses.
        """
        present, encodings = present or {}, encodings or {}
        if unknown_names := {*inputs, *present, *encodings} - self.encoder_dims.keys():
            raise ValueError(f"unknown branches {sorted(unknown_names)}. Use {list(self.encoder_dims)}.")
        encoded = {
            name: encoder(inputs[name])
            for name, encoder in zip(self.encoder_dims, self.encoders, strict=True)
            if name not in encodings and inputs.get(name) is not None
        }
        precomputed = {name: self._to_device(rows) for name, rows in encodings.items()}
        supplied = encoded | precomputed
        if not (present or supplied):
            raise ValueError(f"inputs is empty. Pass a batch for at least one of {list(self.encoder_dims)}.")
        batch_size = len(next(iter((present or supplied).values())))
        masks, branch_encodings = {}, {}
        for name, width in self.encoder_dims.items():
            has_mask = name in present and name in supplied
            mask = present[name] if has_mask else np.full(batch_size, name in supplied)
            masks[name] = self._to_device(mask)
            if name not in supplied:
                branch_encodings[name] = torch.zeros(batch_size, width, device=masks[name].device)
            elif supplied[name].shape[1:] != (width,):
                raise ValueError(
                    f'the encoding of "{name}" has shape {list(supplied[name].shape)}, but '
                    f"encoder_dims[{name!r}]={width} requires [batch, {width}]."
                )
            elif name in encoded and has_mask:
                branch_encodings[name] = self._scatter_present_rows(encoded[name], mask)
            else:
                branch_encodings[name] = supplied[name]
        output = self.top(branch_encodings, masks)
        if return_fused:
            return output
        if not self._returns_mapping:
            return output.outputs
        logits = output.outputs.split(list(self.output_dims.values()), dim=1)
        return dict(zip(self.output_dims, logits, strict=True))

    def _scatter_present_rows(self, rows: Tensor, mask: Tensor | np.ndarray) -> Tensor:
        """Map [batch, width] or [present samples, width] to [batch, width], with zeros in absent rows."""
        # Indexing a device tensor with a boolean mask would synchronize with the host.
        indices = self._to_device(mask.nonzero()[:, 0] if isinstance(mask, Tensor) else np.flatnonzero(mask))
        scattered = rows.new_zeros(len(mask), rows.shape[1])
        scattered[indices] = rows[indices] if len(rows) > len(indices) else rows
        return scattered

    def _to_device(self, value: Any) -> Tensor:
        parameter = next(self.top.parameters(), None)
        hardware = Hardware(torch.device("cpu") if parameter is None else parameter.device, bfloat16=False)
        return hardware.to_device(value if isinstance(value, Tensor) else np.asarray(value))


def _assemble_head(
    fusion: str | nn.Module, encoder_dims: Mapping[str, int], output_dims: Mapping[str, int]
) -> FusionHead:
    """Wrap `fusion` in the linear projections that it requires and one linear layer per head."""
    spec = configure_component("fusions", {"kind": fusion}, ("fusion",)) if isinstance(fusion, str) else None
    widths = dict(encoder_dims)
    if getattr(spec.component if spec else fusion, "equal_widths", False):
        widths = dict.fromkeys(widths, next(iter(widths.values())))
    projections = [
        nn.Identity() if widths[name] == dim else nn.Linear(dim, widths[name])
        for name, dim in encoder_dims.items()
    ]
    module: Any = (
        spec.build(widths=widths, token_widths={}, classes=sum(output_dims.values())) if spec else fusion
    )
    heads: list[nn.Module] = [nn.Identity()]
    if not getattr(module, "gives_logits", False):
        fused_width = getattr(module, "width", None) or _infer_fused_width(module, widths)
        heads = [nn.Linear(fused_width, dim) for dim in output_dims.values()]
    elif len(output_dims) > 1:
        raise ValueError(
            f"fusion={type(module).__name__} returns logits, so it cannot feed the heads "
            f"{list(output_dims)}. Pass an integer output_dim, or another fusion."
        )
    uses_tokens = "tokens" in inspect.signature(module.forward).parameters
    adapters = {name: nn.Identity() for name in widths}
    return FusionHead(adapters, projections, module, heads, uses_tokens=uses_tokens)


@torch.no_grad()
def _infer_fused_width(fusion: nn.Module, widths: Mapping[str, int]) -> int:
    """Return the output width of a fusion that has no `width` attribute, from one forward pass."""
    was_training = fusion.training
    encodings = {name: torch.zeros(1, width) for name, width in widths.items()}
    output = fusion.eval()(encodings, dict.fromkeys(widths, torch.tensor([True])))
    fusion.train(was_training)
    return (output.output if isinstance(output, Fused) else output).shape[1]
