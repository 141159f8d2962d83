"""Trains the head and any trainable encoders by minibatch gradient descent."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fusekit.core.config.schema import TrainSection
from fusekit.core.interfaces.tasks import Task
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.training.distributed import create_accelerator
from fusekit.training.feature_store import FeatureStore
from fusekit.training.loop import EpochMetrics, TrainingObjective, run_training_loop
from fusekit.training.objective import (
    compute_dropout_probabilities,
    compute_page_targets,
    compute_weighted_loss,
    fit_adapters,
)
from fusekit.training.scoring import BranchSubsets, score_rows
from fusekit.training.solvers.base import Solver, SolverResult


class GradientSolver(Solver):
    """SGD or AdamW with early stopping. The model keeps the weights of its best validation epoch."""

    name = "gradient"

    def solve(self, model: TorchNetwork, branch_subsets: BranchSubsets) -> SolverResult:
        objective, context = SupervisedObjective(model, self.features, self.task, self.settings), self.context
        fit_adapters(model.top, self.features, objective.rows)
        accelerator = context.accelerator or create_accelerator(model.hardware)
        state = run_training_loop(
            objective, self.settings, accelerator, context.checkpoint_path, context.on_epoch
        )
        return SolverResult(history=state.history, best_epoch=state.best_epoch)


class SupervisedObjective(TrainingObjective):
    """The task's loss on the training split."""

    model: TorchNetwork

    def __init__(
        self, model: TorchNetwork, features: FeatureStore, task: Task, settings: TrainSection
    ) -> None:
        self.model, self.features, self.task, self.settings = model, features, task, settings
        self.rows, self.validation_rows = features.get_rows("train"), features.get_rows("val")
        self.targets, self.weights = compute_page_targets(features, task)
        self.hardware = model.hardware
        self.loads_in_parallel = not all(branch.frozen for branch in model.branches.values())

    def load_batch(self, epoch: int, shard: np.ndarray, batch: np.ndarray) -> Any:
        present = self._sample_presence_masks(shard, epoch)
        inputs, encodings = self.features.load_batch(shard, present, (self.settings.seed, epoch))
        weights = self.weights[shard] * (1 / self.weights[batch].sum())
        return inputs, encodings, present, self.targets[shard], weights

    def compute_loss(self, network: nn.Module, loaded_batch: Any) -> Tensor:
        inputs, encodings, present, targets, weights = loaded_batch
        output = network(inputs, present, encodings=encodings, return_fused=True)
        to_device = self.hardware.to_device
        return compute_weighted_loss(self.task, output, to_device(targets), to_device(weights))

    def validate(self) -> EpochMetrics:
        if not len(self.validation_rows):
            return {}
        model, task = self.model, self.task
        scores = score_rows(model, task, self.features, self.validation_rows, {"all": list(model.branches)})
        outputs, labels = scores.outputs["all"], self.features.get_labels(scores.sample_indices)
        is_known = task.weights(labels) > 0
        losses = task.loss(
            torch.from_numpy(outputs[is_known]).float(), torch.from_numpy(task.targets(labels)[is_known])
        )
        metrics = {"val_loss": float(losses.sum()) / len(labels)}
        if math.isfinite(metrics["val_loss"]):
            answers = task.answer_batch(outputs, {})
            metrics[f"val_{task.metric.name}"] = float(task.scores(answers, labels).mean())
        return metrics

    def rank_epoch(self, metrics: EpochMetrics) -> tuple[float, ...]:
        sign = 1 if self.task.metric.higher_is_better else -1
        return sign * metrics[f"val_{self.task.metric.name}"], -metrics["val_loss"]

    def _sample_presence_masks(self, rows: np.ndarray, epoch: int) -> dict[str, np.ndarray]:
        """Return the presence masks of `rows` after modality dropout, seeded by epoch and row."""
        present = self.features.get_presence_masks(rows)
        if not (rate := self.settings.modality_dropout):
            return present
        modalities = list(self.model.group_modalities().values())
        masked_branches = [*modalities, []]
        for index, probabilities in enumerate(compute_dropout_probabilities(present, modalities, rate)):
            rng = np.random.default_rng([self.settings.seed, epoch, len(present), rows[index]])
            for name in masked_branches[rng.choice(len(masked_branches), p=probabilities)]:
                present[name][index] = False
        return present
