"""Train the student to regress the principal components of the teacher branches' encodings."""

import logging
from collections.abc import Sequence
from datetime import timedelta
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from fusekit.core.config.schema import TrainSection
from fusekit.core.fitting import thin
from fusekit.core.options import create
from fusekit.training.distillation.augmentation import augment_page
from fusekit.training.distillation.student_plan import STUDENT_BRANCH
from fusekit.training.distributed import compute_on_main_process
from fusekit.training.feature_store import FeatureStore
from fusekit.training.loop import EpochMetrics, TrainingObjective, run_training_loop
from fusekit.training.objective import MAX_ADAPTER_FIT_ROWS

logger = logging.getLogger(__name__)

PCA_COMPONENTS = 256
MAX_EPOCHS = 20
BATCH_SIZE = 16
LEARNING_RATE = 0.004
# The cosine loss is scale-invariant, so a larger initial scale only lowers the effective learning rate.
PROJECTION_INIT_STD = 0.036


def train_student(
    features: FeatureStore,
    teacher_branches: Sequence[str],
    seed: int,
    time_limit: float,
    accelerator: Accelerator,
    checkpoint_path: Path,
) -> list[EpochMetrics]:
    """Train the student branch of `features` for at most `time_limit` seconds, and return the history."""
    settings = TrainSection(
        optimizer="adamw",
        epochs=MAX_EPOCHS,
        batch_size=BATCH_SIZE * accelerator.num_processes,
        lr=LEARNING_RATE,
        schedule="cosine",
        weight_decay=0.01,
        patience=0,
        seed=seed,
    )
    torch.manual_seed(seed)
    targets = compute_on_main_process(lambda: _compute_targets(features, teacher_branches))
    objective = FeatureMatchingObjective(features, targets, seed)

    def log_epoch(metrics: EpochMetrics) -> None:
        epoch = metrics["epoch"]
        projected = metrics["seconds"] * (MAX_EPOCHS - epoch)
        remaining = timedelta(seconds=round(min(max(0, time_limit - metrics["total_seconds"]), projected)))
        similarity = f"{1 - metrics['loss']:.3f}"
        similarity += f", {1 - metrics['val_loss']:.3f} on held-out pages" if "val_loss" in metrics else ""
        logger.info("Epoch %d: similarity to the teacher %s; %s left", epoch, similarity, remaining)

    return run_training_loop(objective, settings, accelerator, checkpoint_path, log_epoch, time_limit).history


def _compute_targets(features: FeatureStore, teacher_branches: Sequence[str]) -> np.ndarray:
    """Return [pages, width]: the standardized, PCA-reduced encodings of `teacher_branches`, concatenated."""
    targets = []
    for name in teacher_branches:
        encodings = features.branch_features[name].encodings
        adapter = create("adapters", "normalize", in_width=encodings.shape[1], components=PCA_COMPONENTS)
        adapter.fit(torch.from_numpy(encodings[thin(features.get_rows("train"), MAX_ADAPTER_FIT_ROWS)]))
        batches = map(list, batched(range(len(encodings)), MAX_ADAPTER_FIT_ROWS))
        targets.append(torch.cat([adapter(torch.from_numpy(encodings[batch])) for batch in batches]))
    return torch.cat(targets, 1).numpy()


class FeatureMatchingObjective(TrainingObjective):
    """The cosine distance to `targets`, through a projection head that is discarded after training.

    An augmented page keeps the original's target, which makes the student invariant to scan quality.
    """

    warmup_fraction = 0.1

    def __init__(self, features: FeatureStore, targets: np.ndarray, seed: int) -> None:
        self.features, self.targets, self.seed = features, targets, seed
        self.student = features.branch_features[STUDENT_BRANCH].branch
        self.rows, self.hardware = features.get_rows("train"), self.student.hardware
        projection = nn.Linear(self.student.width, targets.shape[1])
        nn.init.normal_(projection.weight, std=PROJECTION_INIT_STD)
        self.head = nn.Sequential(nn.BatchNorm1d(self.student.width), projection)
        self.model = nn.Sequential(self.student, self.head).to(self.hardware.device)

    def load_batch(self, epoch: int, shard: np.ndarray, batch: np.ndarray) -> Any:
        inputs = []
        for row in shard:
            pixels = self.features.load_preprocessed(STUDENT_BRANCH, row)
            page = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
            rng = np.random.default_rng([self.seed, epoch, row])
            inputs.append(self.student.prepare(augment_page(page, rng)))
        return self.student.encoder.collate(inputs), self.targets[shard], len(batch)

    def compute_loss(self, network: nn.Module, loaded_batch: Any) -> Tensor:
        pixels, targets, batch_size = loaded_batch
        return self._compute_distances(network(pixels), targets).sum() / batch_size

    @torch.no_grad()
    def validate(self) -> EpochMetrics:
        if not len(rows := self.features.get_rows("val")):
            return {}
        outputs = self.head(self.hardware.to_device(self.features.encode_in_batches(STUDENT_BRANCH, rows)))
        return {"val_loss": self._compute_distances(outputs, self.targets[rows]).mean().item()}

    def _compute_distances(self, outputs: Tensor, targets: np.ndarray) -> Tensor:
        return 1 - functional.cosine_similarity(outputs, self.hardware.to_device(targets))
