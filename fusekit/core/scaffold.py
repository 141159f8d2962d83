"""Generate the package of a new plugin, for `fusekit init --plugin`."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fusekit.core.errors import ConfigError, FusekitError
from fusekit.core.registry import BASE_CLASS_NAMES, REGISTRY_NOUNS, check_registry_name, get_plugin_registry

NAME_PATTERN = re.compile(r"[a-z][a-z0-9]*(_[a-z0-9]+)*")
MAX_NAME_LENGTH = 40


def write_plugin(registry_name: str, name: str, directory: str | Path) -> list[Path]:
    """Write a package with the component `name` and its test to `directory`, and return the file paths.

    Nothing is written if any of those files exists.
    """
    registry = check_registry_name(registry_name)
    if not NAME_PATTERN.fullmatch(name) or len(name) > MAX_NAME_LENGTH:
        raise ConfigError(
            f'"{name}" is not a valid plugin name. Start with a letter, and use at most {MAX_NAME_LENGTH} '
            "lower-case letters, digits and single underscores, as in my_fusion."
        )
    module, package = f"fusekit_{name}", f"fusekit-{name.replace('_', '-')}"
    for existing in get_plugin_registry().registrations:
        if existing.package == package or (existing.entry.registry, existing.entry.name) == (registry, name):
            raise ConfigError(f"{existing.package} already provides {existing.title}. Use another name.")
    paths = {
        "pyproject.toml.jinja": Path(directory, "pyproject.toml"),
        "README.md.jinja": Path(directory, "README.md"),
        "hook.py.jinja": Path(directory, module, "__init__.py"),
        f"{registry}.py.jinja": Path(directory, module, "component.py"),
        "test.py.jinja": Path(directory, "tests", f"test_{name}.py"),
    }
    for path in paths.values():
        if path.exists() or path.is_symlink():
            raise FusekitError(f"{path} already exists, so nothing was written. Choose a new directory.")
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
    )
    # The suffix avoids collisions with keywords and with the names that the module imports.
    class_name = name.title().replace("_", "") + BASE_CLASS_NAMES[registry]
    context = {"registry": registry, "name": name, "module": module, "package": package}
    context |= {"class_name": class_name, "noun": REGISTRY_NOUNS[registry]}
    try:
        for template, path in paths.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("x", encoding="utf-8") as stream:
                stream.write(environment.get_template(template).render(context))
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}. Choose another directory."
        raise FusekitError(message) from None
    return list(paths.values())
