"""Describe the installed components and their options, for `fusekit plugins` and the reference pages."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from fusekit.core.errors import ConfigError, format_suggestion
from fusekit.core.options import get_option_schema, get_secret_variable
from fusekit.core.registry import REGISTRIES, REGISTRY_NOUNS, Registration, get_plugin_registry

# A Google-style section ends at the first line that is not indented.
ARGS_SECTION = re.compile(r"^Args:\n((?:(?:[ \t].*)?(?:\n|\Z))*)", re.MULTILINE)
ARGUMENT_NAME = re.compile(r"^(\w+)(?: \(.*?\))?:", re.MULTILINE)
BOUND_OPERATORS = {"minimum": ">=", "exclusiveMinimum": ">", "maximum": "<=", "exclusiveMaximum": "<"}


def list_components() -> dict[str, list[dict[str, Any]]]:
    """Return the name, package and availability of the components in each registry, importing none."""
    list_registrations = get_plugin_registry().list_registrations
    return {
        registry: list(map(_summarize_registration, list_registrations(registry))) for registry in REGISTRIES
    }


def describe_component(name: str) -> list[dict[str, Any]]:
    """Return the docstring, options and JSON Schema of the component `name` in every registry that has it."""
    plugin_registry = get_plugin_registry()
    entries = [registration.entry for registration in plugin_registry.registrations]
    if not (registries := dict.fromkeys(entry.registry for entry in entries if entry.name == name)):
        suggestion = format_suggestion(name, {entry.name for entry in entries}, "Installed")
        raise ConfigError(f'no component named "{name}". {suggestion}')
    return [_describe_registration(plugin_registry.get_registration(key, name)) for key in registries]


def render_reference() -> str:
    """Render all built-in components and their options as Markdown."""
    sections = []
    for registry in REGISTRIES:
        sections.append(f"## {registry}\n")
        for registration in get_plugin_registry().list_registrations(registry):
            if registration.package == "fusekit":
                sections.append(render_markdown(_describe_registration(registration)))
    return "\n".join(sections)


def render_markdown(description: Mapping[str, Any]) -> str:
    """Render an item of `describe_component` as a Markdown section."""
    lines = [f"### {description['name']}", "", description["doc"], ""]
    if "install" in description:
        lines += [f"Needs `{description['install']}`.", ""]
    if description["options"]:
        lines += ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
        for option in description["options"]:
            cells = f"`{option['name']}`", option["type"], format_default(option, "`"), option["help"]
            lines.append("| " + " | ".join(cell.replace("|", "&#124;") for cell in cells) + " |")
    return "\n".join(lines).rstrip() + "\n"


def format_default(option: Mapping[str, Any], quote: str = "") -> str:
    """Format the default value or environment variable of `option`, enclosed in `quote`."""
    if "variable" in option:
        return f"from {quote}{option['variable']}{quote}" + (", required" if option["required"] else "")
    if option["default"] is None:
        return "required" if option["required"] else "unset"
    return f"{quote}{_format_toml(option['default'])}{quote}"


def _summarize_registration(registration: Registration) -> dict[str, Any]:
    available = not registration.missing_modules
    summary = {"name": registration.entry.name, "package": registration.package, "available": available}
    return summary if available else summary | {"install": registration.install_command}


def _describe_registration(registration: Registration) -> dict[str, Any]:
    description = {"registry": registration.entry.registry, **_summarize_registration(registration)}
    if not description["available"]:
        return description | {"doc": "Its options are listed once it can be imported.", "options": []}
    component = registration.load_class()
    schema = get_option_schema(component)
    docstring = inspect.cleandoc(component.__doc__ or "")
    init_docstring = inspect.getdoc(inspect.getattr_static(component, "__init__")) or ""
    help_texts = _parse_args_section(docstring) or _parse_args_section(init_docstring)
    json_schema = schema.model.model_json_schema()
    options = []
    for name, field in json_schema["properties"].items():
        field["description"] = help_texts.get(name, field.get("description", ""))
        registry = schema.nested_registries.get(name)
        options.append(
            {
                "name": name,
                "type": f"table naming a {REGISTRY_NOUNS[registry]}" if registry else _format_type(field),
                "required": name in json_schema.get("required", ()),
                "default": field.get("default"),
                "help": field["description"],
            }
        )
    for name, required in schema.secrets.items():
        secret = {"name": name, "type": "secret", "required": required, "default": None}
        variable = get_secret_variable(registration.entry.name, name)
        options.append(secret | {"help": help_texts.get(name, ""), "variable": variable})
    summary = ARGS_SECTION.sub("", docstring).strip()
    return description | {"doc": summary, "options": options, "schema": json_schema}


def _parse_args_section(docstring: str) -> dict[str, str]:
    """Map each argument name under `Args:` in `docstring` to its help text."""
    section = ARGS_SECTION.search(docstring)
    _, *parts = ARGUMENT_NAME.split(inspect.cleandoc("\n" + section[1])) if section else [""]
    return {name: " ".join(text.split()) for name, text in zip(parts[::2], parts[1::2], strict=True)}


def _format_type(field: Mapping[str, Any]) -> str:
    """Format the JSON Schema `field` with TOML's type names."""
    if "anyOf" in field:
        return " or ".join(
            _format_type(variant) for variant in field["anyOf"] if variant.get("type") != "null"
        )
    if "enum" in field or "const" in field:
        return " or ".join(map(_format_toml, field.get("enum") or [field["const"]]))
    if field.get("type") == "array":
        return f"list of {_format_type(field['items'])}" if field.get("items") else "list"
    if field.get("type") == "object" or "$ref" in field:
        values = field.get("additionalProperties")
        return f"table of {_format_type(values)}" if isinstance(values, dict) else "table"
    name = "path" if field.get("format", "").endswith("path") else field.get("type", "any")
    bounds = " and ".join(
        f"{operator} {field[key]}" for key, operator in BOUND_OPERATORS.items() if key in field
    )
    return f"{name} {bounds}".strip()


def _format_toml(value: Any) -> str:
    if isinstance(value, dict) and value:
        return "{ " + ", ".join(f"{key} = {_format_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
