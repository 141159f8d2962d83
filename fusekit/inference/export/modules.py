"""A model and its individual branches as traceable functions of a feed."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.backends.tracing import TraceableModule
from fusekit.inference.postprocessing import Postprocessor
from fusekit.models.heads import Tensors


def wrap_branch(branch: TorchBranch, input_names: Sequence[str], adapter: nn.Module) -> TraceableModule:
    """Return a module that maps the feed entries `input_names` through `branch` and `adapter`."""
    return TraceableModule(
        nn.ModuleList([branch, adapter]),
        input_names,
        lambda layers, feed: layers[1](_encode_branch(layers[0], input_names, feed)),
    )


def wrap_network(
    network: TorchNetwork, postprocessor: Postprocessor, input_names: Mapping[str, Sequence[str]]
) -> TraceableModule:
    """Return a module that maps a feed, with `input_names` per branch, to logits and calibrated outputs."""

    def run_network(model: TorchNetwork, feed: Tensors) -> tuple[Tensor, ...]:
        branches = zip(input_names.items(), cast(Sequence[TorchBranch], model.encoders), strict=True)
        encodings = {name: _encode_branch(branch, names, feed) for (name, names), branch in branches}
        present = {name: feed[f"{name}.present"] for name in input_names}
        logits, task = model.top(encodings, present).outputs, postprocessor.task
        calibrated = dict(task.export(logits, postprocessor.get_calibration("")))
        for subset, calibration in postprocessor.calibrations.items():
            matches = [mask if name in subset.split(" + ") else ~mask for name, mask in present.items()]
            is_subset = torch.stack(matches).all(0)
            for key, values in task.export(logits, calibration).items():
                row_mask = is_subset.view(-1, *[1] * (values.ndim - 1))
                calibrated[key] = torch.where(row_mask, values, calibrated[key])
        return logits, *calibrated.values()

    return TraceableModule(network, [name for names in input_names.values() for name in names], run_network)


def _encode_branch(branch: TorchBranch, input_names: Sequence[str], feed: Tensors) -> Tensor:
    """Encode the entries `input_names` of `feed`, the last of which is the mask, to [batch, width]."""
    *array_names, mask_name = input_names
    batch = {name.removeprefix(f"{branch.name}."): feed[name] for name in array_names}
    encoding = branch.encoder(feed[branch.name] if array_names == [branch.name] else batch).float()
    # Multiplying by the mask would keep any NaN that the encoder computes from an absent row's zeros.
    return torch.where(feed[mask_name][:, None], encoding, 0)
