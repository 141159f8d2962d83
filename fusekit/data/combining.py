"""Combines several data sets into one."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset, InputKind

COMBINED = "combined"


def list_source_parts(source: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Flatten the config table `source` into the tables of its non-combined sources."""
    if source.get("kind") != COMBINED:
        return [source]
    return [leaf for part in source.get("parts", ()) for leaf in list_source_parts(part)]


def merge_source_options(source: Mapping[str, Any]) -> dict[str, Any]:
    """Merge the options of all parts of `source`, including their table layout options."""
    return {name: value for part in list_source_parts(source) for name, value in part.items()}


def combine_datasets(datasets: Sequence[Dataset], places: Sequence[str | os.PathLike[str] | None]) -> Dataset:
    """Concatenate `datasets`, prefixing every record id with the name of its data set.

    Args:
        datasets: The data sets, which keep their own splits, groups and inputs.
        places: The path of every data set, or `None` if it has none.
    """
    if len(datasets) == 1:
        return datasets[0]
    datasets_by_name = dict(zip(_compute_unique_names(places), datasets, strict=True))
    _check_label_case(datasets_by_name)
    kinds = _merge_input_kinds(datasets_by_name)
    combined = Dataset([], kinds, is_table=any(dataset.is_table for dataset in datasets))
    for name, dataset in datasets_by_name.items():
        # A missing `text` key means that the text is extracted, whereas `None` means that it is absent.
        absent = dict.fromkeys(kinds.keys() - dataset.inputs.keys() - {"text"} if combined.is_table else ())
        combined.records += [
            replace(record, id=f"{name}/{record.id}", inputs=absent | dict(record.inputs))
            for record in dataset.records
        ]
        combined.notes += [f"{name}: {note}" for note in dataset.notes]
        if absent:
            combined.notes.append(
                f"{name} lacks these inputs, so they count as absent: {first_few(sorted(absent))}."
            )
    sizes = ", ".join(f"{len(dataset.records)} in {name}" for name, dataset in datasets_by_name.items())
    combined.notes.insert(0, f"Records: {sizes}.")
    return combined


def _compute_unique_names(locations: Sequence[str | os.PathLike[str] | None]) -> list[str]:
    """Return the shortest distinct suffixes of `locations`, or numbered names if they are not distinct."""
    paths = [PurePath(path or f"data {position}").parts for position, path in enumerate(locations, 1)]
    for length in range(1, max(map(len, paths)) + 1):
        names = [PurePath(*parts[-length:]).as_posix() for parts in paths]
        if len(set(names)) == len(names):
            return names
    return [f"data {position}" for position in range(1, len(paths) + 1)]


def _check_label_case(datasets_by_name: Mapping[str, Dataset]) -> None:
    spellings: dict[str, tuple[str, str]] = {}
    for name, dataset in datasets_by_name.items():
        for label in sorted({record.label for record in dataset.records if record.label}):
            first, first_dataset = spellings.setdefault(label.casefold(), (label, name))
            if first != label and first_dataset != name:
                raise FusekitError(
                    f'the labels "{first}" in {first_dataset} and "{label}" in {name} differ only in case. '
                    "Spell them alike if they are one class, or clearly apart if not."
                )


def _merge_input_kinds(datasets_by_name: Mapping[str, Dataset]) -> dict[str, InputKind]:
    kinds = {key: kind for dataset in datasets_by_name.values() for key, kind in dataset.inputs.items()}
    for key in kinds:
        # The inferred kind of an empty column is arbitrary.
        dataset_by_kind = {
            dataset.inputs[key]: name
            for name, dataset in datasets_by_name.items()
            if key in dataset.inputs and any(record.inputs.get(key) for record in dataset.records)
        }
        if dataset_by_kind.keys() == {"text", "value"}:
            kinds[key] = "text"  # A small sample of short texts is inferred as categories.
        elif len(dataset_by_kind) > 1:
            description = " but ".join(f"{kind}s in {name}" for kind, name in dataset_by_kind.items())
            raise FusekitError(f'"{key}" holds {description}. Rename one of the columns.')
        elif dataset_by_kind:
            [kinds[key]] = dataset_by_kind
    return kinds
