"""Construction of the adapters, fusion and head that a config describes."""

from collections.abc import Mapping

from torch import nn

from fusekit.core.config.resolve import Config
from fusekit.core.config.schema import HeadSection
from fusekit.core.interfaces.networks import Adapter, Encoder
from fusekit.core.interfaces.tasks import Task
from fusekit.core.options import configure_component, create
from fusekit.models.heads import FusionHead
from fusekit.models.ridge_head import RidgeHead, has_closed_form
from fusekit.models.tokens import TokenAdapter, get_pooled_width, get_token_limits


def build_fusion_head(config: Config, encoders: Mapping[str, Encoder], task: Task) -> FusionHead:
    """Build the layers of `config` that follow `encoders`, with one output per entry of `task.outputs`."""
    output_dim, token_limits = len(task.outputs), get_token_limits(config.fusion)
    needs_equal_widths = config.fusion.component.equal_widths
    common_width = config.width if needs_equal_widths else None
    adapters, projections, widths, token_widths = {}, [], {}, {}
    for name, encoder in encoders.items():
        branch = config.branches[name]
        spec = branch.adapter or configure_component("adapters", {"kind": "identity"})
        adapter: Adapter = spec.build(in_width=get_pooled_width(encoder), out_width=common_width)
        common_width = (common_width or adapter.width) if needs_equal_widths else None
        widths[name] = common_width or adapter.width
        projections.append(
            nn.Identity()
            if widths[name] == adapter.width
            else create("adapters", "linear", in_width=adapter.width, out_width=common_width)
        )
        if token_limits and encoder.token_width:
            adapter = TokenAdapter(adapter, encoder, token_limits, frozen=branch.frozen)
            token_widths[name] = adapter.output_layout.token_width
        adapters[name] = adapter
    fusion = config.fusion.build(widths=widths, token_widths=token_widths, classes=output_dim, loss=task.loss)
    ridge_head = RidgeHead(list(widths), fusion.width, output_dim) if has_closed_form(config, task) else None
    head = (
        nn.Identity()
        if ridge_head or fusion.gives_logits
        else _build_output_head(fusion.width, output_dim, config.settings.head)
    )
    return FusionHead(
        adapters, projections, fusion, [head], ridge_head=ridge_head, uses_tokens=bool(token_limits)
    )


def _build_output_head(input_dim: int, output_dim: int, settings: HeadSection) -> nn.Module:
    if not settings.hidden:
        return nn.Linear(input_dim, output_dim)
    # Zingaro et al. (2020) use no activation between the two layers.
    return nn.Sequential(
        nn.Dropout(settings.dropout),
        nn.Linear(input_dim, settings.hidden),
        nn.Dropout(settings.dropout),
        nn.Linear(settings.hidden, output_dim),
    )
