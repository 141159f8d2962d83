"""Selection of the torch device and of the training precision."""

import logging
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from fusekit.core.errors import ConfigError, summarize_error
from fusekit.core.parallel import cores
from fusekit.models import CPU_BATCH_SIZE, GPU_BATCH_SIZE

logger = logging.getLogger(__name__)

_GPU_LOCK = threading.RLock()


def is_distributed() -> bool:
    """Return whether torchrun started more than one process."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


@dataclass(frozen=True)
class Hardware:
    """A torch `device`, and whether training steps autocast to `bfloat16` on it."""

    device: torch.device
    bfloat16: bool

    @classmethod
    def select_device(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        """Resolve `device` and `precision`. For `auto`, prefer CUDA, then MPS, and native bfloat16."""
        availability: dict[str, Callable[[], bool]] = {
            "cuda": _is_cuda_usable,
            "mps": torch.backends.mps.is_available,
            "cpu": lambda: True,
        }
        if is_distributed():
            del availability["mps"]  # torch.distributed has no MPS backend.
        if device == "auto":
            device = next(name for name, is_available in availability.items() if is_available())
        elif device not in availability or not availability[device]():
            raise ConfigError(f'train.device: this machine has no {device} device. Use "auto".')
        if torch.get_num_threads() > cores():  # torch ignores a container's CPU quota.
            torch.set_num_threads(cores())
        use_bfloat16 = _supports_bfloat16(device) if precision == "auto" else precision == "bfloat16"
        return cls(torch.device(_get_local_gpu() if device == "cuda" else device), use_bfloat16)

    @property
    def batch_size(self) -> int:
        """The number of pages per forward pass at inference."""
        return CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE

    @property
    def sync_interval(self) -> int:
        """The number of training steps between loss reads, each of which synchronizes with a GPU."""
        return 1 if self.device.type == "cpu" else 16

    def lock_device(self) -> AbstractContextManager[Any]:
        """Serialize GPU access across threads, which bounds memory use and prevents crashes on MPS."""
        return nullcontext() if self.device.type == "cpu" else _GPU_LOCK

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def to_device(self, batch: Any) -> Any:
        """Convert a tensor, an array or a dict of them to tensors on `device`."""
        if isinstance(batch, np.ndarray):
            batch = torch.from_numpy(batch)
        if not isinstance(batch, torch.Tensor):
            return {name: self.to_device(value) for name, value in batch.items()}
        if self.device.type == "cuda" and batch.device.type == "cpu":
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device)

    def __str__(self) -> str:
        return f"{self.device.type}, {'bfloat16' if self.bfloat16 else 'float32'}"


@cache
def _is_cuda_usable() -> bool:
    """Return whether a CUDA kernel runs. `is_available` is also true for GPUs without compiled kernels."""
    if not torch.cuda.is_available():
        return False
    try:
        torch.ones(1, device=_get_local_gpu()).add(1).item()
    except RuntimeError as error:
        logger.warning("torch cannot use this machine's GPU: %s", summarize_error(error))
        return False
    return True


def _get_local_gpu() -> str:
    """Return `cuda:N` for `LOCAL_RANK`. The index is explicit because threads do not inherit it."""
    return f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % torch.cuda.device_count()}"


def _supports_bfloat16(device: str) -> bool:
    """Return whether `device` has native bfloat16. Emulation is slower than float32."""
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    capabilities: dict = getattr(torch.cpu, "get_capabilities", dict)()  # Missing in older torch versions.
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
