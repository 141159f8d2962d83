"""Export of torch modules to ONNX, for both a run's graphs and `export --onnx`."""

import io
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fusekit.core.errors import summarize_error
from fusekit.inference.backends.interface import Arrays

OPSET = 20
MODULE_PREFIX = "module."
VALUE_ACCESS_METHODS = {"item", "tolist", "numpy", "equal", "allclose", "is_nonzero", "__contains__"}
VALUE_ACCESS_METHODS |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}
# Export mode changes process-wide state, which overlapping threads would restore in the wrong order.
_EXPORT_LOCK = threading.RLock()

DynamicAxes = Mapping[str, Sequence[int]]
"""The axes of variable length, by input name."""


class TraceableModule(nn.Module):
    """Wraps `function(module, feed)` as a module that takes the tensors `input_names` positionally.

    `function` returns a tensor, which is cast to float32, or a tuple of tensors.
    """

    def __init__(
        self, module: nn.Module, input_names: Sequence[str], function: Callable[[Any, dict[str, Tensor]], Any]
    ) -> None:
        super().__init__()
        self.module, self.input_names, self.function = module, list(input_names), function
        self.register_state_dict_post_hook(TraceableModule._add_non_persistent_tensors)
        self.eval()

    def forward(self, *tensors: Tensor) -> Any:
        result = self.function(self.module, dict(zip(self.input_names, tensors, strict=True)))
        return result if isinstance(result, tuple) else result.float()

    def _add_non_persistent_tensors(self, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Add every tensor to `state_dict`, because the tracer inlines missing ones as constants."""
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            state_dict.setdefault(prefix + name, tensor)

    def to_arguments(self, feed: Arrays) -> tuple[Tensor, ...]:
        return tuple(torch.tensor(feed[name]) for name in self.input_names)

    @torch.no_grad()
    def compute_outputs(self, feed: Arrays) -> list[np.ndarray]:
        """Run `feed` through torch, to obtain the reference outputs for verification."""
        result = self(*self.to_arguments(feed))
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]


def find_dynamic_axes(feeds: Sequence[Arrays], *, is_sequence: bool) -> dict[str, list[int]]:
    """Return the non-batch axes whose length differs among `feeds`, plus axis 1 if `is_sequence`."""
    return {
        name: [
            axis
            for axis in range(1, array.ndim)
            if (is_sequence and axis == 1) or len({feed[name].shape[axis] for feed in feeds}) > 1
        ]
        for name, array in feeds[0].items()
    }


class _ForbidValueAccess(TorchFunctionMode):
    """Raises if Python code reads a tensor's values, which a trace would record as constants."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in VALUE_ACCESS_METHODS:
            raise ValueError("its control flow depends on the values of its input")
        return function(*args, **(kwargs or {}))


def export_with_tracer(
    traceable: TraceableModule, example: Arrays, dynamic_axes: DynamicAxes, input_prefix: str
) -> onnx.ModelProto:
    """Export with TorchScript tracing, which is ten times faster than dynamo. Weights become graph inputs."""
    with _ForbidValueAccess():
        traceable(*traceable.to_arguments(example))
    buffer: Any = io.BytesIO()
    # The exporter enables a C++ logger on startup, which would print a failed graph to stdout.
    with traceable.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False)):
        torch.onnx.export(
            traceable,
            traceable.to_arguments(example),
            buffer,
            dynamo=False,
            opset_version=OPSET,
            input_names=[input_prefix + name for name in traceable.input_names],
            dynamic_axes={
                input_prefix + name: {axis: f"{name}{axis}" if axis else "batch" for axis in axes}
                for name, axes in dynamic_axes.items()
            },
            export_params=False,
            do_constant_folding=False,
            keep_initializers_as_inputs=True,  # Prevents deduplication of weights with equal values.
        )
    return onnx.load_from_string(buffer.getvalue())


def export_with_dynamo(
    traceable: TraceableModule,
    example: Arrays,
    dynamic_axes: DynamicAxes,
    input_prefix: str = "",
    **options: Any,
) -> Any:
    """Export with `torch.export`, which takes seconds but supports more models, and return the program.

    An axis in `dynamic_axes` stays static if the module requires it. `options` go to `torch.onnx.export`.
    """
    shapes = tuple(
        {axis: torch.export.Dim.AUTO if axis else "batch" for axis in dynamic_axes[name]}
        for name in traceable.input_names
    )
    program = torch.onnx.export(
        traceable,
        traceable.to_arguments(example),
        dynamo=True,
        verbose=False,
        input_names=[input_prefix + name for name in traceable.input_names],
        dynamic_shapes=(shapes,) if any(shapes) else None,
        **options,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # The stack traces contain local paths.
    return program


class _DenseEmbeddingBag(nn.EmbeddingBag):
    """A weighted `EmbeddingBag` as a gather and a matmul, where the exporters would emit a `Loop`."""

    def forward(self, ids: Tensor, offsets: Any = None, per_sample_weights: Tensor | None = None) -> Tensor:
        if offsets is not None or per_sample_weights is None or self.padding_idx is not None:
            return super().forward(ids, offsets, per_sample_weights)
        rows = functional.embedding(ids, self.weight, max_norm=self.max_norm)
        return (per_sample_weights.unsqueeze(1) @ rows).squeeze(1)


@contextmanager
def enter_export_mode(module: nn.Module) -> Iterator[None]:
    """Substitute exportable layers in `module`, and disable gradients, logging, warnings and stderr."""
    bags = [layer for layer in module.modules() if type(layer) is nn.EmbeddingBag]
    _EXPORT_LOCK.acquire()
    disabled_level = logging.root.manager.disable
    logging.disable()
    try:
        for bag in bags:
            bag.__class__ = _DenseEmbeddingBag
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()), torch.no_grad():
            yield
    finally:
        logging.disable(disabled_level)
        for bag in bags:
            bag.__class__ = nn.EmbeddingBag
        _EXPORT_LOCK.release()


def describe_root_cause(error: BaseException) -> str:
    """Return the first line of the innermost `__cause__` of `error`, truncated to 300 characters."""
    while error.__cause__:
        error = error.__cause__
    return summarize_error(error)[:300]
