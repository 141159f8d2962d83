"""Fits the out-of-distribution detectors and their limits."""

from collections import defaultdict
from statistics import NormalDist

import numpy as np
import torch

from fusekit.core.fitting import principal_directions, thin
from fusekit.core.interfaces.tasks import Task
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.language_model import MIN_COUNT, LanguageModel, hash_terms
from fusekit.inference.out_of_distribution import OutOfDistributionDetector, SubspaceDetector
from fusekit.inference.postprocessing import Postprocessor
from fusekit.models.tokens import get_pooled_width
from fusekit.training.feature_store import FeatureStore
from fusekit.training.scoring import SampleScores
from fusekit.training.sensitivity import PermutationTest, fit_sensitivities
from fusekit.training.unlabelled import UNLABELLED

MAX_PAGES = 3000
MAX_DIRECTIONS = 64
MIN_DOCUMENTS = 30
MIN_DOCUMENTS_ABOVE_LIMIT = 3
FOLD_COUNT = 4
MIN_TEXT_GROUPS, MAX_TEXTS = 20, 4000
MIN_TEXT_VARIANCE_FRACTION = 0.1
MIN_RELATIVE_SURPRISAL = 0.7
"""The limit is at least this fraction of an unknown term's surprisal. Otherwise one new word would make a
text out-of-distribution for a model of templated texts."""


def fit_ood_detector(
    model: TorchNetwork,
    postprocessor: Postprocessor,
    features: FeatureStore,
    held_out: SampleScores | None,
    false_alarm_rate: float,
) -> OutOfDistributionDetector:
    """Fit the checks that apply to the model's branches. A `false_alarm_rate` of 0 disables all of them."""
    if not false_alarm_rate:
        return OutOfDistributionDetector()
    test = PermutationTest(model, postprocessor, features)
    detector = OutOfDistributionDetector(
        _fit_subspace_detector(model, postprocessor.task, features, false_alarm_rate),
        sensitivities=fit_sensitivities(test, held_out),
    )
    # A single-label task rejects unrelated text by its confidence, which is calibrated on unknown classes.
    for name, branch in model.branches.items() if not postprocessor.task.single_label else ():
        if (
            branch.input_spec.takes == "text"
            and (language_model := _fit_language_model(branch, features, false_alarm_rate))
            and test.measure_variance(name) >= MIN_TEXT_VARIANCE_FRACTION * test.total_variance
        ):
            detector.language_models[name] = language_model
    return detector


def _fit_language_model(
    branch: TorchBranch, features: FeatureStore, false_alarm_rate: float
) -> LanguageModel | None:
    """Count each term once per group, and set the limit from leave-one-group-out surprisals."""
    rows, groups = features.get_rows("train", "val"), defaultdict(list)
    for row in thin(rows[features.branch_features[branch.name].present[rows]].tolist(), MAX_TEXTS):
        if (text := features.load_input(branch, row)).strip():
            groups[features.get_sample(row).group].append(hash_terms(text))
    if len(groups) < MIN_TEXT_GROUPS:
        return None
    group_terms = [np.unique(np.concatenate(texts)) for texts in groups.values()]
    hashes, counts = np.unique(np.concatenate(group_terms), return_counts=True)
    if not (is_frequent := counts >= MIN_COUNT).any():
        return None
    model = LanguageModel(hashes[is_frequent], counts[is_frequent].astype(np.int16), len(groups))
    surprisals = np.array(
        [model.compute_surprisal(terms, leave_one_out=True) for texts in groups.values() for terms in texts]
    )
    max_surprisal = model.compute_surprisal(hashes[:0])
    limit = float(np.quantile(surprisals, 1 - false_alarm_rate, method="higher"))
    model.limit = max(limit, MIN_RELATIVE_SURPRISAL * max_surprisal) + 1e-6
    return model


def _fit_subspace_detector(
    model: TorchNetwork, task: Task, features: FeatureStore, false_alarm_rate: float
) -> SubspaceDetector | None:
    """Fit a detector that flags `false_alarm_rate` of held-out documents, or `None` if there are too few.

    It uses one branch. Images are preferred because they need no OCR, and frozen encoders because
    training maps every input towards the known classes.
    """

    def rank_branch(branch: TorchBranch) -> tuple[bool, ...]:
        spec = branch.input_spec
        return spec.takes != "image", features.reader.may_ocr(spec), not branch.frozen

    if not (
        candidates := [branch for branch in model.branches.values() if branch.input_spec.takes != "values"]
    ):
        return None
    branch = min(candidates, key=rank_branch)
    present = features.branch_features[branch.name].present

    def sample_encodings(*split_names: str) -> tuple[np.ndarray, np.ndarray]:
        rows = features.get_rows(*split_names)
        rows = np.sort(np.random.default_rng(0).permutation(rows[present[rows]])[:MAX_PAGES])
        encodings = features.encode_in_batches(branch.name, rows)[:, -get_pooled_width(branch.encoder) :]
        return rows, np.ascontiguousarray(encodings)

    # An encoder that was fitted on a page underestimates its distance, so it is measured on validation data.
    is_unfitted = branch.frozen and (branch.input_spec.takes == "image" or not branch.encoder.needs_data)
    # Unlabelled data may contain unknown classes, so it is used only if there are no labelled rows.
    in_distribution_splits = ("train", "val") if len(features.get_rows("train")) else (UNLABELLED,)
    rows, encodings = sample_encodings(*in_distribution_splits) if is_unfitted else sample_encodings("val")
    starts = np.unique(features.sample_indices[rows], return_index=True)[1]
    if len(starts) < MIN_DOCUMENTS:
        return None
    if is_unfitted:
        folds, distances = features.assign_folds(task, rows, FOLD_COUNT, 0), np.zeros(len(rows))
        for fold in np.unique(folds) if folds.any() else ():
            fold_detector = _fit_subspace(branch.name, encodings[folds != fold])
            distances[folds == fold] = fold_detector.compute_distances(encodings[folds == fold])
        detector = _fit_subspace(branch.name, encodings)
    else:
        detector = _fit_subspace(branch.name, sample_encodings("train")[1])
        distances = detector.compute_distances(encodings)
    document_distances = np.minimum.reduceat(distances, starts)
    if len(starts) * false_alarm_rate >= MIN_DOCUMENTS_ABOVE_LIMIT:
        detector.limit = float(np.quantile(document_distances, 1 - false_alarm_rate, method="higher"))
    else:
        # A single outlier would set the quantile. The distances are heavy-tailed, hence the extra margin.
        z_score = NormalDist().inv_cdf(1 - false_alarm_rate) + 0.75
        detector.limit = float(document_distances.mean() + z_score * document_distances.std())
    return detector if detector.limit > 0 else None


def _fit_subspace(branch: str, encodings: np.ndarray) -> SubspaceDetector:
    """Fit the principal subspace of `encodings` of shape [pages, width]. The caller sets the limit."""
    mean, deviations = encodings.mean(0), encodings.std(0)
    # The offset limits the scaling of near-constant features, whose noise would dominate the distance.
    scale = deviations + 0.5 * deviations.mean() + 1e-12
    rows = torch.from_numpy((encodings - mean) / scale)
    directions = principal_directions(rows, max(1, min(MAX_DIRECTIONS, min(rows.shape) // 4)))
    return SubspaceDetector(branch, mean, scale, directions.T.contiguous().numpy())
