"""int8 quantization of the linear layers of large frozen encoders: 4 times smaller and twice as fast.

Transformer activations have outlier channels that would exhaust the int8 range. Rotating both weights and
activations by a Hadamard matrix spreads the outliers and preserves the product. Scales are per output channel
and per token, so no calibration data is needed.
"""

from collections.abc import Collection
from functools import reduce

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fusekit.inference.backends.interface import Arrays

BLOCK_SIZE = 32
HADAMARD = (reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5) / BLOCK_SIZE**0.5).astype(np.float32)
INT8_MAX = 127
SUFFIXES = INT8_SUFFIX, SCALES_SUFFIX = ":int8", ":scales"
CONTRIB_DOMAIN = "com.microsoft"
CONSTANTS = {
    "int8/blocks": np.array([-1, BLOCK_SIZE]),
    "int8/hadamard": HADAMARD,
    "int8/last_axis": np.array([-1]),
    "int8/epsilon": np.array(1e-20, np.float32),
    "int8/step": np.array(1 / INT8_MAX, np.float32),
    "int8/zero_point": np.array(INT8_MAX + 1, np.uint8),
}


def _rotate_weight(weight: np.ndarray) -> np.ndarray:
    """Multiply each input block of an [outputs, inputs] `weight` by `HADAMARD`, which is its own inverse."""
    return (weight.reshape(-1, BLOCK_SIZE) @ HADAMARD).reshape(weight.shape)


def quantize_weights(weights: Arrays, names: Collection[str]) -> dict[str, np.ndarray]:
    """Replace each of `names` in `weights` with an [inputs, outputs] int8 matrix and [outputs] scales."""
    stored = {name: array for name, array in weights.items() if name not in names}
    for name in names:
        rotated = _rotate_weight(weights[name])
        # Without VNNI, x86 accumulates adjacent products in 16 bits, so their sum must not saturate.
        pair_sums = rotated[:, ::2] + rotated[:, 1::2]
        scales = np.maximum(np.abs(rotated).max(1, initial=1e-20), np.abs(pair_sums).max(1)) / INT8_MAX
        rotated /= scales[:, None]
        stored[name + INT8_SUFFIX] = np.ascontiguousarray(rotated.round().astype(np.int8).T)
        stored[name + SCALES_SUFFIX] = scales
    return stored


def is_quantized(name: str) -> bool:
    return name.endswith(SUFFIXES)


def dequantize_weights(stored: Arrays) -> dict[str, np.ndarray]:
    """Invert `quantize_weights`, up to rounding error."""
    weights = dict(stored)
    for name in [name.removesuffix(INT8_SUFFIX) for name in stored if name.endswith(INT8_SUFFIX)]:
        weights[name] = _rotate_weight(
            (weights.pop(name + INT8_SUFFIX) * weights.pop(name + SCALES_SUFFIX)).T
        )
    return weights


def find_linear_layers(graph: onnx.GraphProto, tensors: Arrays) -> dict[str, onnx.NodeProto]:
    """Map each of `tensors` that is used only as a linear layer's weight to that layer's `MatMul` node."""
    consumers: dict[str, list[onnx.NodeProto]] = {}
    for node in graph.node:
        for name in node.input:
            consumers.setdefault(name, []).append(node)

    def get_sole_consumer(name: str, operator: str) -> onnx.NodeProto | None:
        nodes = consumers.get(name, [])
        return nodes[0] if [(node.op_type, node.input[-1]) for node in nodes] == [(operator, name)] else None

    layers = {}
    for name, array in tensors.items():
        is_eligible = array.ndim == 2 and array.dtype == np.float32 and array.shape[1] % BLOCK_SIZE == 0
        transpose = get_sole_consumer(name, "Transpose") if is_eligible else None
        if transpose and (matmul := get_sole_consumer(transpose.output[0], "MatMul")):
            layers[name] = matmul
    return layers


def quantize_graph(model: onnx.ModelProto, layers: dict[str, onnx.NodeProto]) -> None:
    """Replace the `layers` of `model` with int8 matmuls over the tensors from `quantize_weights`."""
    weight_by_output = {node.output[0]: name for name, node in layers.items()}
    nodes, quantized_activations = [], set()
    for node in model.graph.node:
        if name := weight_by_output.get(node.output[0]):
            activation, output = node.input[0], node.output[0]
            if activation not in quantized_activations:  # Query, key and value projections have one input.
                quantized_activations.add(activation)
                nodes += _make_quantization_nodes(activation)
            operands = [f"{activation}:bytes", name + INT8_SUFFIX, "int8/step", name + SCALES_SUFFIX]
            operands.append("int8/zero_point")
            nodes += [
                helper.make_node("MatMulIntegerToFloat", operands, [f"{name}:out"], domain=CONTRIB_DOMAIN),
                helper.make_node("Mul", [f"{name}:out", f"{activation}:scale"], [output]),
            ]
        elif layers.keys().isdisjoint(node.input):
            nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in CONSTANTS.items())
    model.opset_import.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))


def _make_quantization_nodes(tensor: str) -> list[onnx.NodeProto]:
    """Return nodes that rotate the float `tensor` and output `TENSOR:bytes` and a per-row `TENSOR:scale`."""
    steps = [
        ("shape", "Shape", [tensor]),
        ("blocks", "Reshape", [tensor, "int8/blocks"]),
        ("rotated_blocks", "MatMul", [f"{tensor}:blocks", "int8/hadamard"]),
        ("rotated", "Reshape", [f"{tensor}:rotated_blocks", f"{tensor}:shape"]),
        ("abs", "Abs", [f"{tensor}:rotated"]),
        ("max", "ReduceMax", [f"{tensor}:abs", "int8/last_axis"]),
        ("scale", "Max", [f"{tensor}:max", "int8/epsilon"]),
        ("normalized", "Div", [f"{tensor}:rotated", f"{tensor}:scale"]),
        ("bytes", "QuantizeLinear", [f"{tensor}:normalized", "int8/step", "int8/zero_point"]),
    ]
    return [helper.make_node(operator, inputs, [f"{tensor}:{name}"]) for name, operator, inputs in steps]
