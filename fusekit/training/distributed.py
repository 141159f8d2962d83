"""Coordinates the processes of a torchrun job."""

import atexit
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import broadcast_object_list, gather_object

from fusekit.core.errors import FusekitError
from fusekit.models.device import Hardware, is_distributed

# Processes wait for each other through downloads and hours of OCR.
TIMEOUT = timedelta(days=2)

_STATE_LOCK = threading.RLock()


@contextmanager
def isolate_accelerate_state() -> Iterator[None]:
    """Run the block with fresh accelerate state, and then restore the caller's process-wide state.

    Under torchrun the state belongs to the job, and is left unchanged.
    """
    with _STATE_LOCK:
        classes = () if is_distributed() else (PartialState, AcceleratorState, GradientState)
        states = [state_class._shared_state for state_class in classes]
        saved_states = [dict(state) for state in states]
        for state in states:
            state.clear()
        try:
            yield
        finally:
            for state, saved in zip(states, saved_states, strict=True):
                state.clear()
                state.update(saved)


def create_accelerator(
    hardware: Hardware, trackers: Sequence[str] | None = None, directory: Path | None = None
) -> Accelerator:
    """Create an accelerator without device placement or mixed precision, which are process-wide in it."""
    in_process_group = is_distributed()
    on_cpu = hardware.device.type == "cpu"
    initializes_group = in_process_group and not torch.distributed.is_initialized()
    accelerator = Accelerator(
        cpu=in_process_group and on_cpu,
        device_placement=False,
        mixed_precision="no",
        kwargs_handlers=[
            # A branch whose input is absent from a whole batch gets no gradient.
            DistributedDataParallelKwargs(find_unused_parameters=True),
            InitProcessGroupKwargs(backend="gloo" if on_cpu else "nccl", timeout=TIMEOUT),
        ][: 1 + in_process_group],
        log_with=list(trackers) if trackers else None,
        project_dir=directory,
    )
    if initializes_group:
        atexit.register(accelerator.state.destroy_process_group)
    return accelerator


def compute_on_main_process[T](compute: Callable[[], T]) -> T:
    """Call `compute` in the main process and broadcast its result, which may differ between hosts."""
    [value] = broadcast_object_list([compute() if PartialState().is_main_process else None])
    return value


def check_same_job(identity: Mapping[str, Any]) -> None:
    """Raise `FusekitError` if `identity`, from `TrainingPlan.compute_identity`, differs between processes."""
    main_identity, *identities = gather_object([identity])
    for rank, process_identity in enumerate(identities, 1):
        if keys := [key for key in main_identity if process_identity[key] != main_identity[key]]:
            raise FusekitError(
                f"process {rank} differs from process 0 in its {' and '.join(keys)}. "
                "Give every machine the same command and the same files."
            )


def check_shared_directory(directory: Path) -> None:
    """Raise `FusekitError` if some process cannot see `directory`, which the main process has created."""
    # Listing the parent invalidates the NFS client's negative lookup cache.
    is_visible = gather_object([directory in directory.parent.glob("*")])
    if not all(is_visible):
        raise FusekitError(
            f"process {is_visible.index(False)} cannot see {directory}. "
            "Put --out on a file system that every machine shares."
        )
