"""Loads the training data, including the label history of sorted directories."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from fusekit.core.config.layers import ConfigLayers
from fusekit.core.config.resolve import Config
from fusekit.core.errors import FusekitError
from fusekit.core.options import ComponentSpec, configure_component
from fusekit.core.records import Dataset
from fusekit.core.registry import get_plugin_registry
from fusekit.data import sources
from fusekit.data.combining import COMBINED, combine_datasets, list_source_parts, merge_source_options
from fusekit.inference.run.directory import CONFIG_FILE, Run

logger = logging.getLogger(__name__)

ConfigLike = str | Path | Mapping[str, Any] | ConfigLayers | None
"""The path of a config file, a mapping of the same structure, or `None` for the recommended composition."""

LoadedSources = dict[str, tuple[ComponentSpec, Dataset]]
"""Sources and their data, by `_get_source_key`."""

SOURCE_KEY = ("data", "source")


class LabelHistory(Protocol):
    """The result of the `fusekit_label_history` hook: how the files of some directories were labelled."""

    def list_runs(self) -> list[Run]:
        """Return the runs that labelled the files, oldest first."""

    def rename_labels(self, labels: Iterable[str]) -> list[str]:
        """Return the current names of `labels`, in the same order."""

    def relabel_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the current names of its labels."""

    def assign_splits(self, dataset: Dataset, runs: Sequence[Run]) -> Dataset:
        """Return `dataset` with splits that are consistent with those of `runs`."""


def select_config(config: ConfigLike, data: sources.DataLike) -> ConfigLike:
    """Return `config` or, if it is `None`, the config of the run that sorted `data`, if there is one."""
    if config is None and (history := _read_label_history(filter(_is_path, _to_list(data)))):
        return _inherit_run_config(runs[-1], history) if (runs := history.list_runs()) else None
    return config


def _inherit_run_config(run: Run, history: LabelHistory) -> ConfigLayers:
    """Return the config of `run` with its dropped branches, and without the keys specific to its data."""
    logger.info(
        "Using the settings of %s, which sorted this data. Name a config to use others.", run.directory
    )
    table = run.config().to_dict() | {"branches": run.table["branches"]}
    data = table["data"]
    data["unlabelled"] = list(filter(contains_files, data["unlabelled"]))
    data["classes"] = list(
        dict.fromkeys(history.rename_labels(data["classes"] if data["unlabelled"] else []))
    )
    absolute_sizes = [name for name in ("train", "val") if data[name] >= 1]
    for name in ("folds", "fold", "keep_overlaps", *absolute_sizes):
        data.pop(name, None)
    layers = ConfigLayers()
    layers.merge(table, run.directory / CONFIG_FILE)
    return layers


def contains_files(path: str) -> bool:
    """Return whether `path` is a file, or a directory with a non-hidden file below it."""
    return Path(path).is_file() or any(child.is_file() for child in Path(path).rglob("[!.]*"))


def load_training_data(config: Config, data: sources.DataLike) -> tuple[Config, Dataset]:
    """Load `data`, or `data.source` if it is `None`. Return `config` with those sources, and the records.

    `data` may be a list. A sorted directory also adds the training data of the run that sorted it.
    """
    options = merge_source_options(config.source)
    layout = {name: options[name] for name in sources.TABLE_LAYOUT_OPTIONS if name in options}
    specs, labelled = _resolve_sources(config, data, layout), config.task.component.labelled
    history = _read_label_history(_list_directories(specs)) if labelled else None
    runs = history.list_runs() if history else []
    loaded, notes = _load_previous_sources(runs)
    for spec in specs:
        if (key := _get_source_key(spec)) not in loaded:
            loaded[key] = spec, spec.build().load()
    all_specs = [spec for spec, _ in loaded.values()]
    if runs:  # Their data includes the directories that were sorted in earlier rounds.
        history = _read_label_history(_list_directories(all_specs))
    in_memory = [
        sources.load_data(item, layout, labelled=labelled) for item in _to_list(data) if not _is_path(item)
    ]
    datasets = [dataset for _, dataset in loaded.values()] + in_memory
    if history:  # Before combining, which rejects an old and a new name that differ only in case.
        datasets = list(map(history.relabel_dataset, datasets))
    dataset = combine_datasets(
        datasets, [spec.options.get("path") for spec in all_specs] + [None] * len(in_memory)
    )
    if history:
        dataset = history.assign_splits(replace(dataset, notes=notes + dataset.notes), runs)
    tables = [spec.to_dict() for spec in all_specs]
    source = {"kind": COMBINED, "parts": tables} if len(tables) > 1 else tables[0] if tables else layout
    return replace(config, source=source), dataset


def _resolve_sources(config: Config, data: sources.DataLike, layout: dict[str, Any]) -> list[ComponentSpec]:
    """Return the specs of the paths in `data`, or of `config.source` if `data` is `None`."""
    labelled = config.task.component.labelled
    if items := _to_list(data):
        options = layout if config.source.get("kind") == COMBINED else config.source
        return [
            sources.resolve_source(path, options, labelled=labelled, anchor=config.resolve_path)
            for path in filter(_is_path, items)
        ]
    if not config.source or data is not None:
        raise FusekitError("there is no data to train on. Pass --data, or set data.source in the config.")
    configure_component(
        "sources", config.source, SOURCE_KEY, config.resolve_path
    )  # Validates a combined source.
    parts = list_source_parts(config.source)
    specs = [configure_component("sources", part, SOURCE_KEY, config.resolve_path) for part in parts]
    return specs if labelled else list(map(_disable_labels, specs))


def _disable_labels(spec: ComponentSpec) -> ComponentSpec:
    return replace(spec, options={**spec.options, "labelled": False}) if "labelled" in spec.options else spec


def _list_directories(specs: Iterable[ComponentSpec]) -> list[str]:
    return [spec.options["path"] for spec in specs if spec.kind == "folder"]


def _read_label_history(paths: Iterable[Any]) -> LabelHistory | None:
    directories = list(map(Path, paths))
    return (
        get_plugin_registry().manager.hook.fusekit_label_history(directories=directories)
        if directories
        else None
    )


def _load_previous_sources(runs: Sequence[Run]) -> tuple[LoadedSources, list[str]]:
    """Return the sources of `runs` that still exist, and notes."""
    loaded, notes = {}, []
    for run in runs:
        notes.append(f"Builds on {run.directory}, the run that sorted these files.")
        for table in list_source_parts(run.table["data"].get("source", {})):
            if "kind" not in table:
                notes.append(
                    "That run was given its data from Python, so add its examples to `data` yourself."
                )
                continue
            try:
                spec = configure_component("sources", table, SOURCE_KEY)
                loaded[_get_source_key(spec)] = spec, spec.build().load()
            except (FusekitError, OSError) as error:
                notes.append(
                    f"Examples of that run are missing ({error}) If they have moved, add them with --data."
                )
    return loaded, notes


def _is_path(data: sources.DataLike) -> bool:
    return isinstance(data, str | os.PathLike)


def _to_list(data: sources.DataLike) -> list[sources.DataLike]:
    if isinstance(data, list | tuple):
        return list(data)
    return [] if data is None else [data]


def _get_source_key(spec: ComponentSpec) -> str:
    """Return a key that is equal for all paths to one source."""
    return os.path.realpath(spec.options["path"]) if spec.options.get("path") else repr(spec.to_dict())
