"""An ONNX graph whose weights are stored outside its protobuf."""

import hashlib
import threading
from functools import cached_property
from typing import Any

import numpy as np

from fusekit.core.errors import FusekitError, summarize_error
from fusekit.core.interfaces.contracts import State
from fusekit.inference.backends.interface import Arrays
from fusekit.inference.backends.onnx_session import create_session

# Tensor names in a saved graph start with their origin.
INPUT_PREFIX, WEIGHT_PREFIX, STATE_PREFIX = "input/", "weight/", "state/"
ENCODING_PREFIX, PRESENT_PREFIX = "encoding/", "present/"


def build_head_feed(encodings: Arrays, present: Arrays) -> dict[str, np.ndarray]:
    """Name each branch's `encodings` and `present` mask as inputs of the fusion head's graph."""
    feed = {ENCODING_PREFIX + name: rows for name, rows in encodings.items()}
    return feed | {PRESENT_PREFIX + name: mask for name, mask in present.items()}


class OnnxGraph:
    """A thread-safe graph that runs on the calling thread. Its session is created on first use.

    Args:
        record: The serialized `proto`, the names of its external tensors (`outside`), the output `width`,
            and `batched`, which is true if the graph accepts more than one row.
        weights: The module's weights as stored in a run.
        state: The encoder's fitted state, whose arrays may also be external tensors.
    """

    def __init__(self, record: State, weights: Arrays, state: State) -> None:
        self.record, self.weights, self.width = record, weights, record["width"]
        tensors = {WEIGHT_PREFIX + name: array for name, array in weights.items()}
        tensors |= {STATE_PREFIX + name: value for name, value in state.items()}
        self._initializers = {name: tensors[name] for name in record["outside"]}
        self._session: Any = None
        self._input_names: list[str] = []
        self._session_lock = threading.Lock()

    @property
    def is_batched(self) -> bool:
        return self.record.get("batched", False)

    @cached_property
    def checksum(self) -> str:
        content = hashlib.sha256(self.record["proto"])
        for array in self._initializers.values():
            content.update(array.data)
        return content.hexdigest()

    def run(self, feed: Arrays) -> np.ndarray:
        """Map the named [rows, ...] arrays of `feed` to [rows, width], row by row unless `is_batched`."""
        row_count = len(next(iter(feed.values())))
        if self.is_batched or row_count == 1:
            return self._run_session(feed)
        outputs = np.zeros((row_count, self.width), np.float32)
        for index in range(row_count):
            outputs[index] = self._run_session({name: rows[index : index + 1] for name, rows in feed.items()})
        return outputs

    def _run_session(self, feed: Arrays) -> np.ndarray:
        try:
            with self._session_lock:
                if self._session is None:
                    proto = self.record["proto"].tobytes()
                    self._session = create_session(proto, self._initializers, thread_count=1)
                    self._input_names = [node.name for node in self._session.get_inputs()]
            inputs = {name: feed[name.removeprefix(INPUT_PREFIX)] for name in self._input_names}
            return self._session.run(None, inputs)[0]
        except Exception as error:
            raise FusekitError(
                f"ONNX Runtime cannot run the network ({summarize_error(error)}). Use --engine torch."
            ) from error
