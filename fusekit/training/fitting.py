"""Fits a model to extracted features: the solver first, then the steps that use its held-out scores."""

from copy import copy
from dataclasses import dataclass, field

import numpy as np
import torch

from fusekit.core.errors import FusekitError
from fusekit.core.metrics import FALLBACK_THRESHOLD
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.inference.cascade import Cascade
from fusekit.inference.postprocessing import Postprocessor
from fusekit.inference.predictor import Predictor
from fusekit.training import calibration
from fusekit.training.boundaries import BoundaryLearner, StackEvaluation
from fusekit.training.branch_inputs import disable_branches
from fusekit.training.calibration import HeldOutScores
from fusekit.training.cascade import CascadePlanner
from fusekit.training.feature_store import FeatureStore
from fusekit.training.loop import EpochMetrics
from fusekit.training.objective import fit_adapters
from fusekit.training.out_of_distribution import fit_ood_detector
from fusekit.training.plan import TrainingPlan
from fusekit.training.scoring import BranchSubsets, SampleScores, list_branch_subsets, score_rows
from fusekit.training.solvers.base import SolverContext
from fusekit.training.unlabelled import UNLABELLED


@dataclass(frozen=True)
class CalibratedHead:
    """A solved and calibrated model, without its cascade, out-of-distribution detector or boundary model.

    Attributes:
        scores: By split name, the held-out scores. Empty splits are omitted.
        threshold: The confidence below which sorting abstains.
        out_of_fold: The solver's scores of all train and validation samples, if it cross-validates.
        held_out: The scores that calibration used.
        branch_weights: The weights that the solver chose, which sum to 1. Empty if it chose none.
        dropped_branches: The branches of the plan that `model` omits.
    """

    model: TorchNetwork
    postprocessor: Postprocessor
    branch_subsets: BranchSubsets
    scores: dict[str, SampleScores]
    threshold: float = FALLBACK_THRESHOLD
    out_of_fold: SampleScores | None = None
    held_out: HeldOutScores | None = None
    branch_weights: dict[str, float] = field(default_factory=dict)
    dropped_branches: list[str] = field(default_factory=list)
    history: list[EpochMetrics] = field(default_factory=list)
    best_epoch: int | None = None


@dataclass(frozen=True)
class TrainingResult:
    """A complete predictor, with its held-out results.

    Attributes:
        scores: By split name, the scores to report.
        stack_evaluations: By split name, the segmentation results on stacks of its documents.
        no_boundaries_reason: Why the predictor has no boundary model, if it has none.
    """

    head: CalibratedHead
    predictor: Predictor
    scores: dict[str, SampleScores]
    stack_evaluations: dict[str, StackEvaluation]
    no_boundaries_reason: str | None


def fit_model(plan: TrainingPlan, features: FeatureStore, context: SolverContext) -> TrainingResult:
    """Solve and calibrate the model, then fit its cascade, out-of-distribution detector and boundaries."""
    settings, learner = plan.config.settings.predict, BoundaryLearner(features)
    if not plan.task.labelled:
        return _fit_segmentation_model(plan, features, learner)
    head = fit_calibrated_head(plan, features, context, learner)
    model, postprocessor, branches = head.model, head.postprocessor, list(head.model.branches)
    held_out_scores = head.held_out.scores if head.held_out else None

    cascade = _create_cascade_planner(plan).fit_cascade(
        branches, postprocessor, head.held_out, settings.max_loss
    )
    postprocessor.ood_detector = fit_ood_detector(
        model, postprocessor, features, held_out_scores, settings.unfamiliar
    )
    postprocessor.boundary_model = learner.fit(branches, postprocessor, held_out_scores)

    scores = _separate_picked_samples(head.scores, features)
    reader = copy(plan.reader)
    reader.input_specs = [branch.input_spec for branch in model.branches.values()]
    predictor = Predictor(model, postprocessor, cascade, reader)
    stack_evaluations = learner.evaluate_splits(postprocessor, scores)
    return TrainingResult(head, predictor, scores, stack_evaluations, learner.unsupported_reason)


def fit_calibrated_head(
    plan: TrainingPlan,
    features: FeatureStore,
    context: SolverContext | None = None,
    boundary_learner: BoundaryLearner | None = None,
) -> CalibratedHead:
    """Run the solver of `plan`, then fit the calibration and threshold on its held-out scores.

    `plan` and `features` are not modified, apart from the weights of trainable branches.
    """
    task, settings, planner = plan.task, plan.config.settings.train, _create_cascade_planner(plan)
    torch.manual_seed(settings.seed)
    model = TorchNetwork(plan.config, plan.branches, task)
    solver = plan.solver(task, features, settings, context or SolverContext())

    select_required = (boundary_learner or BoundaryLearner(features)).select_required_branches
    weights = solver.fit_branch_weights(
        model, planner.get_default_weights(), planner.list_optional_branches(), select_required
    )
    if dropped := planner.list_dropped_branches(weights):
        model = _remove_branches(model, plan, dropped)
    branches = list(model.branches)
    exit_subsets = [names for sequence in planner.list_exit_sequences(branches) for names in sequence]
    subsets = list_branch_subsets(model, exit_subsets)
    result = solver.solve(model, subsets)

    scores = _score_splits(plan, model, features, subsets, result.out_of_fold)
    postprocessor, threshold, held_out = Postprocessor(task), FALLBACK_THRESHOLD, None
    if calibration_scores := scores.get("cross_validation") or scores.get("val"):
        indices, unknown = calibration_scores.sample_indices, result.class_held_out
        unknown = unknown.select(np.isin(unknown.sample_indices, indices)) if unknown else None
        held_out = HeldOutScores(calibration_scores, features.get_labels(indices), unknown)
        postprocessor = calibration.fit_calibrations(task, held_out, subsets)
        if task.single_label:
            threshold = calibration.fit_abstention_threshold(postprocessor, held_out, branches)
    elif task.single_label and len(rows := features.get_rows(UNLABELLED)):
        unlabelled_scores = score_rows(model, task, features, rows, subsets)
        threshold = calibration.compute_median_threshold(postprocessor, unlabelled_scores, branches)
    return CalibratedHead(
        model,
        postprocessor,
        subsets,
        scores,
        threshold,
        out_of_fold=result.out_of_fold,
        held_out=held_out,
        branch_weights=weights,
        dropped_branches=dropped,
        history=result.history,
        best_epoch=result.best_epoch,
    )


def _fit_segmentation_model(
    plan: TrainingPlan, features: FeatureStore, learner: BoundaryLearner
) -> TrainingResult:
    """Fit only the boundary model, for a task without labels. The adapters are fitted for `embed`."""
    torch.manual_seed(plan.config.settings.train.seed)
    model, postprocessor = TorchNetwork(plan.config, plan.branches, plan.task), Postprocessor(plan.task)
    postprocessor.boundary_model = learner.fit(model.branches, postprocessor, None)
    if postprocessor.boundary_model is None:
        raise FusekitError(
            f"the run cannot learn where documents start: {learner.unsupported_reason}. Add multi-page "
            "documents to --data, with one document per PDF or TIFF."
        )
    rows, subsets = features.get_rows("train", "val"), {"all": list(model.branches)}
    fit_adapters(model.top, features, rows)
    training_scores = score_rows(model, plan.task, features, rows, subsets)
    scores = _score_splits(plan, model, features, subsets, training_scores)
    evaluations = learner.evaluate_splits(postprocessor, scores)
    scores = {
        split: scores[split].select(np.isin(scores[split].sample_indices, list(evaluation.exact_match_rates)))
        for split, evaluation in evaluations.items()
    }
    predictor = Predictor(model, postprocessor, Cascade(), plan.reader)
    return TrainingResult(
        CalibratedHead(model, postprocessor, subsets, scores), predictor, scores, evaluations, None
    )


def _create_cascade_planner(plan: TrainingPlan) -> CascadePlanner:
    early_exit = plan.config.settings.predict.early_exit and plan.task.single_label
    return CascadePlanner(plan.branches, plan.reader, early_exit=early_exit)


def _remove_branches(model: TorchNetwork, plan: TrainingPlan, names: list[str]) -> TorchNetwork:
    """Return a new model without the branches `names`, which has the fitted adapters of `model`."""
    branches = [branch for branch in plan.branches if branch.name not in names]
    pruned_model = TorchNetwork(disable_branches(plan.config, names), branches, plan.task)
    for name in pruned_model.branches:
        pruned_model.top.get_adapter(name).load_state_dict(model.top.get_adapter(name).state_dict())
    return pruned_model


def _score_splits(
    plan: TrainingPlan,
    model: TorchNetwork,
    features: FeatureStore,
    branch_subsets: BranchSubsets,
    out_of_fold: SampleScores | None,
) -> dict[str, SampleScores]:
    """Return the held-out scores by split name, taken from `out_of_fold` for the splits that it covers."""
    scores = {}
    if out_of_fold:
        samples = [features.samples[index] for index in out_of_fold.sample_indices]
        scores["val"] = out_of_fold.select(np.array([sample.split == "val" for sample in samples]))
        # A `train_only` label may be a model's own prediction, so it must not score or calibrate a model.
        unscorable = plan.find_unscorable_labels()
        is_scorable = [not sample.record.train_only and sample.label not in unscorable for sample in samples]
        scores["cross_validation"] = out_of_fold.select(np.array(is_scorable))
        if plan.trains_on_all:
            scores["test"] = scores["cross_validation"]
    for split in ("val", "test"):
        if split not in scores and len(rows := features.get_rows(split)):
            scores[split] = score_rows(model, plan.task, features, rows, branch_subsets)
    return _drop_empty_splits(scores)


def _separate_picked_samples(
    scores: dict[str, SampleScores], features: FeatureStore
) -> dict[str, SampleScores]:
    """Move non-randomly selected samples, which would bias the metrics, to a split named `picked`."""
    is_picked = np.array([sample.record.picked for sample in features.samples])
    separated = {split: values.select(~is_picked[values.sample_indices]) for split, values in scores.items()}
    if out_of_fold := scores.get("cross_validation"):
        separated["picked"] = out_of_fold.select(is_picked[out_of_fold.sample_indices])
    return _drop_empty_splits(separated)


def _drop_empty_splits(scores: dict[str, SampleScores]) -> dict[str, SampleScores]:
    return {split: values for split, values in scores.items() if len(values.sample_indices)}
