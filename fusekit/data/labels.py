"""Normalises the labels of a data set for its task."""

import os
from dataclasses import replace
from pathlib import PurePath

from fusekit.core.interfaces.tasks import Task
from fusekit.core.records import Dataset
from fusekit.data.split_names import SPLIT_NAMES


def normalize_labels(dataset: Dataset, task: Task) -> Dataset:
    """Parse all labels of `dataset` in one `task.read` call, since one cell can disambiguate another."""
    if not task.labelled:
        return _assign_single_label(dataset, task.outputs[0])
    raw_labels = [record.label for record in dataset.records if record.label]
    if (normalized := list(task.read(raw_labels))) == raw_labels:
        return dataset
    labels = iter(normalized)
    records = [replace(record, label=next(labels)) if record.label else record for record in dataset.records]
    return replace(dataset, records=records)


def _assign_single_label(dataset: Dataset, label: str) -> Dataset:
    """Give all records `label`, for an unlabelled task. Top-level directories may still define splits."""
    records = [replace(record, label=label) for record in dataset.records]
    if records and all(PurePath(record.id).is_absolute() for record in records):
        root = os.path.commonpath([PurePath(record.id).parent for record in records])
        paths = [PurePath(record.id).relative_to(root) for record in records]
        splits = [SPLIT_NAMES.get(path.parts[0].lower()) for path in paths]
        records = [
            replace(record, id=path.as_posix(), split=split if "train" in splits else None)
            for record, path, split in zip(records, paths, splits, strict=True)
        ]
    return replace(dataset, records=records)
