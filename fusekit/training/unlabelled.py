"""Lists and deduplicates the unlabelled documents that are used for pseudo-labelling."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fusekit.core.config.resolve import Config
from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset
from fusekit.data.deduplication.duplicates import Sample, assign_groups, drop_duplicates, identify_samples
from fusekit.data.sources import collect_inputs

UNLABELLED = "unlabelled"
"""The value of `Sample.split` for an unlabelled document."""

MAX_UNLABELLED_DOCUMENTS = 2000


def load_unlabelled_data(config: Config, max_count: int = MAX_UNLABELLED_DOCUMENTS) -> Dataset:
    """Return up to `max_count` evenly spaced records of `data.unlabelled`, without labels or splits."""
    paths = config.settings.data.unlabelled
    datasets = collect_inputs(paths, config.source)
    records = [record for dataset in datasets for record in dataset.records]
    if missing := [record.id for record in records if record.error and record.id in paths]:
        raise FusekitError(f"--unlabelled: {missing[0]} cannot be read. Check the path.")
    if paths and not records:
        raise FusekitError(f"--unlabelled: there are no documents in {', '.join(paths)}.")
    indices = np.linspace(0, len(records) - 1, min(max_count, len(records)), dtype=int)
    sampled = [
        replace(records[index], id=f"{records[index].id} ({UNLABELLED})", label=None, split=None)
        for index in indices
    ]
    notes = [note for dataset in datasets for note in dataset.notes]
    if len(sampled) < len(records):
        notes.append(
            f"Of the {len(records):,} unlabelled documents, {len(sampled):,} are enough, and are used."
        )
    inputs = {name: kind for dataset in datasets for name, kind in dataset.inputs.items()}
    return Dataset(sampled, inputs, notes, any(dataset.is_table for dataset in datasets))


def select_unlabelled_samples(
    dataset: Dataset, labelled: Sequence[Sample], overlap_note: str = "among the labelled examples already"
) -> tuple[list[Sample], list[str]]:
    """Return the distinct samples of `dataset`, without duplicates of `labelled`, and notes."""
    if not dataset.records:
        return [], []
    samples, unreadable = identify_samples(dataset)
    labelled_copies = [replace(sample) for sample in labelled]  # assign_groups modifies its arguments.
    assign_groups([*labelled_copies, *samples])
    labelled_groups = {sample.group for sample in labelled_copies}
    unlabelled = [sample for sample in samples if sample.group not in labelled_groups]
    distinct, _ = drop_duplicates(unlabelled)
    notes = [*dataset.notes, f"Learning from {len(distinct):,} unlabelled documents too."]
    if overlap_count := len(samples) - len(unlabelled):
        notes.append(f"Unlabelled documents that are {overlap_note}: {overlap_count:,}.")
    if duplicate_count := len(unlabelled) - len(distinct):
        notes.append(f"Duplicate unlabelled documents, counted once: {duplicate_count:,}.")
    notes += describe_unreadable_records(unreadable)
    return [replace(sample, split=UNLABELLED) for sample in distinct], notes


def describe_unreadable_records(record_ids: Collection[str]) -> list[str]:
    """Return a note on the unreadable unlabelled records `record_ids`, or `[]` if there are none."""
    note = f"Unlabelled documents left out, as unreadable: {len(record_ids):,} ({first_few(record_ids)})."
    return [note] if record_ids else []
