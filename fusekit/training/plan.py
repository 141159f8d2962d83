"""Validates a config against its data and splits the data, before any slow work."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusekit.core.config.layers import Overrides
from fusekit.core.config.resolve import Config, add_error_origin, build_layers, resolve_config
from fusekit.core.config.schema import DataSection
from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.interfaces.tasks import Task
from fusekit.core.metrics import check_metric
from fusekit.core.options import ComponentSpec, OptionError
from fusekit.core.records import Dataset
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.permissions import list_record_files
from fusekit.data import splits
from fusekit.data.combining import list_source_parts
from fusekit.data.deduplication.duplicates import Sample, identify_samples
from fusekit.data.labels import normalize_labels
from fusekit.data.reader import InputReader
from fusekit.data.sources import DataLike
from fusekit.inference.backends.torch_branch import TorchBranch, build_branches
from fusekit.models.device import Hardware
from fusekit.training.branch_inputs import match_branch_inputs
from fusekit.training.datasets import ConfigLike, load_training_data, select_config
from fusekit.training.solvers.base import Solver
from fusekit.training.solvers.selection import select_solver
from fusekit.training.unlabelled import (
    UNLABELLED,
    describe_unreadable_records,
    load_unlabelled_data,
    select_unlabelled_samples,
)
from fusekit.training.zero_shot import check_zero_shot_support

logger = logging.getLogger(__name__)

MAX_RARE_CLASS_SIZE = 5
REDACTED_ROW_ERROR = "a cell or file of this row cannot be read"
ZERO_SHOT_NOTE = (
    "No example has a label, so the accuracy is unknown, and confidence only ranks the answers: it is not "
    "calibrated. To learn both, give some labelled examples with --data."
)


@dataclass(frozen=True)
class TrainingPlan:
    """A validated config, with its data listed and split and its task fitted.

    Attributes:
        unreadable: Error messages by record id.
        task_state: The result of `Task.fit`.
        trains_on_all: There are too few samples for a test split, so leave-one-out scores replace it.
    """

    config: Config
    dataset: Dataset
    samples: list[Sample]
    unreadable: dict[str, str]
    notes: list[str]
    branches: list[TorchBranch]
    reader: InputReader
    task: Task
    task_state: State
    solver: type[Solver]
    trains_on_all: bool

    def with_samples(self, samples: list[Sample]) -> "TrainingPlan":
        """Return a copy with `samples`, and a new task that is fitted to their labels."""
        task, fitting_splits = self.config.task.build(), set(self.solver.fitting_splits) - {UNLABELLED}
        labels = [sample.label for sample in samples if sample.split in fitting_splits]
        task_state = fit_task(task, labels, self.config.settings.data.classes)
        return replace(self, samples=samples, task=task, task_state=task_state)

    def find_unscorable_labels(self) -> set[str]:
        """Return the classes that have a single group, which leave-one-out scoring cannot predict."""
        if not (self.solver.leave_one_out and self.task.single_label):
            return set()
        groups = {(sample.label, sample.group) for sample in self.samples if sample.split in ("train", "val")}
        return {label for label, count in Counter(label for label, _ in groups).items() if count == 1}

    def list_data_paths(self) -> list[Path]:
        """Return the files and directories of the data, whose permissions limit those of the run."""
        paths = [part["path"] for part in list_source_parts(self.config.source) if "path" in part]
        paths += self.config.settings.data.unlabelled
        return [*map(Path, paths), *list_record_files(sample.record for sample in self.samples)]

    def compute_identity(self) -> dict[str, Any]:
        """Return the `config` and the `data` hash, which must be unchanged to resume a run."""
        table = self.config.to_dict()
        table["data"].pop("source", None)
        texts = (sample.record.inputs.get("text") for sample in self.samples)
        rows = [(sample.identity, sample.label, sample.split) for sample in self.samples]
        text_digests = [getattr(text, "digest", text) for text in texts]
        return {"config": table, "data": compute_digest(rows, text_digests)}

    def drop_unreadable(self, errors: Mapping[str, str]) -> "TrainingPlan":
        """Return a copy without the records in `errors`, which maps record ids to messages.

        Raises:
            FusekitError: A labelled record is unreadable and `data.skip_unreadable` is false, or no
                training record remains.
        """
        removed = [sample for sample in self.samples if sample.record.id in errors]
        unlabelled_ids = [sample.record.id for sample in removed if sample.split == UNLABELLED]
        unreadable = self.unreadable | {key: errors[key] for key in errors if key not in unlabelled_ids}
        if unreadable and not self.config.settings.data.skip_unreadable:
            raise create_unreadable_error(unreadable)
        samples = [sample for sample in self.samples if sample.record.id not in errors]
        if not any(sample.split in self.solver.fitting_splits for sample in samples):
            raise create_unreadable_error({**errors, **unreadable}, "No training record remains.")
        for record_id, message in unreadable.items():
            # A row's error may quote a cell, so it is logged now and is not saved with the run.
            if self.dataset.is_table and message != REDACTED_ROW_ERROR:
                logger.info("Skipping %s: %s", record_id, message)
                unreadable[record_id] = REDACTED_ROW_ERROR
        notes = self.notes + describe_unreadable_records(unlabelled_ids)
        plan = replace(self, unreadable=unreadable, notes=notes)
        return plan.with_samples(samples) if removed else plan


def create_plan(
    config: ConfigLike,
    data: DataLike = None,
    overrides: Overrides = (),
    *,
    allow_remote: bool = False,
    unlabelled: Dataset | None = None,
) -> TrainingPlan:
    """Validate `config`, list and split `data`, and check that all required resources are available.

    Args:
        unlabelled: Records to use in place of those that `data.unlabelled` names.
    """
    layers = build_layers(select_config(config, data), overrides, has_data=data is not None)
    try:
        return _build_plan(resolve_config(layers), data, unlabelled, allow_remote)
    except OptionError as error:
        raise add_error_origin(error, layers) from error.__cause__


def _build_plan(
    config: Config, data: DataLike, unlabelled: Dataset | None, allow_remote: bool
) -> TrainingPlan:
    settings = config.settings
    hardware = Hardware.select_device(settings.train.device, settings.train.precision)
    task: Task = config.task.build()
    solver = select_solver(config, task)
    _check_compatibility(config, task, solver, has_unlabelled=bool(settings.data.unlabelled or unlabelled))
    unlabelled = unlabelled or load_unlabelled_data(config)

    samples: list[Sample] = []
    unreadable: dict[str, str] = {}
    split_notes: list[str] = []
    checked_specs: list[ComponentSpec] = []
    trains_on_all = False
    if data is None and not config.source and settings.data.classes:
        dataset = replace(unlabelled, records=[], notes=[ZERO_SHOT_NOTE])
    else:
        config, dataset = load_training_data(config, data)
        if not dataset.records:
            raise FusekitError(" ".join(["the data holds no records.", *dataset.notes]))
        dataset = normalize_labels(dataset, task)
        # Fail before deduplication, which decodes every page.
        checked_specs = list(match_branch_inputs(config, dataset, [])[0].iter_specs())
        _download_resources(checked_specs)
        splits.check_split_sizes(settings.data, dataset.records)
        samples, unreadable = identify_samples(dataset)
        if not samples:
            raise create_unreadable_error(unreadable, "No readable record remains.")
        samples, split_notes, trains_on_all = split_samples(samples, settings.data, task, solver)
    unlabelled_samples, unlabelled_notes = select_unlabelled_samples(unlabelled, samples)
    if not (samples := samples + unlabelled_samples):
        raise FusekitError(" ".join(["--unlabelled: no document can be read.", *unlabelled_notes]))

    config, input_notes = match_branch_inputs(config, dataset, samples)
    _download_resources(spec for spec in config.iter_specs() if spec not in checked_specs)
    if all(branch.frozen for branch in config.get_active_branches().values()):
        hardware = replace(hardware, bfloat16=False)
    branches = build_branches(config, hardware)
    check_zero_shot_support(branches, settings.data.classes, [sample.label for sample in samples])
    input_specs = [branch.input_spec for branch in branches]
    reader = InputReader(
        input_specs, config.ocr, config.settings.documents, cache=True, allow_remote=allow_remote
    )
    reader.get_thread_count(sample.record for sample in samples)  # Raises if OCR is required but unavailable.

    notes = [*dataset.notes, *split_notes, *unlabelled_notes, *input_notes]
    plan = TrainingPlan(
        config, dataset, [], unreadable, notes, branches, reader, task, {}, solver, trains_on_all
    ).with_samples(samples)
    notes = notes + describe_unseen_labels(plan.task, samples)
    if labels := plan.find_unscorable_labels():
        notes.append(f"Learned from one example, so not cross-validated: {first_few(sorted(labels))}.")
    return replace(plan, notes=notes)


def _check_compatibility(config: Config, task: Task, solver: type[Solver], *, has_unlabelled: bool) -> None:
    """Raise `FusekitError` if the task, the solver and the data options cannot be combined."""
    check_metric(task)
    classes = config.settings.data.classes
    if not (task.labelled or all(branch.frozen for branch in config.get_active_branches().values())):
        raise FusekitError(
            f"task.kind={config.task.kind} trains no encoder. Set frozen = true on every branch."
        )
    if (has_unlabelled or classes) and UNLABELLED not in solver.fitting_splits:
        raise FusekitError(
            "--unlabelled and --classes require the closed-form solver, but this config selects "
            f'"{solver.name}". '
            "Use the recommended composition with its default fusion, head, loss and train.l2."
        )
    if classes and not (has_unlabelled and task.single_label):
        raise FusekitError(
            "--classes requires a single-label task and unlabelled documents. Add --unlabelled PATH."
        )


def fit_task(task: Task, labels: Sequence[str], zero_shot_classes: Sequence[str] = ()) -> State:
    """Fit and set up `task` on `labels` and `zero_shot_classes`, and return its state."""
    known_labels = {label.casefold() for label in labels}
    new_classes = (name for name in dict.fromkeys(zero_shot_classes) if name.casefold() not in known_labels)
    state = task.fit([*labels, *new_classes])
    task.setup(state)
    return state


def describe_unseen_labels(task: Task, samples: Sequence[Sample]) -> list[str]:
    """Return a note on the labels of `samples` that `task` cannot predict, or `[]` if there are none."""
    labels = sorted({sample.label for sample in samples if sample.label})
    unseen = [label for label, weight in zip(labels, task.weights(labels), strict=True) if not weight]
    return [f"Not in the training split, so always scored as errors: {first_few(unseen)}."] if unseen else []


def create_unreadable_error(
    errors: Mapping[str, str], remedy: str = "Repair or remove them, or pass --skip-unreadable."
) -> FusekitError:
    lines = "".join(f"\n  {record_id}: {message}" for record_id, message in errors.items())
    return FusekitError(f"{len(errors)} of the records cannot be read. {remedy}{lines}")


def find_missing_resources(specs: Iterable[ComponentSpec], *, download: bool = False) -> list[str]:
    """Return an error for every encoder that lacks a resource. With `download`, fetch pretrained files."""
    messages = []
    for spec in specs:
        if spec.registration.entry.registry in ("encoders", "vectors"):
            try:
                component = spec.build()
                component.check()
                if download:
                    component.download()
            except FusekitError as error:
                keyed_error = error if isinstance(error, OptionError) else OptionError(spec.key, str(error))
                messages.append(spec.redact(str(keyed_error)))
    return list(dict.fromkeys(messages))


def _download_resources(specs: Iterable[ComponentSpec]) -> None:
    if messages := find_missing_resources(specs, download=True):
        raise FusekitError("\n".join(messages))


def split_samples(
    samples: list[Sample], settings: DataSection, task: Task, solver: type[Solver]
) -> tuple[list[Sample], list[str], bool]:
    """Return `samples` with splits assigned, notes, and the value of `TrainingPlan.trains_on_all`."""
    defaults = DataSection()
    has_explicit_splits = any(sample.split for sample in samples) or (
        (settings.train, settings.val, settings.folds) != (defaults.train, defaults.val, None)
    )
    samples, notes = splits.assign_splits(samples, settings, task)
    if has_explicit_splits or not (solver.leave_one_out and settings.few > 0):
        return samples, notes, False
    # With no labels, nothing is tuned on the held-out scores, so they need no separate test split.
    if not task.labelled:
        return [replace(sample, split="train") for sample in samples], notes, True
    strata = {name for names in task.strata([sample.label for sample in samples]) for name in names}
    if len(samples) > settings.few * len(strata):
        return _move_rare_classes_to_train(samples) if task.single_label else samples, notes, False
    note = (
        f"With only {len(samples)} examples, all are learned from, and each is scored as if it had been "
        "left out. That score is rough: see its interval."
    )
    return [replace(sample, split="train") for sample in samples], [*notes, note], True


def _move_rare_classes_to_train(samples: list[Sample]) -> list[Sample]:
    """Assign classes of at most `MAX_RARE_CLASS_SIZE` samples to `train`, where they are cross-validated."""
    class_sizes = Counter(sample.label for sample in samples)
    rare_groups = {sample.group for sample in samples if class_sizes[sample.label] <= MAX_RARE_CLASS_SIZE}
    return [replace(sample, split="train") if sample.group in rare_groups else sample for sample in samples]
