"""The files of a run, read from a directory or held in memory."""

import json
import os
import tomllib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from fusekit.core.config.layers import ConfigLayers, Overrides
from fusekit.core.config.resolve import BaseConfig, resolve_base_config
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.contracts import State
from fusekit.core.registry import REGISTRY_NOUNS, UNPACKAGED, get_plugin_registry
from fusekit.core.storage.serialization import deserialize_value
from fusekit.data.combining import merge_source_options
from fusekit.data.sources import TABLE_LAYOUT_OPTIONS
from fusekit.inference.run.manifest import RUN_FORMAT, RunManifest
from fusekit.inference.run.migration import migrate_content

MANIFEST_FILE = "run.json"
CONFIG_FILE = "config.toml"
WEIGHTS_FILE = "weights.safetensors"
GRAPHS_FILE = "graphs.safetensors"
FITTED_FILE = "fitted.safetensors"
SPLIT_FILE = "split.json"
METRICS_FILE = "metrics.json"
HISTORY_FILE = "history.json"
PREDICTIONS_FILE = "predictions.json"
REPORT_FILE = "report.html"
DISTILLATION_FILE = "distillation.json"

_PARSERS: dict[str, Callable[[bytes], Any]] = {
    ".json": json.loads,
    ".toml": lambda data: tomllib.loads(data.decode("utf-8-sig")),
    ".safetensors": deserialize_value,
}


def write_json(path: Path, value: Any, *, indent: int | None = 1) -> None:
    path.write_text(json.dumps(value, indent=indent) + "\n", encoding="utf-8")


def get_staging_path(directory: Path) -> Path:
    """Return the path where the run for `directory` is written before it is renamed atomically."""
    return directory.resolve().with_name(f"{directory.resolve().name}.partial")


class Run:
    """A saved run. Reading it neither imports torch nor executes code from it.

    Attributes:
        manifest: The format version, labels, inputs, components, thresholds, notes and timings.
        info: The content of `run.json` as a dict, without migration.
    """

    is_saved = True

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._directory = Path(folder)
        if not (self.directory / MANIFEST_FILE).is_file():
            if get_staging_path(self.directory).is_dir():
                raise FusekitError(f"{folder}: training has not finished. Run it again with --resume.")
            cause = f"it has no {MANIFEST_FILE}" if self.directory.exists() else "it does not exist"
            raise FusekitError(f"{folder} is not a run directory: {cause}. `fusekit train` creates one.")
        self.info: dict[str, Any] = self._read_file(MANIFEST_FILE)
        run_format = self.info.get("format") if isinstance(self.info, dict) else None
        if run_format not in range(1, RUN_FORMAT + 1):
            raise FusekitError(
                f"{folder} has run format {run_format}, and this fusekit reads formats up to "
                f"{RUN_FORMAT}. It was saved by a newer fusekit: upgrade to open it."
            )
        try:
            self.manifest = RunManifest.model_validate(migrate_content(MANIFEST_FILE, self.info, self.info))
        except (KeyError, ValueError) as error:
            raise self.make_read_error(MANIFEST_FILE, error) from None

    @property
    def directory(self) -> Path:
        """The run directory."""
        return self._directory

    @property
    def labels(self) -> list[str]:
        """The names of the model's outputs, such as its classes, in order."""
        return self.manifest.labels

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The metrics of each held-out split, such as `val` and `test`."""
        return self._read_file(METRICS_FILE)

    @cached_property
    def history(self) -> list[dict[str, float]]:
        """The losses and metrics of each epoch."""
        return self._read_file(HISTORY_FILE)

    @cached_property
    def split(self) -> list[dict[str, Any]]:
        """Each record's `id`, `label`, `split` and content hashes (`marks`)."""
        return self._read_file(SPLIT_FILE)

    @cached_property
    def predictions(self) -> dict[str, dict[str, list]]:
        """Per held-out split, parallel lists of `id`, `identity`, `group`, `label`, `score`, the `answer` as
        text, and the answer's fields, such as `probabilities`.
        """
        return self._read_file(PREDICTIONS_FILE)

    @cached_property
    def distillation(self) -> dict[str, Any] | None:
        """For a run from `distill`, the student's and the teacher's metrics, and any `warnings`."""
        exists = self.is_saved and (self.directory / DISTILLATION_FILE).exists()
        return self._read_file(DISTILLATION_FILE) if exists else None

    @cached_property
    def table(self) -> dict[str, Any]:
        """The config with all defaults, as plain values."""
        return self._read_file(CONFIG_FILE)

    def require_records(self, purpose: str) -> None:
        """Raise `FusekitError` if the run is a bundle, which has no labels or predictions of records."""
        if self.manifest.is_bundle:
            raise FusekitError(
                f"{self.directory} is a bundle, which lacks the records needed to {purpose}. "
                "Use the run that it was exported from."
            )

    def read_fitted_state(self) -> State:
        return self._read_file(FITTED_FILE)

    def read_graphs(self) -> State:
        return self._read_file(GRAPHS_FILE)

    def weights(self, prefix: str = "") -> dict[str, np.ndarray]:
        """Read the weights whose names start with `prefix`, and remove `prefix` from their names."""
        path = self.directory / WEIGHTS_FILE
        try:
            with safe_open(path, "numpy") as file:
                names = [name for name in file.offset_keys() if name.startswith(prefix)]
                return {name.removeprefix(prefix): file.get_tensor(name) for name in names}
        except Exception as error:
            raise self.make_read_error(WEIGHTS_FILE, error) from None

    def config(self, overrides: Overrides = ()) -> BaseConfig:
        """Resolve the run's config with `overrides`. Of `data.source`, keep only the layout options."""
        for registry, kind, package in self.manifest.components:
            registrations = get_plugin_registry().list_registrations(registry)
            if not any(registration.entry.name == kind for registration in registrations):
                remedy = "Call fusekit.register for it" if package == UNPACKAGED else f"Install {package}"
                noun = REGISTRY_NOUNS[registry]
                raise FusekitError(f'{self._directory} needs the {noun} "{kind}". {remedy} first.')
        layers = ConfigLayers()
        layers.merge(self.table, (self._directory / CONFIG_FILE).resolve())
        source = merge_source_options(layers.values["data"].get("source", {}))
        layers.values["data"]["source"] = {key: source[key] for key in TABLE_LAYOUT_OPTIONS if key in source}
        layers.apply_overrides({f"branches.{name}": {"enabled": False} for name in self.manifest.dropped})
        layers.apply_overrides(overrides)
        return resolve_base_config(layers)

    def _read_file(self, name: str) -> Any:
        """Parse the file `name` and migrate it to the current format. The manifest is only parsed."""
        path = self.directory / name
        try:
            content = _PARSERS[path.suffix](path.read_bytes())
            return content if name == MANIFEST_FILE else migrate_content(name, content, self.info)
        except Exception as error:
            raise self.make_read_error(name, error) from None

    def make_read_error(self, name: str, error: Exception) -> FusekitError:
        return FusekitError(
            f"{self.directory / name} cannot be read ({error}). Copy the complete run directory again."
        )


class InMemoryRun(Run):
    """The metadata of a model that has been fitted but not saved. `write_run` saves it.

    Args:
        table: The config with all defaults, as plain values.
        task_state: The result of `Task.fit`.
    """

    is_saved = False

    def __init__(
        self,
        manifest: RunManifest,
        table: dict[str, Any],
        task_state: State,
        *,
        metrics: dict[str, Any] | None = None,
        predictions: dict[str, dict[str, list]] | None = None,
        history: list[dict[str, float]] | None = None,
        split: list[dict[str, Any]] | None = None,
    ) -> None:
        self._directory = Path()  # Relative config paths resolve against the working directory.
        self.manifest, self.info = manifest, manifest.model_dump()
        self.table, self.task_state = table, task_state
        self.metrics, self.predictions = metrics or {}, predictions or {}
        self.history, self.split = history or [], split or []

    @property
    def directory(self) -> Path:
        raise FusekitError("this model has no run directory, because it is unsaved. Call save(path) first.")
