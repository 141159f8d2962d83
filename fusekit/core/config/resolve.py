"""Validate `ConfigLayers` into a `Config`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from fusekit.core.config.layers import ConfigLayers, Overrides, read_layers
from fusekit.core.config.schema import AUTO, BranchSection, ConfigFile
from fusekit.core.errors import ConfigError
from fusekit.core.options import (
    ComponentSpec,
    OptionError,
    PathResolver,
    configure_component,
    get_option_schema,
    validate_model,
)


@dataclass(frozen=True)
class BranchConfig:
    """The validated config of an enabled branch."""

    inputs: tuple[str, ...]
    encoder: ComponentSpec
    adapter: ComponentSpec | None
    frozen: bool

    def to_dict(self) -> dict[str, Any]:
        adapter = {"adapter": self.adapter.to_dict()} if self.adapter else {}
        inputs = self.inputs[0] if len(self.inputs) == 1 else list(self.inputs)
        return {"input": inputs, "frozen": self.frozen, "encoder": self.encoder.to_dict(), **adapter}


@dataclass(frozen=True)
class BaseConfig:
    """A config that is validated except for the encoders, adapters and fusion, which import torch.

    `settings` holds the sections with a fixed schema. `source` is validated only when the data is listed,
    because `--data` may complete or replace it.
    """

    settings: ConfigFile
    source: dict[str, Any]
    layers: ConfigLayers
    ocr: ComponentSpec
    task: ComponentSpec

    @property
    def resolve_path(self) -> PathResolver:
        return self.layers.resolve_path

    def to_dict(self) -> dict[str, Any]:
        """Return the config as nested tables, including all defaults."""
        table = self.settings.model_dump(mode="json", exclude_none=True, exclude={"data": {"source"}})
        table["data"] |= {"source": dict(self.source)} if self.source else {}
        table["ocr"], table["task"] = self.ocr.to_dict(), self.task.to_dict()
        return table | self._get_network_tables()

    def _get_network_tables(self) -> dict[str, Any]:
        return {name: self.layers.values.get(name, {}) for name in ("branches", "fusion")}

    def to_toml(self) -> str:
        return tomli_w.dumps(self.to_dict())


@dataclass(frozen=True)
class Config(BaseConfig):
    """A fully validated config."""

    branches: dict[str, BranchConfig]
    disabled_branches: tuple[str, ...]
    fusion: ComponentSpec
    width: int | None

    def get_active_branches(self) -> dict[str, BranchConfig]:
        """Return the branches that the fusion uses. The inputs of other branches are never read."""
        parents = {name: getattr(self.settings.branches.get(name), "follows", None) for name in self.branches}
        roots = [name for name, parent in parents.items() if not parent]
        disabled = self.disabled_branches
        enabled = [name for name, parent in parents.items() if parent not in disabled]
        # The fusion's options may reference a disabled branch, or omit every branch that sets `follows`.
        tables = [option for option in self.fusion.options.values() if isinstance(option, Mapping)]
        referenced = [name for name in disabled if any(name in table for table in tables)]
        for candidates in (enabled, [*enabled, *referenced], [*enabled, *disabled], [*roots, *referenced]):
            try:
                names = self.fusion.component.uses(candidates, self.fusion.options)
                break
            except ValueError as error:
                last_error = error
        else:
            raise OptionError(("fusion",), str(last_error))
        if active := {name: branch for name, branch in self.branches.items() if name in names}:
            return active
        raise OptionError(("branches",), "no branch is left to run. Add or enable one.")

    def iter_specs(self) -> Iterator[ComponentSpec]:
        """Yield the specs of the active encoders and adapters, the fusion and the task, with nested ones."""
        for branch in self.get_active_branches().values():
            yield from branch.encoder.iter_specs()
            yield from branch.adapter.iter_specs() if branch.adapter else ()
        yield from self.fusion.iter_specs()
        yield from self.task.iter_specs()

    def _get_network_tables(self) -> dict[str, Any]:
        branches = {name: branch.to_dict() for name, branch in self.branches.items()}
        branches |= {name: {"enabled": False} for name in self.disabled_branches}
        fusion = self.fusion.to_dict() | ({"width": self.width} if self.width else {})
        return {"branches": branches, "fusion": fusion}


def resolve_base_config(layers: ConfigLayers) -> BaseConfig:
    """Validate `layers` without importing torch. An error names the file that set the invalid key."""
    layers = layers.copy()
    values = dict(layers.values)
    if disabled := _list_disabled_branches(layers):
        values["branches"] = {
            name: table for name, table in values["branches"].items() if name not in disabled
        }
    try:
        settings: ConfigFile = validate_model(ConfigFile, values, ())
        ocr = configure_component("ocr", layers.get_component_table("ocr"), ("ocr",), layers.resolve_path)
        task = configure_component(
            "tasks", layers.get_component_table("task"), ("task",), layers.resolve_path
        )
    except OptionError as error:
        raise add_error_origin(error, layers) from error.__cause__
    return BaseConfig(settings, settings.data.source or {}, layers, ocr, task)


def resolve_config(layers: ConfigLayers) -> Config:
    """Validate every key of `layers`. An error names the file that set the invalid key."""
    base = resolve_base_config(layers)
    try:
        sections = base.settings.branches.items()
        branches = {name: _resolve_branch(name, section, layers) for name, section in sections}
        fusion, width = _resolve_fusion(base.layers)
        disabled = _list_disabled_branches(layers)
        config = Config(
            **vars(base), branches=branches, disabled_branches=disabled, fusion=fusion, width=width
        )
        _check_consistency(config)
    except OptionError as error:
        raise add_error_origin(error, layers) from error.__cause__
    return config


def add_error_origin(error: OptionError, layers: ConfigLayers) -> ConfigError:
    """Return `error` prefixed with the path of the file that set its key."""
    origin = layers.get_origin(error.key)
    if origin and origin.is_relative_to(Path.cwd()):
        origin = origin.relative_to(Path.cwd())
    return ConfigError(f"{origin}: {error}" if origin else str(error))


def _list_disabled_branches(layers: ConfigLayers) -> tuple[str, ...]:
    tables = layers.values["branches"].items() if isinstance(layers.values.get("branches"), dict) else ()
    return tuple(name for name, table in tables if isinstance(table, dict) and table.get("enabled") is False)


def _resolve_branch(name: str, section: BranchSection, layers: ConfigLayers) -> BranchConfig:
    key = ("branches", name)
    inputs = (section.input,) if isinstance(section.input, str) else tuple(section.input)
    if not section.enabled or not inputs:
        raise OptionError(key, "name an input, or disable the branch with enabled = false.")
    encoder = configure_component("encoders", section.encoder, (*key, "encoder"), layers.resolve_path)
    adapter = None
    if section.adapter:
        adapter = configure_component("adapters", section.adapter, (*key, "adapter"), layers.resolve_path)
    return BranchConfig(tuple(item.strip().lower() for item in inputs), encoder, adapter, section.frozen)


def _resolve_fusion(layers: ConfigLayers) -> tuple[ComponentSpec, int | None]:
    table = layers.get_component_table("fusion")
    width = table.pop("width", None)
    if width is not None and not (type(width) is int and width > 0):
        raise OptionError(("fusion", "width"), f"expected a positive integer, not {width!r}.")
    fusion = configure_component("fusions", table, ("fusion",), layers.resolve_path)
    if width and "width" in get_option_schema(fusion.component).model.model_fields:
        fusion = configure_component("fusions", table | {"width": width}, ("fusion",), layers.resolve_path)
    return fusion, width


def _check_consistency(config: Config) -> None:
    """Raise `OptionError` if keys that are valid individually conflict with each other."""
    data, train = config.settings.data, config.settings.train
    active = config.get_active_branches()
    trainable = [name for name, branch in active.items() if not branch.frozen]
    # Building with placeholder widths reports invalid fusion options before any page is read.
    widths = dict.fromkeys(active, config.width or 960)
    config.fusion.build(widths=widths, classes=2, loss=config.task.build().loss)
    if trainable and train.optimizer in ("lbfgs", "auto"):
        raise OptionError(
            ("train", "optimizer"),
            f'"{train.optimizer}" needs every branch frozen, and {", ".join(trainable)} is not. '
            'Set frozen = true, or use "adamw".',
        )
    for name in trainable:
        if (adapter := config.branches[name].adapter) and adapter.component.needs_frozen(adapter.options):
            message = f'with these options, "{adapter.kind}" needs a frozen encoder. Set frozen = true.'
            raise OptionError(("branches", name, "adapter"), message)
    if train.cross_validation == 1:
        raise OptionError(("train", "cross_validation"), "use 2 folds or more, or 0 for none, not 1.")
    if data.folds and data.fold >= data.folds:
        raise OptionError(("data", "fold"), f"the folds are numbered 0 to {data.folds - 1}, not {data.fold}.")
    if isinstance(data.train, float) and isinstance(data.val, float) and data.train + data.val > 1 + 1e-9:
        message = f"data.train={data.train} and data.val={data.val} add up to more than 1. Lower one."
        raise OptionError(("data", "train"), message)
    for name, section in config.settings.branches.items():
        if section.follows and section.follows not in (*config.branches, *config.disabled_branches):
            raise OptionError(("branches", name, "follows"), f'there is no branch "{section.follows}".')
    for name, branch in config.branches.items():
        if AUTO in branch.inputs and len(branch.inputs) > 1:
            raise OptionError(("branches", name, "input"), f'"{AUTO}" cannot be combined with other inputs.')


def build_layers(
    config: str | Path | Mapping[str, Any] | ConfigLayers | None,
    overrides: Overrides = (),
    *,
    has_data: bool = True,
) -> ConfigLayers:
    """Merge `config`, then its `[without_data]` table if no data source is given, then `overrides`."""
    layers = config.copy() if isinstance(config, ConfigLayers) else read_layers(config)
    layers.pop_table("sweep")
    fallback, origin = layers.pop_table("without_data")
    overrides = overrides if isinstance(overrides, Mapping) else list(overrides)
    overridden = layers.copy()
    overridden.apply_overrides(overrides)
    data = overridden.values.get("data")
    if not has_data and not (isinstance(data, dict) and data.get("source")):
        layers.merge(fallback, origin)
    layers.apply_overrides(overrides)
    return layers


def load_config(config: str | Path | Mapping[str, Any] | None = None, overrides: Overrides = ()) -> Config:
    """Read `config`, a name, path or mapping, apply `overrides`, and validate it. `None` is `recommended`."""
    return resolve_config(build_layers(config, overrides))
