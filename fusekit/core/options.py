"""Validate component options against the signature of `__init__`, and build components from them."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, SecretStr, ValidationError, create_model

from fusekit.core.errors import ConfigError, format_suggestion
from fusekit.core.hooks import RegistryName
from fusekit.core.interfaces.contracts import Component
from fusekit.core.registry import BASE_CLASS_NAMES, Registration, get_plugin_registry

ConfigKey = tuple[str, ...]
PathResolver = Callable[[ConfigKey, Path], Path]
"""Converts the path at a config key to an absolute path."""

BUILDER_ARGUMENTS = {"widths", "classes", "loss", "in_width", "out_width"}


def resolve_from_cwd(key: ConfigKey, path: Path) -> Path:
    return path.absolute()


class OptionError(ConfigError):
    """A config error at the key `key`."""

    def __init__(self, key: ConfigKey, message: str) -> None:
        super().__init__(f"{'.'.join(key)}: {message}" if key else message)
        self.key = key


def default(kind: str, **options: Any) -> Any:
    """Declare the default of a nested component option: `vectors: Vectors = default("fasttext")`."""
    return {"kind": kind, **options}


@dataclass(frozen=True)
class OptionSchema:
    """The parameters of a component's `__init__`."""

    model: type[BaseModel]
    nested_registries: dict[str, RegistryName]
    secrets: dict[str, bool]  # option name -> whether it is required
    positional: list[str]


@cache
def get_option_schema(component: type) -> OptionSchema:
    """Derive the schema of `component` from the signature and type hints of its `__init__`."""
    initializer = inspect.getattr_static(component, "__init__")
    parameters = list(inspect.signature(initializer).parameters.values())[1:]
    options = [parameter for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    hints = get_type_hints(initializer, include_extras=True) if options else {}
    fields: dict[str, Any] = {}
    nested_registries, secrets = {}, {}
    for option in options:
        hint, required = hints.get(option.name, Any), option.default is option.empty
        if SecretStr in (hint, *get_args(hint)):
            secrets[option.name] = required
            continue
        if inspect.isclass(hint) and issubclass(hint, Component):
            bases = {base.__name__ for base in hint.__mro__}
            nested_registries[option.name] = next(
                key for key, name in BASE_CLASS_NAMES.items() if name in bases
            )
            hint = dict[str, Any]
        fields[option.name] = (hint, ... if required else option.default)
    config = ConfigDict(extra="forbid", protected_namespaces=(), allow_inf_nan=False)
    model = create_model(component.__name__, __config__=config, **fields)
    positional = [item.name for item in parameters if item.kind is item.POSITIONAL_OR_KEYWORD]
    return OptionSchema(model, nested_registries, secrets, positional)


def validate_model(model: type[BaseModel], values: Mapping[str, Any], key: ConfigKey) -> Any:
    """Return `values` as an instance of `model`, or raise `OptionError` for the first error below `key`."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        # A misspelled key is also reported as missing, and the misspelling is the cause.
        details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    # Pydantic adds the names of a union's types to the location.
    location = tuple(part for part in map(str, details["loc"]) if "[" not in part and part != "str")
    if details["type"] == "extra_forbidden":
        message = f"unknown key. {format_suggestion(location[-1], _list_field_names(model, location[:-1]))}"
    elif details["type"] == "missing":
        message = "this key is required. Add it."
    elif details["type"] == "value_error":
        message = details["msg"].removeprefix("Value error, ")
    else:
        message = f"{details['msg'][0].lower()}{details['msg'][1:]}, not {details['input']!r}."
    raise OptionError(key + location, message)


def _list_field_names(model: type[BaseModel], location: ConfigKey) -> list[str]:
    for part in location:
        if field := model.model_fields.get(part):
            hints = field.annotation, *get_args(field.annotation)
            model = next(
                (hint for hint in hints if inspect.isclass(hint) and issubclass(hint, BaseModel)), model
            )
    return list(model.model_fields)


def get_secret_variable(kind: str, option: str) -> str:
    """Return the name of the environment variable that holds the secret `option` of component `kind`."""
    return re.sub(r"\W", "_", f"FUSEKIT_{kind}_{option}").upper()


@dataclass(frozen=True)
class ComponentSpec:
    """A component class and its validated options, including defaults and excluding secrets."""

    registration: Registration
    component: Any
    options: dict[str, Any]
    key: ConfigKey = ()

    @property
    def kind(self) -> str:
        return self.registration.entry.name

    @property
    def nested_specs(self) -> dict[str, "ComponentSpec"]:
        return {name: value for name, value in self.options.items() if isinstance(value, ComponentSpec)}

    def to_dict(self) -> dict[str, Any]:
        """Return `kind` and the options as a config table."""
        nested = {name: spec.to_dict() for name, spec in self.nested_specs.items()}
        model = get_option_schema(self.component).model.model_construct(**self.options)
        values = model.model_dump(mode="json", exclude=set(nested), exclude_none=True, warnings=False)
        return {"kind": self.kind, **values, **nested}

    def iter_specs(self) -> Iterator["ComponentSpec"]:
        """Yield this spec, then those nested in its options, depth first."""
        yield self
        for spec in self.nested_specs.values():
            yield from spec.iter_specs()

    def iter_components(self, component: Any) -> Iterator[tuple["ComponentSpec", Any]]:
        """Yield each spec of `iter_specs` with its instance: `component`, or an attribute of its parent."""
        yield self, component
        for name, spec in self.nested_specs.items():
            nested = getattr(component, name, None)
            yield from spec.iter_components(nested if isinstance(nested, spec.component) else spec.build())

    def build(self, **builder_arguments: Any) -> Any:
        """Instantiate the component, passing the `builder_arguments` that its positional parameters name."""
        schema = get_option_schema(self.component)
        arguments = {name: builder_arguments[name] for name in schema.positional if name in builder_arguments}
        arguments |= self.options | {name: spec.build() for name, spec in self.nested_specs.items()}
        for name, required in schema.secrets.items():
            variable = get_secret_variable(self.kind, name)
            if os.environ.get(variable):
                arguments[name] = SecretStr(os.environ[variable])
            elif required:
                raise OptionError((*self.key, name), f"set this secret in the environment, as {variable}.")
        try:
            return self.component(**arguments)
        except ValueError as error:
            raise OptionError(self.key, self.redact(str(error))) from None

    def redact(self, message: str) -> str:
        """Replace the values of this component's secrets in `message` with `***`."""
        for name in get_option_schema(self.component).secrets:
            if value := os.environ.get(get_secret_variable(self.kind, name)):
                message = message.replace(value, "***")
        return message


def configure_component(
    registry: RegistryName,
    table: Mapping[str, Any],
    key: ConfigKey = (),
    resolve_path: PathResolver = resolve_from_cwd,
) -> ComponentSpec:
    """Validate `table`, which holds a `kind` of `registry` and its options, and is at `key` in the config."""
    values = dict(table)
    try:
        if "kind" not in values:
            names = ", ".join(item.entry.name for item in get_plugin_registry().list_registrations(registry))
            raise ConfigError(f"this key is required. Installed: {names}.")
        registration = get_plugin_registry().get_registration(registry, str(values.pop("kind")))
        component = registration.load_class()
    except ConfigError as error:
        raise OptionError((*key, "kind"), str(error)) from error.__cause__
    return create_spec(registration, component, values, key, resolve_path)


def create_spec(
    registration: Registration,
    component: type,
    values: dict[str, Any],
    key: ConfigKey,
    resolve_path: PathResolver,
) -> ComponentSpec:
    """Validate `values` as the options of `component`, configure nested components, and resolve paths."""
    schema = get_option_schema(component)
    for name in schema.secrets.keys() & values.keys():
        variable = get_secret_variable(registration.entry.name, name)
        raise OptionError((*key, name), f"a secret is not allowed in a config. Set {variable} instead.")
    for name in schema.nested_registries.keys() & values.keys():
        default_table = schema.model.model_fields[name].default
        if isinstance(values[name], dict) and "kind" not in values[name] and isinstance(default_table, dict):
            values[name] = default_table | values[name]
    options = dict(validate_model(schema.model, values, key))
    for name, value in options.items():
        if registry := schema.nested_registries.get(name):
            options[name] = configure_component(registry, value, (*key, name), resolve_path)
        elif isinstance(value, Path):
            options[name] = resolve_path((*key, name), value.expanduser())
    return ComponentSpec(registration, component, options, key)


def create(registry: RegistryName, kind: str, /, **options: Any) -> Any:
    """Instantiate the component `kind` of `registry`, validating `options` as for a config.

    Arguments that the model builder normally supplies, such as a fusion's `widths`, go in `options` too.
    """
    names = BUILDER_ARGUMENTS & options.keys() if registry in ("fusions", "adapters") else ()
    builder_arguments = {name: options.pop(name) for name in names}
    return configure_component(registry, {"kind": kind, **options}).build(**builder_arguments)
