"""A configured encoder as a branch of the torch backend."""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusekit.core.config.resolve import BranchConfig, Config
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.networks import Encoder
from fusekit.core.interfaces.preparation import Preparation
from fusekit.core.options import ComponentSpec, OptionError
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.core.storage.fingerprint import compute_component_fingerprint
from fusekit.core.storage.serialization import serialize_value
from fusekit.data.reader import InputSpec
from fusekit.inference.backends import conversion
from fusekit.inference.backends.conversion import NotExportableError
from fusekit.inference.backends.interface import Arrays, BaseBranch
from fusekit.inference.backends.onnx_graph import OnnxGraph
from fusekit.inference.backends.onnx_network import OnnxBranch
from fusekit.inference.backends.probes import make_encoder_probes
from fusekit.inference.backends.quantization import dequantize_weights
from fusekit.inference.backends.tracing import TraceableModule
from fusekit.models.device import Hardware
from fusekit.models.tokens import wrap_token_encoder


class TorchBranch(BaseBranch, nn.Module):
    """The encoder that `config` describes, with its input specification and fitted state.

    Attributes:
        is_validated_on_unlabelled: Whether its predictions are validated on unlabelled data after training,
            which permits an early exit without text.
    """

    is_validated_on_unlabelled = False

    def __init__(
        self, name: str, config: BranchConfig, hardware: Hardware, fusion: ComponentSpec | None = None
    ) -> None:
        super().__init__()
        self.name = name
        self.config = config
        self.frozen = config.frozen
        self.hardware = hardware
        self.encoder: Encoder = wrap_token_encoder(config.encoder.build(), fusion)
        self.input_spec = InputSpec(config.inputs, self.encoder.takes)
        self.state: State = {}
        self._onnx_branch: OnnxBranch | None = None
        if len(config.inputs) > 1 and self.input_spec.takes not in ("text", "values"):
            raise OptionError(
                ("branches", name, "input"),
                f"{config.encoder.kind} takes one input, not the list {list(config.inputs)}.",
            )

    def setup(self, state: State, *, pretrained: bool) -> None:
        """Initialize the encoder from its fitted `state`, and load its initial weights if `pretrained`."""
        self.state, self._onnx_branch = state, None
        for key_name in ("_prepared_key", "cache_key"):
            vars(self).pop(key_name, None)
        self.encoder.setup(state)
        if pretrained:
            self.encoder.load_pretrained()
        if self.frozen:
            self.encoder.requires_grad_(False)
        self.to(self.hardware.device).eval()

    def enable_onnx(self) -> None:
        """Run a frozen encoder as an ONNX graph. Do nothing if it is trainable or not exportable.

        On a CPU this is faster, and it yields the same encodings as prediction from the saved run.
        """
        if self.frozen:
            with suppress(NotExportableError):
                self.attach_onnx(self.export_onnx())

    def attach_onnx(self, onnx_branch: OnnxBranch) -> None:
        """Delegate a frozen encoder to `onnx_branch`. On a GPU, load its dequantized weights instead."""
        if not self.frozen:
            return
        self._onnx_branch = onnx_branch
        vars(self).pop("cache_key", None)
        if not self._uses_onnx:
            weights = dequantize_weights(onnx_branch.graph.weights)
            self.encoder.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})

    def train(self, mode: bool = True) -> "TorchBranch":
        """Set the training `mode`. A frozen encoder stays in evaluation mode for BatchNorm and dropout."""
        return super().train(mode and not self.frozen)

    @cached_property
    def code_key(self) -> str:
        return compute_component_fingerprint(self.config.encoder, self.encoder)

    @cached_property
    def _prepared_key(self) -> str:
        return compute_digest(self.code_key, hashlib.sha256(serialize_value(self.state)).hexdigest())

    def _compute_weights_key(self) -> str:
        weights_hash = hashlib.sha256()
        with self.hardware.lock_device():
            for tensor in self.encoder.state_dict().values():
                weights_hash.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy())
        return compute_digest(self._prepared_key, weights_hash.hexdigest(), torch.__version__)

    @property
    def _uses_onnx(self) -> bool:
        return self._onnx_branch is not None and self.hardware.device.type == "cpu"

    @cached_property
    def cache_key(self) -> str:
        if self._onnx_branch and self._uses_onnx:
            return self._onnx_branch.cache_key
        if self.frozen:
            return compute_digest(self._compute_weights_key(), self.hardware.device.type)
        return self._prepared_key

    @property
    def width(self) -> int:
        return self.encoder.width

    def export_onnx(self) -> OnnxBranch:
        """Convert the branch with its current weights, or raise `NotExportableError`."""
        if self._onnx_branch:
            return self._onnx_branch
        spec, preparation = self.config.encoder, getattr(self.encoder, "preparation", None)
        if not (isinstance(preparation, Preparation) and spec.registration.entry.preparation):
            raise NotExportableError("its plugin entry declares no preparation")
        graph = self._fetch_cached_graph() if self.frozen else self._convert_encoder()
        inputs = self.input_spec.inputs
        return OnnxBranch(self.name, inputs, spec.to_dict(), preparation, graph, self._prepared_key)

    def _fetch_cached_graph(self) -> OnnxGraph:
        cache = Cache()
        key = compute_digest(self._compute_weights_key(), self.input_spec, conversion.get_converter_version())
        if record := cache.get("graphs", key):
            return conversion.restore_graph(record, self.encoder, self.state)
        graph = self._convert_encoder()
        cache.put("graphs", key, graph.record)
        return graph

    def _convert_encoder(self) -> OnnxGraph:
        try:
            probes = [self.collate([self.prepare(value)]) for value in make_encoder_probes(self.input_spec)]
        except Exception as error:
            raise NotExportableError(f"it rejects a synthetic input: {error}") from None
        return conversion.convert_module(
            TraceableModule(self.encoder, list(probes[0]), lambda encoder, feed: encoder(feed.get("", feed))),
            probes,
            self.state,
            is_sequence=self.takes_sequences,
            allow_quantization=self.frozen,
            allow_batching=self.input_spec.takes == "values",
        )

    @property
    def takes_sequences(self) -> bool:
        """Whether axis 1 of a collated batch may have any length."""
        return self.input_spec.takes not in ("image", "values")

    def prepare(self, value: Any) -> Any:
        return self.encoder.prepare(value)

    def collate(self, prepared: list[Any]) -> Arrays:
        batch = self.encoder.collate(prepared)
        tensors = {"": batch} if isinstance(batch, Tensor) else batch
        return {key: tensors[key].numpy() for key in tensors}

    @torch.no_grad()
    def encode_inputs(self, prepared: Sequence[Any]) -> np.ndarray:
        if self._onnx_branch and self._uses_onnx:
            return self._onnx_branch.encode_inputs(prepared)
        rows = [np.zeros((0, self.width), np.float32)]
        for inputs in batched(prepared, self.hardware.batch_size):
            batch = self.encoder.collate(list(inputs))
            with self.hardware.lock_device():
                rows.append(self(batch).cpu().numpy())
        return np.concatenate(rows)

    def forward(self, batch: Any) -> Tensor:
        """Encode a collated `batch` to [batch, width] in float32."""
        # Inference never autocasts: bfloat16 shifts MobileNet encodings by a fifth of their standard
        # deviation, so predictions would depend on the machine.
        with self.hardware.autocast() if self.training else nullcontext():
            encoding = self.encoder(self.hardware.to_device(batch)).float()
        if encoding.shape[1:] != (self.width,):
            raise FusekitError(
                f'the encoder "{self.config.encoder.kind}" returned {list(encoding.shape)}, '
                f"not [batch, {self.width}]. Its `width` must equal its output width."
            )
        return encoding


def build_branches(config: Config, hardware: Hardware) -> list[TorchBranch]:
    """Create one branch on `hardware` per branch that `config` uses. The caller runs `setup`."""
    return [
        TorchBranch(name, branch, hardware, config.fusion)
        for name, branch in config.get_active_branches().items()
    ]
