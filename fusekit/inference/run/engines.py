"""Backend selection for a saved run: ONNX Runtime on a CPU if possible, and torch otherwise."""

import os
import shutil
from importlib.util import find_spec
from typing import TYPE_CHECKING, Literal, get_args

from fusekit.core.config.resolve import BaseConfig, resolve_config
from fusekit.core.errors import FULL_INSTALL_HINT, ConfigError, FusekitError, format_suggestion
from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.tasks import Task
from fusekit.inference.backends.interface import Network
from fusekit.inference.run.directory import Run
from fusekit.inference.run.graphs import SavedGraphs

if TYPE_CHECKING:
    from fusekit.inference.backends.torch_network import TorchNetwork

Engine = Literal["auto", "onnx", "torch"]
DEVICES = ("auto", "cpu", "cuda", "mps")


def load_network(
    run: Run, config: BaseConfig, states: dict[str, State], task: Task, engine: Engine, device: str
) -> Network:
    """Load the network of `run` with the branches' fitted `states`, resolving `engine` and `device`."""
    for parameter, value, choices in (("engine", engine, get_args(Engine)), ("device", device, DEVICES)):
        if value not in choices:
            raise ConfigError(f'there is no {parameter} "{value}". {format_suggestion(value, choices)}')
    # Only an override, whose origin is None, applies: the saved device describes the training machine.
    if device == "auto" and config.layers.origins.get(("train", "device"), run.directory) is None:
        device = config.settings.train.device
    if device == "auto":
        device = "cuda" if engine != "onnx" and _is_cuda_available() else "cpu"
    if device != "cpu" and engine == "onnx":
        raise ConfigError(f'engine="onnx" runs on the CPU only. Use engine="auto" for device="{device}".')
    if device != "cpu" or engine == "torch":
        return _load_torch_network(run, config, states, task, device)
    graphs = SavedGraphs(run, config)
    if not graphs.unsupported_reason:
        return graphs.load_network(states)
    if engine == "onnx" or not find_spec("torch"):
        remedy = 'Use engine="auto"' if find_spec("torch") else FULL_INSTALL_HINT
        raise FusekitError(f"{run.directory} needs torch, since {graphs.unsupported_reason}. {remedy}.")
    network = _load_torch_network(run, config, states, task, device)
    network.engine += f", since {graphs.unsupported_reason}"
    # The run's thresholds were fitted to the encodings of the frozen encoders' graphs.
    for name, onnx_branch in graphs.load_branches(states).items():
        network.branches[name].attach_onnx(onnx_branch)
    return network


def require_torch(purpose: str) -> None:
    """Raise `FusekitError` that names `purpose` if torch is not installed."""
    if not find_spec("torch"):
        raise FusekitError(f"{purpose} needs torch, which is not installed. {FULL_INSTALL_HINT}.")


def _load_torch_network(
    run: Run, config: BaseConfig, states: dict[str, State], task: Task, device: str
) -> "TorchNetwork":
    require_torch(f'engine="torch" on device="{device}"')
    from fusekit.inference.run.weights import load_model

    return load_model(run, resolve_config(config.layers), states, task, device)


def _is_cuda_available() -> bool:
    """Return whether torch can use CUDA. Skip the slow torch import if there is no NVIDIA driver."""
    if not (
        shutil.which("nvidia-smi") and os.environ.get("CUDA_VISIBLE_DEVICES") != "" and find_spec("torch")
    ):
        return False
    from fusekit.models.device import Hardware

    return Hardware.select_device("auto", "float32").device.type == "cuda"
