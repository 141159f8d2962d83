"""Macros for the generated docs pages: the reference from the code, and the front page from the README."""

import json
from pathlib import Path
from typing import Any

import fusekit
from fusekit.core import catalogue
from fusekit.core.config import schema
from fusekit.core.config.layers import DEFAULT_KINDS
from fusekit.testing import __all__ as checks

SECTIONS = {
    "data": schema.DataSection,
    "documents": schema.DocumentsSection,
    "branches.NAME": schema.BranchSection,
    "head": schema.HeadSection,
    "train": schema.TrainSection,
    "predict": schema.PredictSection,
}


def render_config() -> str:
    lines = []
    for title, section in SECTIONS.items():
        lines += [f"## `[{title}]`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            default_text = "unset" if field.default is None else f"`{json.dumps(field.default, default=str)}`"
            lines.append(
                f"| `{name}` | {'required' if field.is_required() else default_text} | {field.description} |"
            )
        lines.append("")
    return "\n".join([*lines, *render_task()])


def render_task() -> list[str]:
    """Render `[task]`, whose keys are the options of each built-in task."""
    default = DEFAULT_KINDS["task",]
    kinds = [
        component["name"]
        for component in catalogue.list_components()["tasks"]
        if component["package"] == "fusekit"
    ]
    return [
        "## `[task]`",
        "",
        f'`kind` names the [task](../tasks.md), and is `"{default}"` by default. It sets the other keys.',
        "",
        *(
            catalogue.render_markdown(component)
            for kind in kinds
            for component in catalogue.describe_component(kind)
        ),
    ]


def render_api() -> str:
    names = [*fusekit.__all__, *(f"testing.{check}" for check in checks)]
    return "\n\n".join(f"::: fusekit.{name}" for name in names)


def render_readme() -> str:
    return (Path(__file__).parents[1] / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")


def define_env(env: Any) -> None:
    """Register the macros, which a page calls as `{{ render_config() }}`."""
    for macro in (render_config, render_api, render_readme):
        env.macro(macro)
    env.macro(catalogue.render_reference, "render_components")
