"""Counts, on the CPU, what a GPU's training steps would transfer and wait for.

No GPU runs here, so `Hardware` is given a GPU's settings. benchmarks/gpu.py checks the real device.
"""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import fusekit
from fusekit.models.device import Hardware
from fusekit.training.solvers import gradient
from tests.factories import TINY_IMAGE

SYNCHRONISING = {"item", "tolist", "numpy", "cpu", "nonzero", "new_tensor", "__bool__", "__float__"}


class StepsFinished(Exception):
    pass


class SyncCounter(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = function.__name__
        has_mask = name in ("__getitem__", "__setitem__") and getattr(args[1], "dtype", None) == torch.bool
        self.counts["syncs"] += has_mask or name in SYNCHRONISING
        return function(*args, **kwargs or {})


@pytest.fixture
def epoch_counter(scans, tmp_path, monkeypatch):
    """Return a function that counts the operations of the first epoch, and returns its losses."""
    run_training_loop, compute_loss, to_device = (
        gradient.run_training_loop,
        gradient.SupervisedObjective.compute_loss,
        Hardware.to_device,
    )

    def count_epoch_operations(*, sync_interval=1):
        counts, losses = Counter(), []

        def record_loss(*args):
            losses.append(compute_loss(*args))
            return losses[-1]

        def record_transfer(hardware, batch):
            counts["arrays"] += isinstance(batch, np.ndarray)
            return to_device(hardware, batch)

        def raise_steps_finished():
            raise StepsFinished

        def run_steps(objective, *args):
            counts.clear()
            objective.validate = raise_steps_finished
            with SyncCounter(counts):
                run_training_loop(objective, *args)

        monkeypatch.setattr(gradient, "run_training_loop", run_steps)
        monkeypatch.setattr(gradient.SupervisedObjective, "compute_loss", record_loss)
        monkeypatch.setattr(Hardware, "to_device", record_transfer)
        monkeypatch.setattr(Hardware, "sync_interval", sync_interval)
        branch = {"input": "image", "encoder": TINY_IMAGE | {"pretrained": False}}
        config = {"branches": {"side": branch}, "train": {"batch_size": 8, "device": "cpu"}}
        with pytest.raises(StepsFinished):
            fusekit.train(config, data=scans, out=tmp_path / "run", overwrite=True)
        return counts, [value.item() for value in losses]

    return count_epoch_operations


def test_gpu_settings_keep_the_losses_and_do_not_synchronise_per_step(epoch_counter):
    cpu_counts, expected = epoch_counter()
    counts, actual = epoch_counter(sync_interval=16)
    assert actual == expected
    assert cpu_counts["syncs"] >= len(expected) > 3
    assert counts["syncs"] == 3  # The epoch's losses, and its time to and from the device.
    assert counts["arrays"] == 4 * len(actual)  # The row indices, the mask, the targets and the weights.
