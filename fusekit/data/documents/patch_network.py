"""A small convolutional network, evaluated in NumPy, that classifies the rotation of a text patch."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided
from safetensors.numpy import load_file

WEIGHTS_PATH = Path(__file__).with_name("orientation.safetensors")
LAYERS = ((6, 2), (4, 2), (3, 1), (1, 1))  # kernel, stride
ABSTENTION_PROBABILITY = 0.5


@cache
def _load_weights() -> dict[str, np.ndarray]:
    return {name: values.astype(np.float32) for name, values in load_file(WEIGHTS_PATH).items()}


def normalize_patches(patches: np.ndarray) -> np.ndarray:
    """Scale [patches, 32, 32] grey levels so that paper is 0 and ink is 1, for either polarity."""
    low, high = patches.min(axis=(1, 2), keepdims=True), patches.max(axis=(1, 2), keepdims=True)
    ink = (high - patches) / np.maximum(high - low, 32).astype(np.float32)
    is_inverted = ink.mean(axis=(1, 2)) > 0.6
    ink[is_inverted] = 1 - ink[is_inverted]
    return ink


def compute_logits(patches: np.ndarray) -> np.ndarray:
    """Map [patches, 32, 32] grey levels to [patches, 4] logits for 0, 90, 180 and 270 degrees."""
    weights = _load_weights()
    values = np.ascontiguousarray(normalize_patches(patches))[..., None]
    for layer_index, (kernel, stride) in enumerate(LAYERS):
        patch_count, side, _, channels = values.shape
        side = (side - kernel) // stride + 1
        patch_stride, row_stride, column_stride, _ = values.strides
        windows = as_strided(
            values,
            (patch_count, side, side, kernel, kernel * channels),
            (patch_stride, row_stride * stride, column_stride * stride, row_stride, values.itemsize),
        )
        # Batched small products run on this thread, whereas a large one would use the BLAS thread pool.
        values = windows.reshape(patch_count, side, side, -1) @ weights[f"{layer_index}.weight"]
        values += weights[f"{layer_index}.bias"]
        np.maximum(values, 0, out=values)
    return values.mean(axis=(1, 2)) @ weights[f"{len(LAYERS)}.weight"] + weights[f"{len(LAYERS)}.bias"]


def compute_votes(patches: np.ndarray) -> np.ndarray:
    """Return [patches, 4] votes in [0, 1]. Probabilities up to `ABSTENTION_PROBABILITY` give 0."""
    if not len(patches):
        return np.zeros((0, 4))
    logits = compute_logits(patches)
    exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
    return np.maximum(probabilities - ABSTENTION_PROBABILITY, 0) / (1 - ABSTENTION_PROBABILITY)
