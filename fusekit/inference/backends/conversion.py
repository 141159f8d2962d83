"""Conversion of a torch module to an `OnnxGraph` that is verified against the module's outputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy

import numpy as np
import onnx
from onnx import helper, numpy_helper
from torch import nn

from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.fingerprint import compute_code_version
from fusekit.inference.backends import quantization, tracing
from fusekit.inference.backends.interface import Arrays
from fusekit.inference.backends.onnx_graph import INPUT_PREFIX, STATE_PREFIX, WEIGHT_PREFIX, OnnxGraph
from fusekit.inference.backends.onnx_session import (
    describe_missing_runtime,
    import_onnxruntime,
    verify_outputs,
)
from fusekit.inference.backends.tracing import MODULE_PREFIX, DynamicAxes, TraceableModule

# Relative to the L2 norm of the expected output.
FLOAT_TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 0.1
MIN_QUANTIZED_WEIGHTS = 20_000_000


class NotExportableError(Exception):
    """A module cannot be converted to an ONNX graph. The message is the reason."""


def get_converter_version() -> str:
    """Return a hash of the source code and the library versions that determine a converted graph."""
    _require_runtime()
    return compute_digest(
        compute_code_version(NotExportableError), onnx.__version__, import_onnxruntime().__version__
    )


def _require_runtime() -> None:
    """Raise `NotExportableError` without ONNX Runtime, since no graph could be verified."""
    if reason := describe_missing_runtime():
        raise NotExportableError(reason)


def get_numpy_weights(module: nn.Module) -> dict[str, np.ndarray]:
    return {name: tensor.cpu().contiguous().numpy() for name, tensor in module.state_dict().items()}


def restore_graph(record: State, module: nn.Module, state: State) -> OnnxGraph:
    """Rebuild a graph from the `record` that `convert_module` produced for `module` and `state`."""
    return OnnxGraph(
        record, quantization.quantize_weights(get_numpy_weights(module), record["quantized"]), state
    )


def convert_module(
    traceable: TraceableModule,
    probes: Sequence[Arrays],
    state: State,
    *,
    is_sequence: bool = False,
    allow_quantization: bool = False,
    allow_batching: bool = False,
) -> OnnxGraph:
    """Convert `traceable`, or raise `NotExportableError` if no exporter reproduces its outputs on `probes`.

    Args:
        traceable: The module, with its final weights.
        probes: One-row feeds. The first is traced, and all are verified.
        state: The fitted state. A weight that duplicates one of its arrays is read from there.
        is_sequence: Make axis 1 of each input dynamic, even if it is constant in `probes`.
        allow_quantization: Store a large module's linear layers in int8.
        allow_batching: Mark the graph as `batched` if it also reproduces `probes` as one batch.
    """
    _require_runtime()
    axes = tracing.find_dynamic_axes(probes, is_sequence=is_sequence)
    tracer_axes = {name: [0, *axes[name]] for name in axes} if allow_batching else axes
    exporters = (
        lambda: tracing.export_with_tracer(traceable, probes[0], tracer_axes, INPUT_PREFIX),
        lambda: _export_with_weight_inputs(traceable, probes[0], axes),
    )
    with _move_to_cpu(traceable), tracing.enter_export_mode(traceable):
        for export_model in exporters:
            try:
                expected = [traceable.compute_outputs(probe)[0] for probe in probes]
                model, width, graph = export_model(), expected[0].shape[1], None
                if allow_quantization:
                    # If int8 exceeds its tolerance, the weights stay in float32.
                    with suppress(ValueError, FusekitError):
                        candidate = _bind_weights(deepcopy(model), traceable, state, width, quantize=True)
                        graph = _verify_graph(candidate, probes, expected)
                graph = graph or _verify_graph(
                    _bind_weights(model, traceable, state, width), probes, expected
                )
                if allow_batching:
                    _enable_batching(graph, probes, expected)
                return graph
            except Exception as error:
                cause = tracing.describe_root_cause(error)
    raise NotExportableError(cause)


def _export_with_weight_inputs(
    traceable: TraceableModule, example: Arrays, axes: DynamicAxes
) -> onnx.ModelProto:
    """Export with dynamo, and turn the weights into graph inputs as `export_with_tracer` does."""
    program = tracing.export_with_dynamo(
        traceable, example, axes, INPUT_PREFIX, opset_version=tracing.OPSET, optimize=False
    )
    graph = program.model.graph
    for name in sorted(graph.initializers.keys() & traceable.state_dict().keys()):
        graph.inputs.append(graph.initializers.pop(name))
    return program.model_proto


@contextmanager
def _move_to_cpu(module: nn.Module) -> Iterator[None]:
    device = next((tensor.device for tensor in module.state_dict().values()), "cpu")
    try:
        module.cpu()
        yield
    finally:
        module.to(device)


def _verify_graph(graph: OnnxGraph, probes: Sequence[Arrays], expected: Sequence[np.ndarray]) -> OnnxGraph:
    tolerance = QUANTIZED_TOLERANCE if graph.record["quantized"] else FLOAT_TOLERANCE
    verify_outputs([graph.run(probe) for probe in probes], expected, tolerance, min_norm=0.01)
    return graph


def _enable_batching(graph: OnnxGraph, probes: Sequence[Arrays], expected: Sequence[np.ndarray]) -> None:
    """Set `batched` in the graph's record unless it fails on the concatenation of `probes`."""
    graph.record["batched"] = True
    try:
        batch = {name: np.concatenate([probe[name] for probe in probes]) for name in probes[0]}
        _verify_graph(graph, [batch], [np.concatenate(expected)])
    except (ValueError, FusekitError):
        graph.record["batched"] = False


def _bind_weights(
    model: onnx.ModelProto, traceable: TraceableModule, state: State, width: int, *, quantize: bool = False
) -> OnnxGraph:
    """Replace the weight inputs of `model` with initializers that refer to the run's weights or `state`."""
    graph, weights = model.graph, get_numpy_weights(traceable.module)
    tensors = {name.removeprefix(MODULE_PREFIX): tensor for name, tensor in traceable.state_dict().items()}
    weight_inputs = [node for node in graph.input if not node.name.startswith(INPUT_PREFIX)]
    used_names = [node.name.removeprefix(MODULE_PREFIX) for node in weight_inputs]
    for weight_input in weight_inputs:
        graph.input.remove(weight_input)
    del graph.value_info[:]

    candidates = {MODULE_PREFIX + name: weights[name] for name in used_names if name in weights}
    layers = quantization.find_linear_layers(graph, candidates)
    quantized = []
    if quantize and sum(candidates[name].size for name in layers) >= MIN_QUANTIZED_WEIGHTS:
        quantized = [name.removeprefix(MODULE_PREFIX) for name in layers]
        quantization.quantize_graph(model, layers)
        weights = quantization.quantize_weights(weights, quantized)
        used_names = [name for name in used_names if name not in quantized]
        used_names += [name + suffix for name in quantized for suffix in quantization.SUFFIXES]

    external, renames = {}, {}
    for name in used_names:
        if name in weights and weights[name].ndim:
            renames[MODULE_PREFIX + name] = WEIGHT_PREFIX + name
            external[WEIGHT_PREFIX + name] = weights[name]
        elif key := _find_state_key(state, array := tensors[name].detach().numpy()):
            external[STATE_PREFIX + key] = state[key]
            _insert_cast(graph, STATE_PREFIX + key, MODULE_PREFIX + name, array.dtype)
        else:
            graph.initializer.append(numpy_helper.from_array(array, MODULE_PREFIX + name))
    for node in _list_nodes(graph):
        node.input[:] = [renames.get(name, name) for name in node.input]
    graph.initializer.extend(_declare_external_tensor(name, array) for name, array in external.items())
    proto = np.frombuffer(model.SerializeToString(), np.uint8)
    record = {"proto": proto, "outside": list(external), "width": width, "quantized": quantized}
    return OnnxGraph(record, weights, state)


def _list_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Return the nodes of `graph` and of its subgraphs."""
    subgraphs = (field.g for node in graph.node for field in node.attribute if field.HasField("g"))
    return [*graph.node, *(node for subgraph in subgraphs for node in _list_nodes(subgraph))]


def _find_state_key(state: State, array: np.ndarray) -> str | None:
    """Return the key of the array in `state` that equals `array`, or `None`."""
    arrays = ((key, value) for key, value in state.items() if isinstance(value, np.ndarray) and value.ndim)
    return next((key for key, value in arrays if np.array_equal(value, array)), None)


def _insert_cast(graph: onnx.GraphProto, source: str, name: str, dtype: np.dtype) -> None:
    """Define tensor `name` as `source` cast to `dtype`. For an embedding table, cast only gathered rows."""
    tensor_type = helper.np_dtype_to_tensor_dtype(dtype)
    consumers = [node for node in _list_nodes(graph) if name in node.input]
    if len(consumers) == 1 and consumers[0].op_type == "Gather" and consumers[0] in graph.node:
        [gather] = consumers
        cast = helper.make_node("Cast", [f"{name}:rows"], gather.output, to=tensor_type)
        gather.input[0], gather.output[0] = source, f"{name}:rows"
        graph.node.insert(list(graph.node).index(gather) + 1, cast)
    else:
        graph.node.insert(0, helper.make_node("Cast", [source], [name], to=tensor_type))


def _declare_external_tensor(name: str, array: np.ndarray) -> onnx.TensorProto:
    """Return an initializer with the shape and dtype of `array`, whose data the session supplies."""
    tensor = onnx.TensorProto(
        name=name,
        dims=array.shape,
        data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
        data_location=onnx.TensorProto.EXTERNAL,
    )
    tensor.external_data.add(key="location", value="supplied")
    return tensor
