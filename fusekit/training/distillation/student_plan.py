"""Derive the student run's plan from the teacher's config and data."""

import shlex
from dataclasses import replace
from typing import Any

from fusekit.core.config.layers import ConfigLayers, Overrides
from fusekit.core.console import first_few
from fusekit.core.errors import ConfigError, FusekitError
from fusekit.data.combining import list_source_parts
from fusekit.data.reader import IMAGE, PAGE_IMAGE
from fusekit.data.sources import DataLike
from fusekit.inference.backends.interface import Network
from fusekit.inference.classifier import Classifier
from fusekit.inference.run.directory import CONFIG_FILE, Run
from fusekit.inference.run.graphs import get_encoder_prefix
from fusekit.training.cascade import DISTILLED_ENCODER_KIND
from fusekit.training.datasets import contains_files
from fusekit.training.plan import TrainingPlan, create_plan
from fusekit.training.unlabelled import UNLABELLED

STUDENT_BRANCH = "student"
MIN_TEACHER_PARAMETERS = 5_000_000
STUDENT_COMPONENT_COUNT = 128
SIZE_LIMITS = {("adapter", "normalize", "components"): 192, ("encoder", "tfidf", "features"): 20_000}
"""Upper limits for the retained branches, whose PCA matrices would otherwise be half of the run's size."""


def list_image_branches(model: Network) -> list[str]:
    return [name for name, branch in model.branches.items() if branch.input_spec == PAGE_IMAGE]


def select_teacher_branches(teacher: Classifier) -> list[str]:
    """Return the names of the frozen image branches with at least `MIN_TEACHER_PARAMETERS` parameters."""
    run, model = teacher.run, teacher.predictor.model
    if STUDENT_BRANCH in model.branches:
        raise FusekitError(f'{run.directory} has a branch "{STUDENT_BRANCH}". Distil its teacher run.')
    names = [
        name
        for index, name in enumerate(model.branches)
        if name in list_image_branches(model)
        and teacher.config.settings.branches[name].frozen
        and sum(array.size for array in run.weights(get_encoder_prefix(index)).values())
        >= MIN_TEACHER_PARAMETERS
    ]
    if not names:
        raise FusekitError(
            f"{run.directory} has no large frozen image encoder, so there is nothing to distil. Use it "
            "unchanged, or distil a run of the recommended composition."
        )
    return names


def create_student_plan(
    teacher: Classifier,
    teacher_branches: list[str],
    encoder_table: dict[str, Any],
    data: DataLike,
    overrides: Overrides,
    *,
    allow_remote: bool,
) -> TrainingPlan:
    """Plan a run in which one branch with `encoder_table` replaces `teacher_branches`.

    Raises:
        FusekitError: The labelled documents or their splits differ from the teacher's.
    """
    run = teacher.run
    source = run.table["data"].get("source", {})
    if not run.split:
        raise FusekitError(
            f"{run.directory} is a zero-shot run, which requires its large encoder. Retrain it with labelled "
            "examples, such as a sorted directory that you have corrected."
        )
    if data is None and "kind" not in source:
        raise FusekitError(f"{run.directory} was trained on in-memory data. Pass the same data as `data`.")
    layers = _build_student_config(teacher, teacher_branches, encoder_table)
    try:
        plan = create_plan(layers, data, overrides, allow_remote=allow_remote)
    except (FusekitError, OSError) as error:
        if data is not None or all(
            contains_files(part["path"]) for part in list_source_parts(source) if "path" in part
        ):
            raise
        raise FusekitError(
            f"the labelled documents of {run.directory} are required, and cannot be found ({error}) "
            "If they have moved, pass their new path as --data."
        ) from None
    _check_same_documents(plan, run)
    student = plan.config.get_active_branches().get(STUDENT_BRANCH)
    if not (student and student.frozen and student.encoder.kind == DISTILLED_ENCODER_KIND):
        raise ConfigError(
            f'branches.{STUDENT_BRANCH}: must be a frozen "{DISTILLED_ENCODER_KIND}" encoder that the fusion '
            "uses. If the fusion lists its branches, add this branch with --set."
        )
    if missing := set(run.table["data"].get("unlabelled", ())) - set(plan.config.settings.data.unlabelled):
        note = f"data.unlabelled: skipped as missing or empty: {first_few(sorted(missing))}."
        return replace(plan, notes=[*plan.notes, note])
    return plan


def _build_student_config(
    teacher: Classifier, teacher_branches: list[str], encoder_table: dict[str, Any]
) -> ConfigLayers:
    run, table = teacher.run, teacher.config.to_dict()
    table["data"]["source"] = run.table["data"].get("source", {})
    table["data"]["unlabelled"] = list(filter(contains_files, table["data"]["unlabelled"]))
    if zero_shot := set(run.labels).intersection(table["data"]["classes"]) - {
        row["label"] for row in run.split
    }:
        raise FusekitError(
            f"{run.directory} has zero-shot classes ({first_few(sorted(zero_shot))}), which require its "
            "large encoder. Retrain it with examples of every class."
        )
    table["data"]["classes"] = []
    table["train"]["device"] = "auto"  # The teacher may have been trained on another machine.
    layers = ConfigLayers()
    layers.merge(table, (run.directory / CONFIG_FILE).resolve())
    overrides: dict[str, Any] = {f"branches.{name}": {"enabled": False} for name in teacher_branches}
    overrides[f"branches.{STUDENT_BRANCH}"] = {
        "input": IMAGE,
        "frozen": True,
        "encoder": encoder_table,
        "adapter": {"kind": "normalize", "components": STUDENT_COMPONENT_COUNT},
    }
    for name in teacher.predictor.model.branches.keys() - teacher_branches:
        for (component, kind, option), limit in SIZE_LIMITS.items():
            options = table["branches"][name].get(component, {})
            if options.get("kind") == kind and options.get(option, 0) > limit:
                overrides[f"branches.{name}.{component}.{option}"] = limit
    # In per-branch fusion options such as `alphas`, the student gets the sum of the teacher branches' values.
    for option, values in table["fusion"].items():
        if isinstance(values, dict) and (
            weights := [values[name] for name in teacher_branches if name in values]
        ):
            retained = {name: value for name, value in values.items() if name not in teacher_branches}
            overrides[f"fusion.{option}"] = retained | {STUDENT_BRANCH: sum(weights)}
    layers.apply_overrides(overrides)
    return layers


def _check_same_documents(plan: TrainingPlan, run: Run) -> None:
    """Raise `FusekitError` if the documents, labels or splits of `plan` differ from those of `run`."""
    expected = {row["marks"][0]: row for row in run.split}
    actual = {
        sample.identity: sample
        for sample in plan.samples
        if sample.split != UNLABELLED
        and (sample.identity in expected or sample.record.id not in run.manifest.skipped)
    }
    pairs = [(row, actual[identity]) for identity, row in expected.items() if identity in actual]
    changes = {
        "missing or edited": [row["id"] for identity, row in expected.items() if identity not in actual],
        "new": [sample.record.id for identity, sample in actual.items() if identity not in expected],
        "relabelled": [sample.record.id for row, sample in pairs if row["label"] != sample.label],
    }
    if not any(changes.values()):
        changes["in another split"] = [
            sample.record.id for row, sample in pairs if row["split"] != sample.split
        ]
    if details := [f"{len(ids):,} {change} ({first_few(ids)})" for change, ids in changes.items() if ids]:
        raise FusekitError(
            f"the labelled documents differ from the training data of {run.directory}: {'; '.join(details)}. "
            "Pass the originals as --data, or train on these first and distil that run: "
            f"fusekit train {shlex.quote(str(run.directory / CONFIG_FILE))} --data DATA"
        )
