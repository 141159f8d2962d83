"""ONNX Runtime sessions, and verification of their outputs against torch's."""

import os
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from fusekit.core.errors import FusekitError
from fusekit.inference.backends.interface import Arrays


def describe_missing_runtime() -> str | None:
    """Return why ONNX Runtime cannot be used, as a clause for a message, or `None` if it can."""
    if find_spec("onnxruntime"):
        return None
    return "onnxruntime is not installed (it comes with fusekit on Python 3.14, which is faster)"


@cache
def import_onnxruntime() -> Any:
    """Import `onnxruntime` with telemetry disabled. Raise `FusekitError` if it is not installed."""
    if reason := describe_missing_runtime():
        raise FusekitError(f"{reason}.")
    # The variable is read only on the first import. The call below covers an earlier import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


def create_session(model: bytes | Path, initializers: Arrays | None = None, *, thread_count: int = 0) -> Any:
    """Create a CPU session for `model` with external `initializers`. `thread_count=0` uses every core."""
    runtime = import_onnxruntime()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = thread_count
    # `values` must stay referenced until the session has copied them.
    values = [runtime.OrtValue.ortvalue_from_numpy(array) for array in (initializers or {}).values()]
    options.add_external_initializers(list(initializers or {}), values)
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def verify_outputs(
    actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float, *, min_norm: float
) -> float:
    """Compare ONNX Runtime's `actual` outputs with torch's, and return the last one's maximum error.

    Raise `ValueError` if an L2 error exceeds `tolerance * max(norm of the expected output, min_norm)`.
    """
    max_error = 0.0
    for output, reference in zip(actual, expected, strict=True):
        errors = np.abs(output - reference) if output.shape == reference.shape else np.array(np.inf)
        error_norm, max_error = float(np.linalg.norm(errors)), float(errors.max(initial=0))
        if not error_norm <= tolerance * max(float(np.linalg.norm(reference)), min_norm):
            raise ValueError(f"ONNX Runtime's output differs from PyTorch's by {error_norm:.3g}")
    return max_error
