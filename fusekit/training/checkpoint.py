"""Saves the training state after every epoch, so that a resumed run reaches the same weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusekit.core.errors import FusekitError
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.serialization import deserialize_value, serialize_value
from fusekit.inference.backends.torch_branch import TorchBranch


def copy_trainable_state(model: nn.Module) -> dict[str, Tensor]:
    """Return a CPU copy of the state dict of `model`, without its frozen encoders."""
    frozen_prefixes = tuple(
        f"{name}."
        for name, module in model.named_modules()
        if isinstance(module, TorchBranch) and module.frozen
    )
    weights = model.state_dict().items()
    return {
        name: tensor.detach().cpu().clone()
        for name, tensor in weights
        if not name.startswith(frozen_prefixes)
    }


@dataclass
class TrainingState:
    """The metrics of the completed epochs, and the weights after the best epoch."""

    history: list[dict[str, float]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_metrics(self) -> dict[str, float]:
        return self.history[self.best_epoch - 1]

    def save(self, path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        moments = {
            index: {name: value.cpu() for name, value in state.items() if value is not None}
            for index, state in optimizer.state_dict()["state"].items()
        }
        saved = {"history": self.history, "best_epoch": self.best_epoch, "best": self.best_weights}
        saved |= {"weights": copy_trainable_state(model), "moments": moments}
        with write_atomically(path, durable=True) as staging_path:
            staging_path.write_bytes(serialize_value(saved))

    @classmethod
    def restore(cls, path: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> "TrainingState":
        """Load `path` into `model` and `optimizer`. Return an empty state if it does not exist."""
        if not path.exists():
            return cls()
        try:
            saved = deserialize_value(path.read_bytes())
        except Exception as error:
            raise FusekitError(f"{path} is damaged ({error}). Use --overwrite.") from None
        model.load_state_dict(_to_tensors(saved["weights"]), strict=False)
        groups = optimizer.state_dict()["param_groups"]
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        # Fused optimisers require a parameter and its moments to have the same memory layout.
        moments = {
            int(index): {
                name: torch.empty_like(parameters[int(index)]).copy_(value) if value.ndim else value
                for name, value in _to_tensors(state).items()
            }
            for index, state in saved["moments"].items()
        }
        optimizer.load_state_dict({"state": moments, "param_groups": groups})
        return cls(saved["history"], saved["best_epoch"], _to_tensors(saved["best"]))


def _to_tensors(arrays: dict[str, Any]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
