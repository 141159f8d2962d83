"""Fits the adapters, fusion and head over frozen branches with full-batch L-BFGS."""

import math
from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fusekit.core.console import progress
from fusekit.core.parallel import map_parallel
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.models.heads import FusionHead
from fusekit.training.objective import (
    compute_dropout_probabilities,
    compute_page_targets,
    compute_weighted_loss,
    create_divergence_error,
    fit_adapters,
)
from fusekit.training.scoring import BranchSubsets, SampleScores, score_rows
from fusekit.training.solvers.base import Solver, SolverResult

DEFAULT_L2 = 0.1
BLOCK_SIZE = 4096
MAX_CACHED_BYTES = 1 << 30
"""Adapted encodings up to this size stay in memory between iterations."""

Block = tuple[dict[str, Tensor], Tensor, list[tuple[dict[str, Tensor], Tensor]]]
"""Encodings, targets, and the presence masks and row weights of every loss term."""


class LbfgsSolver(Solver):
    """With classification, `concat` and no hidden layer, this is L2-regularised logistic regression."""

    name = "lbfgs"

    def solve(self, model: TorchNetwork, branch_subsets: BranchSubsets) -> SolverResult:
        task, features, settings = self.task, self.features, self.settings
        weights = compute_page_targets(features, task)[1]
        rows, folds = features.get_rows("train"), np.full(len(weights), -1)
        if settings.cross_validation:
            labelled = features.get_rows("train", "val")
            rows = labelled[weights[labelled] > 0]
            folds[labelled] = features.assign_folds(task, labelled, settings.cross_validation, settings.seed)
        fold_heads = {fold: deepcopy(model.top) for fold in np.unique(folds[folds >= 0])}
        jobs = [(model.top, rows), *((head, rows[folds[rows] != fold]) for fold, head in fold_heads.items())]
        # Sequential, because a plugin's adapter may use the seeded generator, which threads would race for.
        for head, training_rows in jobs:
            fit_adapters(head, features, training_rows)

        def run_job(job: tuple[FusionHead, np.ndarray]) -> list[float]:
            with model.hardware.lock_device():
                return self._minimize_loss(model, *job)

        losses, *_ = progress(map_parallel(run_job, jobs), "Solving", len(jobs))
        history = [{"epoch": iteration, "loss": loss} for iteration, loss in enumerate(losses, 1)]
        for metrics in history:
            self.context.on_epoch(metrics)
        fold_scores = [
            score_rows(model, task, features, np.flatnonzero(folds == fold), branch_subsets, head)
            for fold, head in fold_heads.items()
        ]
        return SolverResult(SampleScores.concatenate(fold_scores) if fold_scores else None, history=history)

    def _minimize_loss(self, model: TorchNetwork, head: FusionHead, rows: np.ndarray) -> list[float]:
        """Fit `head` on `rows`, and return the loss after every iteration."""
        task, features, settings = self.task, self.features, self.settings
        parameters = [parameter for parameter in head.parameters() if parameter.requires_grad]
        trainable = [name for name in head.branch_names if list(head.get_adapter(name).parameters())]
        (targets, weights), to_device = compute_page_targets(features, task), model.hardware.to_device
        total_weight = float(weights[rows].sum())
        modalities = list(model.group_modalities().values())

        def iter_blocks() -> Iterator[Block]:
            for block in np.split(rows, range(BLOCK_SIZE, len(rows), BLOCK_SIZE)):
                inputs = to_device({name: features.get_encodings(name, block) for name in head.branch_names})
                inputs |= head.apply_adapters(
                    {name: inputs[name] for name in inputs if name not in trainable}
                )
                present, terms = features.get_presence_masks(block), []
                # Modality dropout in expectation: every masked modality is one term of the loss.
                probabilities = compute_dropout_probabilities(present, modalities, settings.modality_dropout)
                for masked, probability in zip([*modalities, []], probabilities.T, strict=True):
                    if probability.any():
                        masks = {name: mask & (name not in masked) for name, mask in present.items()}
                        term_weights = probability * weights[block] / total_weight
                        terms.append((to_device(masks), to_device(term_weights)))
                yield inputs, to_device(targets[block]), terms

        byte_count = 4 * len(rows) * sum(branch.encoder.width for branch in model.branches.values())
        cached_blocks = list(iter_blocks()) if byte_count <= MAX_CACHED_BYTES else None
        line_search_losses: dict[int, list[float]] = defaultdict(list)

        def evaluate_loss() -> float:
            optimizer.zero_grad()
            squared_norm = sum(parameter.square().sum() for parameter in parameters if parameter.ndim > 1)
            penalty, total_loss = squared_norm * ((settings.l2 or DEFAULT_L2) / 2 / total_weight), 0.0
            for inputs, block_targets, terms in cached_blocks or iter_blocks():
                adapted = inputs | head.apply_adapters({name: inputs[name] for name in trainable})
                projected = head.project_encodings(adapted)
                loss: Tensor = penalty  # type: ignore[assignment]
                for present, term_weights in terms:
                    output = head.fuse_encodings(projected, present)
                    loss = loss + compute_weighted_loss(task, output, block_targets, term_weights)
                loss.backward()
                total_loss, penalty = total_loss + loss.item(), 0
            if not math.isfinite(total_loss):
                remedy = 'Give every branch the "normalize" adapter, or raise train.l2.'
                raise create_divergence_error("during L-BFGS", remedy)
            line_search_losses[optimizer.state[parameters[0]]["n_iter"]].append(total_loss)
            return total_loss

        optimizer = torch.optim.LBFGS(
            parameters,
            max_iter=settings.epochs,
            history_size=10,
            tolerance_change=1e-6,
            line_search_fn="strong_wolfe",
        )
        optimizer.step(evaluate_loss)
        optimizer.zero_grad()
        # An iteration moves to the minimum of its line search, unless the current loss is already lower.
        losses = [min(values) for values in line_search_losses.values()]
        return [current for previous, current in pairwise(losses) if current < previous] or losses[:1]
