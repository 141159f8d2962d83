"""Load runs and sweeps, group the runs into variants by config, and name the variants."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from fusekit.core.errors import FusekitError, format_suggestion
from fusekit.inference.run.directory import MANIFEST_FILE, Run

SWEEP_FILENAME = "sweep.json"
TRIALS_DIRECTORY = "trials"
SEED_KEY, FOLD_KEY, ALPHAS_KEY = "train.seed", "data.fold", "fusion.alphas"
MAX_KEYS_IN_NAME = 3

RunLike = str | os.PathLike[str] | Run


class TrialEntry(BaseModel):
    """A trial in `sweep.json`: its directory name, variant name, flattened config and data hash."""

    folder: str = Field(pattern=r"^\w[\w.-]*$")
    variant: str
    config: dict[str, Any]
    data: str
    error: str | None = None


class SweepManifest(BaseModel):
    """Schema of `sweep.json`."""

    baseline: str
    trials: list[TrialEntry]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        path = directory / SWEEP_FILENAME
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise FusekitError(f"{path} is corrupt. Use the runs in {TRIALS_DIRECTORY}/ directly.") from None


@dataclass
class RunGroup:
    """The runs of one variant. `is_incomplete` is true if its sweep has unfinished trials of it."""

    name: str
    settings: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    is_incomplete: bool = False


@dataclass
class RunCollection:
    """Runs by variant, the sweep's baseline name, and the errors of unfinished trials by directory name."""

    groups: list[RunGroup] = field(default_factory=list)
    baseline: str | None = None
    failed: dict[str, str] = field(default_factory=dict)


def flatten_table(
    table: Mapping[str, Any], leaf_keys: Sequence[str] = (), prefix: str = ""
) -> dict[str, Any]:
    """Flatten the nested `table` to dotted keys, keeping the tables at `leaf_keys` as values."""
    flattened: dict[str, Any] = {}
    for name, value in table.items():
        key = f"{prefix}{name}"
        is_nested = isinstance(value, Mapping) and key not in leaf_keys
        flattened |= flatten_table(value, leaf_keys, f"{key}.") if is_nested else {key: value}
    return flattened


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as a variant name, such as `head.hidden=0, train.lr=0.1`."""

    def format_value(value: Any) -> str:
        if isinstance(value, Mapping):
            return f"{{{format_settings(value)}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(format_value, value))}]"
        return json.dumps(value) if isinstance(value, bool) else str(value)

    return ", ".join(f"{key}={format_value(value)}" for key, value in settings.items())


def find_variant_index(query: str, run_directories: Mapping[str, Sequence[Path]]) -> int:
    """Return the index of the only variant that matches `query` by name, run directory or setting value."""
    names, path = list(run_directories), Path(query).resolve()
    for matches in (
        [name for name in names if name == query],
        [name for name in names if path in map(Path.resolve, run_directories[name])],
        [name for name in names if f"={query}," in f"{name},"],
    ):
        if len(matches) == 1:
            return names.index(matches[0])
    suggestion = format_suggestion(query, names, "Variants")
    raise FusekitError(f'baseline: "{query}" matches no unique variant. {suggestion}')


def collect_runs(sources: Iterable[RunLike]) -> RunCollection:
    """Load `sources` (runs, run directories or sweep directories), and group the runs by variant."""
    collection = RunCollection()
    runs: dict[Path, tuple[Run, str]] = {}
    incomplete_names = set()
    for source in sources:
        if isinstance(source, Run) or not Path(source, SWEEP_FILENAME).is_file():
            run = source if isinstance(source, Run) else Run(source)
            runs.setdefault(run.directory.resolve(), (run, ""))
            continue
        manifest = SweepManifest.from_directory(Path(source))
        collection.baseline = collection.baseline or manifest.baseline
        for trial in manifest.trials:
            directory = Path(source, TRIALS_DIRECTORY, trial.folder)
            if (directory / MANIFEST_FILE).exists():
                runs[directory.resolve()] = Run(directory), trial.variant
            else:
                collection.failed[trial.folder] = trial.error or "It has not finished. Run the sweep again."
                incomplete_names.add(trial.variant)
    if not runs:
        causes = "".join(f"\n  {name}: {cause}" for name, cause in collection.failed.items())
        raise FusekitError(f"there is no finished run to compare.{causes}")
    for run, _ in runs.values():
        run.require_records("compare runs")
    collection.groups = _group_runs(runs.values())
    for group in collection.groups:
        group.is_incomplete = group.name in incomplete_names
    _assign_names(collection.groups)
    return collection


def _group_runs(named_runs: Iterable[tuple[Run, str]]) -> list[RunGroup]:
    """Group runs whose configs differ only in seed and fold, and keep the settings that vary by group."""
    groups: list[RunGroup] = []
    dataset_numbers_by_fold: dict[int, dict[str, int]] = {}
    for run, name in named_runs:
        config = flatten_table(run.table, [ALPHAS_KEY])
        settings = {key: value for key, value in config.items() if not key.startswith("data.source.")}
        del settings[SEED_KEY]
        # Datasets are identified by content hash, since identical data may have different paths.
        dataset_numbers = dataset_numbers_by_fold.setdefault(settings.pop(FOLD_KEY), {})
        settings["data"] = dataset_numbers.setdefault(run.manifest.identity, len(dataset_numbers) + 1)
        group = next((group for group in groups if group.settings == settings), None)
        if group is None:
            groups.append(group := RunGroup(name, settings))
        group.name = group.name or name
        group.runs.append(run)
    first = groups[0].settings
    constant_keys = {key for key in first if all(group.settings.get(key) == first[key] for group in groups)}
    for group in groups:
        group.settings = {key: value for key, value in group.settings.items() if key not in constant_keys}
    return groups


def _assign_names(groups: list[RunGroup]) -> None:
    """Name unnamed `groups` by their distinguishing settings, and append those to duplicate names."""

    def format_names(keys: list[str]) -> list[str]:
        return [format_settings({key: group.settings.get(key, "none") for key in keys}) for group in groups]

    key_counts = Counter(key for group in groups for key in group.settings)
    keys = [key for key in key_counts if key_counts[key] == len(groups)]
    keys = keys if len(keys) <= MAX_KEYS_IN_NAME else []
    for key in sorted(key_counts, key=lambda key: (-key_counts[key], not key.endswith(".kind"))):
        if len(set(format_names([*keys, key]))) > len(set(format_names(keys))):
            keys.append(key)
    name_counts, names = Counter(group.name for group in groups), format_names(keys)
    for group, name in zip(groups, names, strict=True):
        if not group.name:
            group.name = name or group.runs[0].directory.resolve().name
        elif name_counts[group.name] > 1 or group.name in set(names) - {name}:
            group.name = f"{group.name} ({name})"
