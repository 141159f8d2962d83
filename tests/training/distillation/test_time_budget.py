from contextlib import suppress
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fusekit.core.config.schema import TrainSection
from fusekit.models.device import Hardware
from fusekit.training import distributed, loop


class LinearObjective(loop.TrainingObjective):
    """An objective with four steps per epoch and gradient 1, so a step subtracts the learning rate."""

    loads_in_parallel = False
    hardware = Hardware.select_device("cpu")
    rows = np.arange(8)

    def __init__(self):
        self.model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.model.weight)

    def load_batch(self, epoch, shard, batch):
        return torch.ones(1)

    def compute_loss(self, network, loaded_batch):
        return network(loaded_batch).sum()

    def validate(self):
        return {}


@distributed.isolate_accelerate_state()
def test_learning_rate_follows_elapsed_time_and_resume_uses_remaining_time(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=count().__next__))  # One second per step.
    settings = TrainSection(epochs=50, batch_size=2, lr=1, momentum=0, patience=0)
    arguments = (
        settings,
        distributed.create_accelerator(Hardware.select_device("cpu")),
        tmp_path / "checkpoint",
    )

    def raise_interrupt(metrics):
        raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        loop.run_training_loop(LinearObjective(), *arguments, raise_interrupt, time_limit=10)
    state = loop.run_training_loop(
        objective := LinearObjective(), *arguments, lambda metrics: None, time_limit=10
    )
    assert [metrics["seconds"] for metrics in state.history] == [4, 4, 2]
    assert -objective.model.weight.item() == pytest.approx(sum((1 - step / 10) ** 0.5 for step in range(10)))
