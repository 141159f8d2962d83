"""Validate the student's image-only early exit on held-out unlabelled pages and their augmentations."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from fusekit.core.console import progress
from fusekit.core.interfaces.tasks import Answer
from fusekit.core.parallel import map_parallel
from fusekit.inference.cascade import format_class_key
from fusekit.inference.postprocessing import format_branch_subset
from fusekit.inference.predictor import Predictor
from fusekit.training.calibration import MIN_FIRST_EXIT_THRESHOLD, compute_expected_loss
from fusekit.training.distillation.augmentation import VALIDATION_AUGMENTATIONS
from fusekit.training.distillation.student_plan import STUDENT_BRANCH, list_image_branches
from fusekit.training.feature_store import FeatureStore

UNAUGMENTED = "as scanned"
MIN_VALIDATION_PAGES = 100


def restrict_early_exit(
    teacher: Predictor, student: Predictor, features: FeatureStore, max_loss: float
) -> dict[str, Any]:
    """Limit the image-only exit of `student.cascade` to safe classes, and return the summary metrics.

    A class is safe if its early exits on the `val` rows of `features` lose at most `max_loss` against the
    answers of `teacher`. With fewer than `MIN_VALIDATION_PAGES` rows, no class is safe.
    """
    rows, task, cascade = features.get_rows("val"), student.postprocessor.task, student.cascade
    image_subset = format_branch_subset(list_image_branches(student.model))
    summary: dict[str, Any] = {"unseen_pages": len(rows), "agreement": {}, "image_alone": None}
    fitted_thresholds = cascade.thresholds
    threshold = fitted_thresholds.pop(image_subset, None)
    # For a class without the image-only exit, the second stage becomes the first and needs its threshold.
    cascade.thresholds = {
        key: max(value, MIN_FIRST_EXIT_THRESHOLD) for key, value in fitted_thresholds.items()
    }
    if not (len(rows) and task.single_label and task.labelled):
        return summary
    names = list_image_branches(teacher.model)
    targets = _predict_answers(teacher, {name: features.get_encodings(name, rows) for name in names})
    answers = {}
    for augmentation, encodings in _encode_augmentations(student, features, rows).items():
        answers[augmentation] = _predict_answers(student, encodings)
        pairs = zip(answers[augmentation], targets, strict=True)
        matches = [answer["label"] == target["label"] for answer, target in pairs]
        summary["agreement"][augmentation] = float(np.mean(matches))
    if not threshold or len(rows) < MIN_VALIDATION_PAGES:
        return summary
    if classes := _select_safe_classes(list(answers.values()), targets, threshold, max_loss):
        cascade.thresholds = {
            format_class_key(subset, label): value
            for subset, value in ({image_subset: threshold} | fitted_thresholds).items()
            for label in classes
        } | cascade.thresholds
        exits = [row["label"] in classes and row["confidence"] >= threshold for row in answers[UNAUGMENTED]]
        summary["image_alone"] = {"classes": classes, "threshold": threshold, "share": float(np.mean(exits))}
    return summary


def _select_safe_classes(
    answers_by_augmentation: list[list[Answer]], targets: list[Answer], threshold: float, max_loss: float
) -> list[str]:
    """Greedily select classes whose exits at `threshold` jointly lose at most `max_loss` per augmentation.

    An unsafe class is excluded rather than given a higher threshold, since a few hundred pages cannot bound
    the confidence of its errors. A class with no confident prediction is excluded too.
    """
    losses: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(answers_by_augmentation)))
    for index, answers in enumerate(answers_by_augmentation):
        for answer, loss in zip(answers, compute_expected_loss(answers, targets), strict=True):
            if answer["confidence"] >= threshold:
                losses[answer["label"]][index] += loss
    classes, total_loss = [], np.zeros(len(answers_by_augmentation))
    for label in sorted(losses, key=lambda label: losses[label].max()):
        if (total_loss + losses[label]).max() <= max_loss * len(targets):
            classes.append(label)
            total_loss += losses[label]
    return sorted(classes)


def _encode_augmentations(
    student: Predictor, features: FeatureStore, rows: np.ndarray
) -> dict[str, dict[str, np.ndarray]]:
    """Return the [pages, width] encodings of `rows`, by augmentation name and image branch name."""
    branches = student.model.branches
    names = list_image_branches(student.model)

    def encode_row(row: int) -> dict[str, np.ndarray]:
        page, rng = features.load_input(branches[STUDENT_BRANCH], row), np.random.default_rng(row)
        images = [page, *(augment(page, rng) for augment in VALIDATION_AUGMENTATIONS.values())]
        return {
            name: branches[name].encode_inputs(list(map(branches[name].prepare, images))) for name in names
        }

    pages = list(progress(map_parallel(encode_row, rows), "Validating on augmented pages", len(rows)))
    return {
        augmentation: {name: np.array([page[name][index] for page in pages]) for name in names}
        for index, augmentation in enumerate([UNAUGMENTED, *VALIDATION_AUGMENTATIONS])
    }


def _predict_answers(predictor: Predictor, encodings: Mapping[str, np.ndarray]) -> list[Answer]:
    outputs = predictor.model.score_encodings(encodings).outputs
    return predictor.postprocessor.compute_answers(outputs, format_branch_subset(encodings))
