"""Render a Jinja template as a self-contained HTML file."""

import base64
import io
import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from importlib.metadata import version
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fusekit.core.console import format_metric_name, format_number, format_percent
from fusekit.core.errors import FusekitError
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.permissions import SourcePaths

if TYPE_CHECKING:
    from PIL.Image import Image

# Matches the parent directories of an absolute POSIX or Windows path inside a sentence.
PARENT_DIRECTORIES = re.compile(r"""(?<![^\s("'=])(?:[A-Za-z]:|\\)?[/\\](?!\s)(?:[^/\\,;:\n]+[/\\])+""")


def check_output_file(path: Path, *, overwrite: bool) -> None:
    """Raise `FusekitError` if `path` is a directory, has no parent, or exists and `overwrite` is false."""
    if path.is_dir():
        raise FusekitError(f"--out: {path} is a directory. Pass a file path, such as {path / 'page.html'}.")
    if (path.exists() or path.is_symlink()) and not overwrite:
        raise FusekitError(f"{path} exists. Choose another --out, or pass --overwrite.")
    if not path.parent.is_dir():
        raise FusekitError(f"{path.parent}: no such directory. Create it, or choose another --out.")


def write_html(template_name: str, path: Path, /, *, sources: SourcePaths = (), **context: Any) -> Path:
    """Render `template_name` with the escaped `context` to `path`, limiting its permissions to `sources`'."""
    html = _get_environment().get_template(template_name).render(context)
    is_device = path.exists() and not path.is_file()
    with nullcontext(path) if is_device else write_atomically(path.resolve(), sources=sources) as output_path:
        # Filenames in the context may contain lone surrogates.
        output_path.write_text(html, encoding="utf-8", errors="backslashreplace")
    return path


def redact_paths(text: str) -> str:
    """Reduce every absolute path in `text` to its last component, since directories contain user names."""
    path = PureWindowsPath(text)  # PureWindowsPath parses both kinds of separator.
    return f"…/{path.name}" if path.root and len(path.parts) > 2 else PARENT_DIRECTORIES.sub("…/", text)


def map_strings(function: Callable[[str], str], value: Any) -> Any:
    """Apply `function` recursively to the string values of the JSON `value`."""
    if isinstance(value, dict):
        return {key: map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value


def encode_data_uri(image: "Image", image_format: str = "jpeg") -> str:
    stream = io.BytesIO()
    image.save(stream, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(stream.getvalue()).decode()}"


def use_minus_sign(number_text: str) -> str:
    return number_text.replace("-", "−")


def capitalize_first(title: str) -> str:
    """Uppercase the first character of `title`. `str.capitalize` would lowercase the `F` of `micro F1`."""
    return title[:1].upper() + title[1:]


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    units = ((5400, 3600, "h"), (90, 60, "min"), (1, 1, "s"), (float("-inf"), 0.001, "ms"))
    amount, unit = next((seconds / size, unit) for minimum, size, unit in units if seconds >= minimum)
    return f"{amount:.{1 if amount < 10 else 0}f}\N{NO-BREAK SPACE}{unit}"


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["version"] = version("fusekit")
    environment.filters.update(
        capitalize_first=capitalize_first,
        encode_data_uri=encode_data_uri,
        format_count="{:,.0f}".format,
        format_duration=format_duration,
        format_metric_name=format_metric_name,
        format_number=format_number,
        format_percent=format_percent,
        redact_paths=redact_paths,
        use_minus_sign=use_minus_sign,
    )
    return environment
