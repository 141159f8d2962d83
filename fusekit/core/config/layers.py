"""Merge config files and overrides, recording the file that set each key."""

import tomllib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import Any

from fusekit.core.errors import ConfigError
from fusekit.core.options import ConfigKey

Overrides = Mapping[str, Any] | Iterable[str]
"""`{"train.epochs": 10}`, or `["train.epochs=10"]` as on the command line."""

RECOMMENDED = "recommended"
BUILTIN_CONFIGS = (RECOMMENDED, "fast")
MAX_BYTES = 1_000_000
# These keys are read by the model builder and not by the component, so a change of `kind` keeps them.
BUILDER_KEYS: dict[ConfigKey, tuple[str, ...]] = {("fusion",): ("width",)}
DEFAULT_KINDS: dict[ConfigKey, str] = {
    ("ocr",): "tesseract",
    ("fusion",): "concat",
    ("task",): "classification",
}


def get_examples_directory() -> Path:
    return Path(str(files("fusekit.examples")))


@dataclass
class ConfigLayers:
    """An unvalidated config. `origins` maps each key to the file that set it, or `None` for an override."""

    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[ConfigKey, Path | None] = field(default_factory=dict)

    def copy(self) -> "ConfigLayers":
        return deepcopy(self)

    def get_origin(self, key: ConfigKey) -> Path | None:
        """Return the file that set `key` or its nearest parent table."""
        while key and key not in self.origins:
            key = key[:-1]
        return self.origins.get(key)

    def resolve_path(self, key: ConfigKey, path: Path) -> Path:
        """Resolve `path` against the directory of the file that set `key`, or else the working directory."""
        origin = self.get_origin(key)
        return ((origin.parent if origin else Path.cwd()) / path).resolve()

    def merge(self, table: Mapping[str, Any], origin: Path | None, key: ConfigKey = ()) -> None:
        """Deep-merge `table` into the values at `key`. Changing a `kind` removes the old kind's options."""
        target = self.values
        for part in key:
            target = target[part]
        if "kind" in table and target.get("kind", DEFAULT_KINDS.get(key, table["kind"])) != table["kind"]:
            for name in [name for name in target if name not in BUILDER_KEYS.get(key, ())]:
                del target[name]
        for name, value in table.items():
            self.origins[*key, name] = origin
            if isinstance(value, Mapping):
                if not isinstance(target.get(name), dict):
                    target[name] = {}
                self.merge(value, origin, (*key, name))
            else:
                target[name] = deepcopy(value)

    def apply_overrides(self, overrides: Overrides, origin: Path | None = None) -> None:
        """Set the dotted keys of `overrides`. A table value replaces the existing table without merging."""
        pairs = overrides.items() if isinstance(overrides, Mapping) else map(parse_override, overrides)
        # Each `kind` is set first, so that changing it cannot remove a sibling override.
        for key, value in sorted(pairs, key=lambda pair: (pair[0].count("."), pair[0][-5:] != ".kind")):
            *parents, name = key.split(".")
            table = self.values
            for part in parents:
                table = table[part] if isinstance(table.get(part), dict) else {}
            if name != "kind":
                table.pop(name, None)
            for part in reversed([*parents, name]):
                value = {part: value}
            self.merge(value, origin)

    def get_component_table(self, name: str) -> dict[str, Any]:
        """Return the table `name` (`ocr`, `fusion` or `task`), with the default `kind` if it has none."""
        return {"kind": DEFAULT_KINDS[name,]} | self.values.get(name, {})

    def pop_table(self, name: str) -> tuple[dict[str, Any], Path | None]:
        """Remove the top-level table `name`, and return it with the file that set it."""
        table, origin = self.values.pop(name, {}), self.get_origin((name,))
        if not isinstance(table, dict):
            raise ConfigError(f"{origin or '--set'}: {name}: write this as a table, [{name}].")
        return table, origin


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value, or return it unchanged, so that command-line strings need no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_override(text: str) -> tuple[str, Any]:
    """Split `a.b=value` into the dotted key and the parsed value."""
    key, separator, value = (part.strip() for part in text.partition("="))
    if not separator or not all(key.split(".")):
        raise ConfigError(f'--set: "{text}" is not KEY=VALUE. Write it like train.epochs=10.')
    return key, parse_value(value)


def read_layers(config: str | Path | Mapping[str, Any] | None) -> ConfigLayers:
    """Read `config`, a name, path or mapping, merged over the files that it extends."""
    layers = ConfigLayers()
    table = dict(config) if isinstance(config, Mapping) else {"extends": str(config or RECOMMENDED)}
    _merge_with_parents(layers, table, None, ())
    return layers


def _merge_with_parents(
    layers: ConfigLayers, table: dict[str, Any], origin: Path | None, visited: tuple[Path, ...]
) -> None:
    if (parent := table.pop("extends", None)) is not None:
        error_prefix = f"{origin}: extends: " if origin else ""
        if not isinstance(parent, str | Path):
            raise ConfigError(f"{error_prefix}expected one quoted filename, not {parent!r}.")
        if parent in BUILTIN_CONFIGS:
            path = get_examples_directory() / f"{parent}.toml"
        else:
            path = ((origin.parent if origin else Path.cwd()) / Path(parent).expanduser()).resolve()
        if path in visited:
            raise ConfigError(f"{error_prefix}{path} extends itself. Remove the circular reference.")
        _merge_with_parents(layers, _read_toml(path, error_prefix), path, (*visited, path))
    layers.merge(table, origin)


def _read_toml(path: Path, error_prefix: str) -> dict[str, Any]:
    if not path.is_file():
        hint = "Data goes after --data." if path.is_dir() else "`fusekit init` writes one to start from."
        raise ConfigError(f"{error_prefix}there is no config file at {path}. {hint}")
    if path.stat().st_size > MAX_BYTES:
        raise ConfigError(f"{error_prefix}{path} exceeds the limit of {MAX_BYTES:,} bytes for a config.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f"{path} is not valid TOML: {error}. Strings need straight quotes, and paths forward slashes."
        ) from None
