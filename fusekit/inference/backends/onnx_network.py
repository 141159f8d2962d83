"""The ONNX Runtime backend. It does not import torch."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.preparation import Preparation
from fusekit.core.parallel import map_parallel
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.fingerprint import compute_code_version
from fusekit.data.reader import InputSpec
from fusekit.inference.backends.interface import Arrays, BaseBranch, Network, NetworkOutput
from fusekit.inference.backends.onnx_graph import OnnxGraph, build_head_feed
from fusekit.inference.backends.onnx_session import import_onnxruntime
from fusekit.models import CPU_BATCH_SIZE


class OnnxBranch(BaseBranch):
    """A branch that consists of a `Preparation` and an encoder graph.

    Args:
        options: The encoder's config table.
        prepared_key: The cache key of the branch's prepared inputs during training.
    """

    frozen = True

    def __init__(
        self,
        name: str,
        inputs: Sequence[str],
        options: State,
        preparation: Preparation,
        graph: OnnxGraph,
        prepared_key: str,
    ) -> None:
        self.name, self.input_spec, self.options = name, InputSpec(tuple(inputs), preparation.takes), options
        self.preparation, self.graph, self.prepared_key = preparation, graph, prepared_key

    @property
    def width(self) -> int:
        return self.graph.width

    @cached_property
    def cache_key(self) -> str:
        code_key, runtime_version = (
            compute_code_version(type(self.preparation)),
            import_onnxruntime().__version__,
        )
        return compute_digest(self.prepared_key, self.options, code_key, self.graph.checksum, runtime_version)

    def prepare(self, value: Any) -> Any:
        return self.preparation.prepare(value)

    def collate(self, prepared: list[Any]) -> Arrays:
        batch = self.preparation.collate(prepared)
        return batch if isinstance(batch, dict) else {"": batch}

    def encode_inputs(self, prepared: Sequence[Any]) -> np.ndarray:
        if prepared and self.graph.is_batched:
            return self.graph.run(self.collate(list(prepared)))
        # For images and text, one page per call is as fast as a batch and needs no padding.
        rows = map_parallel(lambda page: self.graph.run(self.collate([page])), prepared)
        return np.concatenate([np.zeros((0, self.width), np.float32), *rows])


class OnnxNetwork(Network):
    """Branches and a `head_graph` that returns `output_dim` head columns followed by the fusion's output."""

    batch_size = CPU_BATCH_SIZE
    engine = "ONNX Runtime on cpu"

    def __init__(self, branches: Mapping[str, OnnxBranch], head_graph: OnnxGraph, output_dim: int) -> None:
        self.branches, self.head_graph, self.output_dim = branches, head_graph, output_dim

    def score_encodings(self, encodings: Arrays, present: Arrays | None = None) -> NetworkOutput:
        rows = self.head_graph.run(build_head_feed(*self._fill_omitted_branches(encodings, present)))
        return NetworkOutput(rows[:, : self.output_dim], rows[:, self.output_dim :], {})
