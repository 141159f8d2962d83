"""Builds the manifest, metrics and predictions of a fitted model, in memory."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fusekit.core.config.resolve import Config
from fusekit.core.console import first_few
from fusekit.core.metrics import compute_metrics
from fusekit.data.deduplication.duplicates import get_group_hashes, serialize_hashes
from fusekit.inference.prediction import strip_label_names
from fusekit.inference.run.directory import WEIGHTS_FILE, InMemoryRun
from fusekit.inference.run.manifest import RunManifest
from fusekit.inference.segmentation.stack_metrics import build_segmentation_answers
from fusekit.training.branch_inputs import disable_branches, list_input_names
from fusekit.training.fitting import TrainingResult
from fusekit.training.plan import TrainingPlan
from fusekit.training.solvers.ridge import RidgeSolver
from fusekit.training.unlabelled import UNLABELLED


def create_run(plan: TrainingPlan, result: TrainingResult, **manifest_fields: Any) -> InMemoryRun:
    """Return the metadata of `result`. `manifest_fields` are the fields that `result` does not determine."""
    metrics, predictions = {}, {}
    for split in result.scores:
        metrics[split], predictions[split] = _evaluate_split(plan, result, split)
    split_rows = [
        {
            "id": sample.record.id,
            "label": sample.label,
            "split": sample.split,
            "marks": serialize_hashes(sample),
        }
        for sample in plan.samples
        if sample.split != UNLABELLED
    ]
    return InMemoryRun(
        _create_manifest(plan, result, manifest_fields),
        _relativize_weights_paths(plan.config).to_dict(),
        plan.task_state,
        metrics=json.loads(json.dumps(metrics)),  # The same types as in a saved run: lists, never tuples.
        predictions=predictions,
        history=result.head.history,
        split=split_rows,
    )


def _relativize_weights_paths(config: Config) -> Config:
    """Point the encoder options that name another run's weights file to the new run's own file."""
    branches = {}
    for name, branch in config.branches.items():
        options = {
            key: Path(WEIGHTS_FILE) if isinstance(value, Path) and value.name == WEIGHTS_FILE else value
            for key, value in branch.encoder.options.items()
        }
        branches[name] = replace(branch, encoder=replace(branch.encoder, options=options))
    return replace(config, branches=branches)


def _create_manifest(plan: TrainingPlan, result: TrainingResult, fields: dict[str, Any]) -> RunManifest:
    predictor, model, dropped = result.predictor, result.head.model, result.head.dropped_branches
    config = disable_branches(plan.config, dropped)
    inputs = list_input_names(config)
    registrations = dict.fromkeys(spec.registration for spec in [config.ocr, *config.iter_specs()])
    trainable_count = sum(parameter.numel() for parameter in model.get_trainable_parameters())
    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    notes = list(plan.notes)
    if dropped:
        notes.append(f"Dropped, as the held-out scores are as good without: {', '.join(dropped)}.")
    if plan.unreadable:
        notes.append(f"Unreadable, so skipped: {len(plan.unreadable)} ({first_few(plan.unreadable)}).")
    return RunManifest(
        fusekit=version("fusekit"),
        labels=list(plan.task.outputs),
        metric=plan.task.metric,
        inputs=inputs,
        columns=[name for name in inputs if plan.dataset.is_table and name in plan.dataset.inputs],
        components=[(item.entry.registry, item.entry.name, item.package) for item in registrations],
        origins={
            ".".join(spec.key): component.origin
            for branch in model.branches.values()
            for spec, component in branch.config.encoder.iter_components(branch.encoder)
            if component.origin
        },
        threshold=result.head.threshold,
        stages=predictor.cascade.stages,
        exit_thresholds=predictor.cascade.thresholds,
        dropped=dropped,
        closed_form=plan.solver is RidgeSolver,
        calibrated=predictor.postprocessor.is_calibrated,
        no_boundaries=result.no_boundaries_reason,
        parameters={"trainable": trainable_count, "frozen": parameter_count - trainable_count},
        hardware=str(model.hardware),
        notes=notes,
        skipped=plan.unreadable,
        cross_validated="cross_validation" in result.scores or "picked" in result.scores,
        best_epoch=result.head.best_epoch,
        **fields,
    )


def _evaluate_split(
    plan: TrainingPlan, result: TrainingResult, split: str
) -> tuple[dict[str, Any], dict[str, list]]:
    """Return the metrics of `split`, and its predictions as parallel lists."""
    task, model, postprocessor = plan.task, result.head.model, result.predictor.postprocessor
    scores, stacks = result.scores[split], result.stack_evaluations.get(split)
    indices, modalities = scores.sample_indices.tolist(), model.group_modalities()
    samples = [plan.samples[index] for index in indices]
    labels = [sample.label for sample in samples]
    if stacks and not task.labelled:
        answers = build_segmentation_answers(stacks.exact_match_rates[index] for index in indices)
        modalities = {}
    else:
        answers = scores.compute_answers(postprocessor, list(model.branches))
    metrics = compute_metrics(task, answers, labels) | ({"stacks": stacks.metrics} if stacks else {})
    metrics["without"] = {}
    for modality, masked in modalities.items() if len(modalities) > 1 else ():
        ablated = scores.compute_answers(
            postprocessor, [name for name in model.branches if name not in masked]
        )
        metrics["without"][modality] = float(task.scores(ablated, labels).mean())
    metrics["branch_weights"] = result.head.branch_weights or {
        name: float(weights.mean()) for name, weights in scores.weights.items()
    }
    return metrics, {key: [strip_label_names(answer[key]) for answer in answers] for key in answers[0]} | {
        "id": [sample.record.id for sample in samples],
        "identity": [sample.identity for sample in samples],
        "group": [next(iter(get_group_hashes(sample.record)), sample.group) for sample in samples],
        "label": labels,
        "answer": list(map(task.describe, answers)),
        "score": task.scores(answers, labels).tolist(),
    }
