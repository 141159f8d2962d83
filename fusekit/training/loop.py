"""The training loop: minibatch gradient descent on accelerate."""

import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import broadcast
from torch import Tensor, nn

from fusekit.core.config.schema import TrainSection
from fusekit.core.console import progress
from fusekit.core.parallel import map_parallel
from fusekit.models.device import Hardware
from fusekit.training.checkpoint import TrainingState, copy_trainable_state
from fusekit.training.objective import create_divergence_error

logger = logging.getLogger(__name__)

EpochMetrics = dict[str, float]

SCHEDULES: dict[str, Callable[[float], float]] = {
    "sqrt": lambda fraction: (1 - fraction) ** 0.5,
    "cosine": lambda fraction: (1 + math.cos(math.pi * fraction)) / 2,
    "constant": lambda fraction: 1.0,
}


class TrainingObjective(ABC):
    """The model, rows and loss that `run_training_loop` trains.

    Attributes:
        loads_in_parallel: Call `load_batch` in worker threads.
        warmup_fraction: The fraction of steps over which the learning rate rises linearly.
    """

    model: nn.Module
    hardware: Hardware
    rows: np.ndarray
    loads_in_parallel: bool = True
    warmup_fraction: float = 0.0

    @abstractmethod
    def load_batch(self, epoch: int, shard: np.ndarray, batch: np.ndarray) -> Any:
        """Load `shard`, this process's rows of `batch`. It runs in any thread, and must not use the GPU."""

    @abstractmethod
    def compute_loss(self, network: nn.Module, loaded_batch: Any) -> Tensor:
        """Return the shard's term of the batch's mean loss. `network` is `model`, wrapped by accelerate."""

    @abstractmethod
    def validate(self) -> EpochMetrics:
        """Return `val_loss` and any other metrics, or `{}` if there are no validation rows."""

    def rank_epoch(self, metrics: EpochMetrics) -> tuple[float, ...]:
        """Return a sort key that is higher for better `metrics`."""
        return (-metrics["val_loss"],)

    def create_optimizer(self, settings: TrainSection) -> torch.optim.Optimizer:
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        lr, decay = settings.lr, settings.weight_decay
        if settings.optimizer == "sgd":
            # Fused SGD fails on a branch whose input is absent from the first batches.
            return torch.optim.SGD(parameters, lr, settings.momentum, weight_decay=decay)
        return torch.optim.AdamW(parameters, lr, weight_decay=decay, fused=True)


def compute_learning_rate(settings: TrainSection, step: float, step_count: float) -> float:
    return settings.lr * SCHEDULES[settings.schedule](step / step_count)


def run_training_loop(
    objective: TrainingObjective,
    settings: TrainSection,
    accelerator: Accelerator,
    checkpoint_path: Path | None,
    on_epoch: Callable[[EpochMetrics], None],
    time_limit: float = math.inf,
) -> TrainingState:
    """Train until `epochs`, early stopping or `time_limit` seconds, and load the best epoch's weights.

    The learning rate schedule follows the step count or the elapsed time, whichever is further along.
    With a `checkpoint_path`, training resumes from that file and writes it after every epoch.
    """
    model, optimizer = objective.model, objective.create_optimizer(settings)
    state = TrainingState.restore(checkpoint_path, model, optimizer) if checkpoint_path else TrainingState()
    network = accelerator.prepare_model(model)
    rank, process_count = accelerator.process_index, accelerator.num_processes
    mapper = map_parallel if objective.loads_in_parallel else map
    remedy = f"Lower train.lr, which is {settings.lr:g}, tenfold."
    total_seconds = sum(metrics["seconds"] for metrics in state.history)

    def load_shard(epoch: int, batch: np.ndarray) -> Any:
        return objective.load_batch(epoch, batch[rank::process_count], batch)

    for epoch in range(len(state.history) + 1, settings.epochs + 1):
        if total_seconds >= time_limit:
            break
        if settings.patience and epoch - state.best_epoch > settings.patience:
            logger.info("Stopped early: no gain on validation since epoch %d.", state.best_epoch)
            break
        start_time, previous_seconds = time.perf_counter(), total_seconds
        # Reseeding every epoch keeps the generator state out of the checkpoint.
        torch.manual_seed(int(np.random.default_rng([settings.seed, epoch, rank]).integers(2**62)))
        order = np.random.default_rng([settings.seed, epoch]).permutation(objective.rows)
        batches = _split_batches(order, settings.batch_size, process_count)
        step_count = settings.epochs * len(batches)
        title = f"Epoch {epoch}/{settings.epochs}" if math.isinf(time_limit) else f"Epoch {epoch}"
        network.train()
        losses: list[float] = []
        pending_losses = []
        loaded_batches = progress(mapper(partial(load_shard, epoch), batches), title, len(batches))
        for step, loaded_batch in enumerate(loaded_batches, (epoch - 1) * len(batches)):
            schedule_step = max(step, step_count * total_seconds / time_limit)
            warmup_factor = min(1, (schedule_step + 1) / (objective.warmup_fraction * step_count + 1))
            learning_rate = compute_learning_rate(settings, schedule_step, step_count) * warmup_factor
            for group in optimizer.param_groups:
                group["lr"] = learning_rate
            # DDP averages gradients over processes, but the shards' terms must be summed.
            loss = objective.compute_loss(network, loaded_batch) * process_count
            accelerator.backward(loss)
            if settings.clip_norm:
                accelerator.clip_grad_norm_(model.parameters(), settings.clip_norm)
            optimizer.step()
            optimizer.zero_grad()
            pending_losses.append(loss.detach())
            if len(pending_losses) < objective.hardware.sync_interval and step + 1 < epoch * len(batches):
                continue
            losses += accelerator.reduce(torch.stack(pending_losses), "mean").tolist()
            if not all(map(math.isfinite, losses[-len(pending_losses) :])):
                raise create_divergence_error(f"in epoch {epoch}", remedy)
            pending_losses.clear()
            # The elapsed time is averaged, so that all processes stop at the same step.
            elapsed = accelerator.reduce(loss.new_tensor(time.perf_counter() - start_time), "mean").item()
            if (total_seconds := previous_seconds + elapsed) >= time_limit:
                break
        metrics = {"epoch": epoch, "lr": learning_rate, "loss": sum(losses) / len(losses), "seconds": elapsed}
        metrics |= {"total_seconds": total_seconds} if math.isfinite(time_limit) else {}
        # BatchNorm statistics differ between processes. All must validate with the saved ones.
        for buffer in model.buffers() if process_count > 1 else ():
            buffer.copy_(broadcast(buffer.contiguous()))
        model.eval()
        metrics |= (validation_metrics := objective.validate())
        if validation_metrics and not math.isfinite(validation_metrics["val_loss"]):
            raise create_divergence_error(f"after epoch {epoch}", remedy)
        state.history.append(metrics)
        if not (state.best_weights and validation_metrics) or objective.rank_epoch(
            metrics
        ) > objective.rank_epoch(state.best_metrics):
            state.best_epoch, state.best_weights = epoch, copy_trainable_state(model)
        if checkpoint_path and accelerator.is_main_process:
            state.save(checkpoint_path, model, optimizer)
        on_epoch(metrics)
    model.load_state_dict(state.best_weights, strict=False)
    model.eval()
    return state


def _split_batches(order: np.ndarray, batch_size: int, process_count: int) -> list[np.ndarray]:
    """Split `order` into batches. A last batch too small for BatchNorm is merged into the previous one."""
    batch_size = max(batch_size, process_count)
    return np.split(order, range(batch_size, len(order) - min(batch_size, 2 * process_count) + 1, batch_size))
