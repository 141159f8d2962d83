"""Resolves paths, URLs and in-memory objects to data sets."""

import io
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusekit.core.errors import ConfigError, FusekitError
from fusekit.core.options import (
    ComponentSpec,
    PathResolver,
    configure_component,
    get_option_schema,
    resolve_from_cwd,
)
from fusekit.core.records import Dataset, File, Record, TextFile
from fusekit.core.registry import get_plugin_registry

logger = logging.getLogger(__name__)

DataLike = Any
"""A directory, a table's path, `hf://owner/name`, a pandas DataFrame, or a `Dataset`."""

# These describe a table's layout, not its location, so they also apply to a run's later data.
FRAME_LAYOUT_OPTIONS = ("columns", "exclude", "label")
TABLE_LAYOUT_OPTIONS = (*FRAME_LAYOUT_OPTIONS, "encoding")


def resolve_source(
    location: str | os.PathLike[str],
    options: Mapping[str, Any],
    *,
    labelled: bool = True,
    training: bool = True,
    anchor: PathResolver = resolve_from_cwd,
) -> ComponentSpec:
    """Configure the first source that accepts `location`, with the entries of `options` that apply to it."""
    location = os.fspath(location)
    sources = []
    for registration in get_plugin_registry().list_registrations("sources"):
        try:
            sources.append((registration, registration.load_class()))
        except ConfigError as error:
            if location.startswith(f"{registration.entry.name}://"):
                raise
            if not registration.missing_modules:
                logger.warning("%s", str(error))
    for registration, source in sorted(sources, key=lambda pair: pair[1].fallback):
        if (located := source.locate(location, labelled)) is None:
            continue
        kind, fields = registration.entry.name, get_option_schema(source).model.model_fields
        is_same_kind = options.get("kind", kind) == kind
        names = (
            name for name in options if (name in fields if name in TABLE_LAYOUT_OPTIONS else is_same_kind)
        )
        table = {name: options[name] for name in names}
        if "training" in fields:
            table["training"] = training
        table |= {
            name: Path(value).absolute() if name == "path" else value for name, value in located.items()
        }
        return configure_component("sources", table | {"kind": kind}, ("data", "source"), anchor)
    if "://" not in location and not Path(location).exists():
        raise FusekitError(f"{location}: no such file or folder.")
    raise FusekitError(
        f"{location}: no installed source reads this. Give a directory of class directories, or a table."
    )


def load_data(
    data: DataLike, options: Mapping[str, Any], *, labelled: bool = True, training: bool = True
) -> Dataset:
    """List the records of `data`. `training` is false for labelled evaluation data."""
    if isinstance(data, Dataset):
        return data
    if _is_frame(data):
        from fusekit.data.tables.frames import read_frame

        layout = {name: options[name] for name in FRAME_LAYOUT_OPTIONS if name in options}
        return read_frame(data, name="row", base=Path.cwd(), labelled=labelled, training=training, **layout)
    if not isinstance(data, str | os.PathLike):
        raise FusekitError(f"data must be a path, a DataFrame or a Dataset, not {type(data).__name__}.")
    return resolve_source(data, options, labelled=labelled, training=training).build().load()


def collect_inputs(inputs: Any, options: Mapping[str, Any]) -> list[Dataset]:
    """List `inputs` to predict: one or several paths, DataFrames, images, bytes, mappings or records."""
    if isinstance(inputs, str | bytes | Mapping) or _is_frame(inputs) or not isinstance(inputs, Iterable):
        inputs = [inputs]
    datasets = [_collect_item(item, str(index), options) for index, item in enumerate(inputs)]
    # A shell glob matches both a document and its sidecar text, which form one record.
    records = [record for dataset in datasets for record in dataset.records]
    sidecar_paths = {_get_text_path(record) for record in records if "image" in record.inputs} - {None}

    def is_primary(record: Record) -> bool:
        return "image" in record.inputs or _get_text_path(record) not in sidecar_paths

    return [replace(dataset, records=list(filter(is_primary, dataset.records))) for dataset in datasets]


def _get_text_path(record: Record) -> Path | None:
    text = record.inputs.get("text")
    return text.source if isinstance(text, TextFile) and isinstance(text.source, Path) else None


def _collect_item(item: Any, name: str, options: Mapping[str, Any]) -> Dataset:
    if isinstance(item, str | os.PathLike):
        return _collect_path(os.fspath(item), options)
    if isinstance(item, Dataset) or _is_frame(item):
        return load_data(item, options, labelled=False)
    if isinstance(item, Record):
        return Dataset([item], {})
    if isinstance(item, Mapping):
        import pandas as pd

        row = load_data(pd.DataFrame([item]), options, labelled=False)
        return Dataset([replace(record, id=name) for record in row.records], row.inputs, row.notes)
    if isinstance(item, io.IOBase):
        item = item.read()
    if isinstance(item, bytes):
        return Dataset([Record(name, {"image": File(item)})], {"image": "image"})
    if hasattr(item, "getbands"):
        return _collect_item({"image": item}, name, {})
    raise FusekitError(
        f"cannot predict a {type(item).__name__}. Give paths, PIL images, bytes, dicts or a DataFrame."
    )


def _collect_path(location: str, options: Mapping[str, Any]) -> Dataset:
    if "://" not in location and not os.path.exists(location):  # noqa: PTH110 (accepts any string)
        return Dataset([Record(location, {}, error="no such file or folder")], {})
    source = resolve_source(location, options, labelled=False)
    dataset = source.build().load()
    root = str(source.options.get("path"))
    if not dataset.is_table:
        prefix = str(Path(location))
        dataset.records = [
            replace(record, id=prefix + record.id[len(root) :]) if record.id.startswith(root) else record
            for record in dataset.records
        ]
    return dataset


def _is_frame(value: Any) -> bool:
    return "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].DataFrame)
