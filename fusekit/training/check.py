"""Validates a config and its data without training."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from fusekit.core.config.layers import Overrides
from fusekit.core.config.resolve import Config, build_layers, resolve_config
from fusekit.core.config.schema import AUTO
from fusekit.core.console import progress
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.interfaces.tasks import Task
from fusekit.core.options import configure_component
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Dataset
from fusekit.data.combining import list_source_parts
from fusekit.data.deduplication.duplicates import Sample, identify_samples
from fusekit.data.labels import normalize_labels
from fusekit.data.loader import RecordLoader
from fusekit.data.reader import IMAGE, PAGE_IMAGE, PAGE_TEXT, InputReader, InputSpec
from fusekit.data.sources import DataLike
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.models.device import Hardware
from fusekit.training.branch_inputs import match_branch_inputs
from fusekit.training.datasets import SOURCE_KEY, ConfigLike, load_training_data, select_config
from fusekit.training.plan import describe_unseen_labels, find_missing_resources, fit_task, split_samples
from fusekit.training.solvers.selection import select_solver

DEFAULT_CLASS_COUNT = 10


@dataclass
class Findings:
    """The result of `check`.

    Attributes:
        missing: The errors that would prevent training from starting.
        counts: Record counts by class and split.
        branches: The input, encoder, width and parameter count of every branch, before fitting.
    """

    missing: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    records: int = 0
    blank: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)
    branches: list[dict[str, Any]] = field(default_factory=list)
    classes: int = DEFAULT_CLASS_COUNT
    trainable: int | None = None


def check(config: ConfigLike = None, *, data: DataLike = None, overrides: Overrides = ()) -> Findings:
    """Validate `config`, list its missing resources, count its parameters, and summarise `data` if given."""
    resolved = resolve_config(build_layers(select_config(config, data), overrides))
    findings = Findings()
    task: Task = resolved.task.build()
    task.setup(task.fit([]))
    task.outputs = task.outputs or [""] * DEFAULT_CLASS_COUNT
    samples: list[Sample] = []
    source = resolved.source
    if data is None and source and not all("path" in part for part in list_source_parts(source)):
        # Listing a remote source would download all of it.
        findings.notes.append("The config's data is not in a local file or directory, so it was not read.")
        try:
            configure_component("sources", source, SOURCE_KEY, resolved.resolve_path).build().check()
        except FusekitError as error:
            findings.missing.append(str(error))
    elif data is not None or resolved.source:
        try:
            resolved, dataset = load_training_data(resolved, data)
            samples = _summarize_data(resolved, normalize_labels(dataset, task), task, findings)
            resolved, notes = match_branch_inputs(resolved, dataset, samples)
            findings.notes += notes
        except FusekitError as error:
            findings.missing.append(str(error))
    missing_resources = find_missing_resources(resolved.iter_specs())
    findings.missing += missing_resources
    input_specs = [
        InputSpec(branch.inputs, branch.encoder.build().takes)
        for branch in resolved.get_active_branches().values()
    ]
    reader = InputReader(input_specs, resolved.ocr, resolved.settings.documents, allow_remote=True)
    requires_ocr = (
        reader.will_ocr(sample.record for sample in samples)
        if samples
        else any(map(reader.may_ocr, input_specs))
    )
    try:
        if requires_ocr or any(AUTO in input_spec.inputs for input_spec in input_specs):
            reader.ocr.start_engine()
    except FusekitError as error:
        findings.missing.append(str(error))
    _measure_model(resolved, task, findings, missing_resources)
    return findings


def _summarize_data(config: Config, dataset: Dataset, task: Task, findings: Findings) -> list[Sample]:
    input_specs = [PAGE_IMAGE, PAGE_TEXT] if dataset.inputs.get(IMAGE) == "image" else [PAGE_TEXT]
    reader = InputReader(input_specs, config.ocr, config.settings.documents, cache=True)

    def check_readable(sample: Sample) -> bool:
        try:
            with RecordLoader(reader, sample.record) as loader:
                if loader.sample_pages()[0].is_blank:
                    findings.blank.append(sample.record.id)
        except InputError as error:
            findings.unreadable[sample.record.id] = str(error)
        return sample.record.id not in findings.unreadable

    findings.notes += dataset.notes
    samples, findings.unreadable = identify_samples(dataset)
    readable = list(progress(map_parallel(check_readable, samples), "Reading", len(samples)))
    samples = [sample for sample, is_readable in zip(samples, readable, strict=True) if is_readable]
    samples, notes, _ = split_samples(samples, config.settings.data, task, select_solver(config, task))
    for sample, strata in zip(samples, task.strata([sample.label for sample in samples]), strict=True):
        for name in strata:
            findings.counts.setdefault(name, Counter())[sample.split or ""] += 1
    findings.counts, findings.records = dict(sorted(findings.counts.items())), len(samples)
    fit_task(
        task, [sample.label for sample in samples if sample.split == "train"], config.settings.data.classes
    )
    findings.notes += notes + describe_unseen_labels(task, samples)
    return samples


def _measure_model(config: Config, task: Task, findings: Findings, missing_resources: list[str]) -> None:
    hardware = Hardware.select_device("cpu", "float32")
    branches = []
    for name, branch_config in config.get_active_branches().items():
        branch = TorchBranch(name, branch_config, hardware)
        row = {
            "name": name,
            "input": ", ".join(branch_config.inputs),
            "encoder": branch_config.encoder.kind,
            "frozen": branch_config.frozen,
        }
        findings.branches.append(row)
        if any(message.startswith(f"branches.{name}.") for message in missing_resources):
            continue
        try:
            branch.setup(branch.encoder.fit([]), pretrained=False)
        except FusekitError as error:
            findings.missing.append(f"branches.{name}: {error}")
            continue
        row |= {
            "width": branch.encoder.width,
            "parameters": sum(parameter.numel() for parameter in branch.parameters()),
        }
        branches.append(branch)
    findings.classes = len(task.outputs)
    if len(branches) == len(findings.branches):
        findings.trainable = sum(
            parameter.numel() for parameter in TorchNetwork(config, branches, task).get_trainable_parameters()
        )
