"""Saving and loading of the torch backend's models."""

import logging
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
import tomli_w
import torch

from fusekit.core.config.resolve import BaseConfig, Config
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.tasks import Task
from fusekit.core.storage.serialization import serialize_value
from fusekit.inference.backends.conversion import NotExportableError
from fusekit.inference.backends.onnx_session import describe_missing_runtime
from fusekit.inference.backends.quantization import dequantize_weights, is_quantized
from fusekit.inference.backends.torch_branch import build_branches
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.predictor import Predictor
from fusekit.inference.run import directory as files
from fusekit.inference.run.directory import InMemoryRun, Run, write_json
from fusekit.inference.run.graphs import extract_network_config, get_encoder_prefix
from fusekit.models.device import Hardware

logger = logging.getLogger(__name__)


def write_run(directory: Path, run: InMemoryRun, predictor: Predictor[TorchNetwork]) -> None:
    """Trace the graphs of `predictor`, and write all run files except the report to `directory`."""
    model, postprocessor, cascade = predictor.model, predictor.postprocessor, predictor.cascade
    (directory / files.CONFIG_FILE).write_text(tomli_w.dumps(run.table), encoding="utf-8")
    if unsupported_reason := _write_network(model, run.config(), directory):
        logger.info(
            "This run predicts through torch, which is slower to start, since %s.", unsupported_reason
        )
    fitted_state = {
        "branches": {name: branch.state for name, branch in model.branches.items()},
        "task": run.task_state,
        "calibrations": postprocessor.calibrations,
        "novelty": asdict(postprocessor.ood_detector),
        "boundaries": postprocessor.boundary_model and postprocessor.boundary_model.to_state(),
    }
    (directory / files.FITTED_FILE).write_bytes(serialize_value(fitted_state))
    write_json(directory / files.METRICS_FILE, run.metrics)
    write_json(directory / files.PREDICTIONS_FILE, run.predictions, indent=None)
    write_json(directory / files.HISTORY_FILE, run.history)
    write_json(directory / files.SPLIT_FILE, run.split, indent=None)
    cascade_fields = {"stages": cascade.stages, "exit_thresholds": cascade.thresholds}
    write_json(directory / files.MANIFEST_FILE, run.manifest.model_dump() | cascade_fields)


def _write_network(model: TorchNetwork, config: BaseConfig, directory: Path) -> str | None:
    """Write the weights and graphs of `model`. Return why prediction requires torch, or `None`."""
    weights = model.state_dict()
    graphs: State = {"config": extract_network_config(config.to_dict()), "branches": {}, "obstacle": None}
    for index, (name, branch) in enumerate(model.branches.items()):
        try:
            onnx_branch = branch.export_onnx()
        except NotExportableError as error:
            graphs["obstacle"] = f'its encoder "{branch.config.encoder.kind}" has no ONNX graph ({error})'
            continue
        prefix = get_encoder_prefix(index)
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(prefix)}
        weights |= {prefix + key: torch.from_numpy(array) for key, array in onnx_branch.graph.weights.items()}
        graphs["branches"][name] = {
            "graph": onnx_branch.graph.record,
            "prefix": prefix,
            "inputs": branch.input_spec.inputs,
            "prepared_key": onnx_branch.prepared_key,
        }
    if describe_missing_runtime():
        graphs["obstacle"] = "it was trained without onnxruntime"
    elif not graphs["obstacle"]:
        try:
            graphs["top"] = model.export_fusion_head().record
        except NotExportableError as error:
            graphs["obstacle"] = f"its fusion or an adapter has no ONNX graph ({error})"
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in weights.items()}
    (directory / files.WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
    (directory / files.GRAPHS_FILE).write_bytes(serialize_value(graphs))
    return describe_missing_runtime() or graphs["obstacle"]


def load_model(
    run: Run, config: Config, states: Mapping[str, State], task: Task, device: str
) -> TorchNetwork:
    """Build the network of `config` on `device`, and load the dequantized weights of `run`."""
    model = _build_network(config, states, task, device)
    try:
        weights = safetensors.torch.load_file(run.directory / files.WEIGHTS_FILE)
    except (OSError, safetensors.SafetensorError) as error:
        raise run.make_read_error(files.WEIGHTS_FILE, error) from None
    quantized = {name: weights.pop(name).numpy() for name in list(weights) if is_quantized(name)}
    weights |= {name: torch.from_numpy(array) for name, array in dequantize_weights(quantized).items()}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise FusekitError(
            f"{run.directory}: the weights do not fit the model. Its config, or one of its plugins, has "
            f"changed since training. {str(error).splitlines()[-1].strip()}"
        ) from None
    return model


def copy_model(model: TorchNetwork, config: Config, task: Task) -> TorchNetwork:
    """Rebuild `model` on the CPU. `deepcopy` would fail on its locks and ONNX Runtime sessions."""
    copy = _build_network(
        config, {name: branch.state for name, branch in model.branches.items()}, task, "cpu"
    )
    copy.load_state_dict(model.state_dict())
    return copy


def _build_network(config: Config, states: Mapping[str, State], task: Task, device: str) -> TorchNetwork:
    branches = build_branches(config, Hardware.select_device(device, "float32"))
    for branch in branches:
        branch.setup(states[branch.name], pretrained=False)
    return TorchNetwork(config, branches, task)
