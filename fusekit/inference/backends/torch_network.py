"""The torch backend: a `FusionModel` built from a config."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusekit.core.config.resolve import Config
from fusekit.core.interfaces.tasks import Task
from fusekit.inference.backends.conversion import convert_module
from fusekit.inference.backends.interface import Arrays, Network, NetworkOutput
from fusekit.inference.backends.onnx_graph import ENCODING_PREFIX, PRESENT_PREFIX, OnnxGraph
from fusekit.inference.backends.probes import make_head_probes
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.backends.tracing import TraceableModule
from fusekit.models.builder import build_fusion_head
from fusekit.models.fusion_model import FusionModel
from fusekit.models.heads import FusionHead, Tensors


class TorchNetwork(Network, FusionModel):
    """A `FusionModel` over initialized `branches`, with a new fusion head for `config` and `task`."""

    branches: dict[str, TorchBranch]

    def __init__(self, config: Config, branches: Sequence[TorchBranch], task: Task) -> None:
        super().__init__(
            {branch.name: branch for branch in branches},
            encoder_dims={branch.name: branch.width for branch in branches},
            fusion=build_fusion_head(config, {branch.name: branch.encoder for branch in branches}, task),
            output_dim=len(task.outputs),
        )
        self.branches = {branch.name: branch for branch in branches}
        self.hardware = branches[0].hardware
        self.batch_size = self.hardware.batch_size
        self.engine = f"torch on {self.hardware.device.type}"
        self.to(self.hardware.device).eval()

    def get_trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def to_module(self) -> FusionModel:
        """Return a `FusionModel` with the same parameters and weight keys, but no fixed device or cache."""
        encoders = {
            name: nn.Sequential(OrderedDict(encoder=branch.encoder)) for name, branch in self.branches.items()
        }
        [output_dim] = self.output_dims.values()
        module = FusionModel(encoders, encoder_dims=self.encoder_dims, fusion=self.top, output_dim=output_dim)
        return module.eval()

    def export_fusion_head(self) -> OnnxGraph:
        """Convert `top` to the head graph of an `OnnxNetwork`, or raise `NotExportableError`."""

        def run_head(head: FusionHead, feed: Tensors) -> Tensor:
            encodings = {name: feed[ENCODING_PREFIX + name] for name in self.branches}
            outputs, fused = head(encodings, {name: feed[PRESENT_PREFIX + name] for name in self.branches})
            return torch.cat([outputs, fused.output], 1)

        probes = make_head_probes(self.encoder_dims)
        traceable = TraceableModule(self.top, list(probes[0]), run_head)
        return convert_module(traceable, probes, {}, allow_batching=True)

    @torch.no_grad()
    def score_encodings(
        self, encodings: Arrays, present: Arrays | None = None, top: FusionHead | None = None
    ) -> NetworkOutput:
        """Score `encodings` as `Network.score_encodings` specifies, with `top` replacing `self.top`."""
        arrays = self._fill_omitted_branches(encodings, present)
        with self.hardware.lock_device():
            outputs, fused = (top or self.top)(*map(self.hardware.to_device, arrays))
            weights = {name: values.cpu().numpy() for name, values in fused.weights.items()}
            return NetworkOutput(outputs.cpu().numpy(), fused.output.cpu().numpy(), weights)

    def _to_device(self, value: Any) -> Tensor:
        return self.hardware.to_device(value)
