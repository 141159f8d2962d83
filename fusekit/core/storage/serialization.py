"""Serialize JSON values and arrays to bytes without pickle."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

JSON_TENSOR_NAME = "tree"
ARRAY_KEY = "__array__"


def serialize_value(value: Any) -> bytes:
    """Encode `value`, any nesting of JSON values and arrays, as safetensors. Tuples become lists."""
    arrays: dict[str, np.ndarray] = {}

    def encode_leaf(leaf: Any) -> Any:
        if isinstance(leaf, np.generic):
            return leaf.item()
        if not hasattr(leaf, "__array__"):
            raise TypeError(f"only JSON values and arrays can be stored, not {type(leaf).__name__}")
        name = str(len(arrays))
        arrays[name] = np.asarray(leaf.numpy() if hasattr(leaf, "numpy") else leaf, order="C")
        return {ARRAY_KEY: name}

    json_bytes = np.frombuffer(json.dumps(value, default=encode_leaf).encode(), np.uint8)
    return safetensors.numpy.save({JSON_TENSOR_NAME: json_bytes, **arrays})


def deserialize_value(data: bytes) -> Any:
    """Decode the bytes that `serialize_value` returned."""
    arrays = safetensors.numpy.load(data)
    text = arrays[JSON_TENSOR_NAME].tobytes()
    return json.loads(text, object_hook=lambda node: arrays[node[ARRAY_KEY]] if ARRAY_KEY in node else node)
