"""Component fingerprints for cache keys, which change whenever the component's output may change."""

import inspect
import sys
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from fusekit.core.interfaces.preparation import Preparation
from fusekit.core.options import ComponentSpec
from fusekit.core.storage.cache import compute_digest

# The base classes in these modules are versioned by the components that derive from them.
FRAMEWORK_MODULES = ("builtins.", "abc.", "typing.", "torch.", "fusekit.core.")


def compute_component_fingerprint(spec: ComponentSpec, component: Any) -> str:
    """Hash the code version, options, files and dependency versions of `component` and its nested ones."""
    parts: list[Any] = [
        (
            compute_code_version(nested.component),
            nested.registration.version if _get_declared_version(nested.component) is None else "",
            (component if nested is spec else nested.build()).version(),
            [_list_file_stats(value) for value in nested.options.values() if isinstance(value, Path)],
        )
        for nested in spec.iter_specs()
    ]
    if isinstance(preparation := getattr(component, "preparation", None), Preparation):
        parts.append(compute_code_version(type(preparation)))
    return compute_digest(spec.to_dict(), parts)


@cache
def compute_code_version(component: type) -> str:
    """Hash the `cache_version` of `component` and its bases, and the source of those that none covers.

    A `cache_version` covers the class that declares it and that class's bases, but not its subclasses.
    The source of a class is its module and the sibling modules that this imports from.
    """
    versioned = [base for base in component.__mro__ if _get_declared_version(base) is not None]
    covered = {ancestor for base in versioned for ancestor in base.__mro__}
    modules = {base.__module__ for base in component.__mro__ if base not in covered}
    modules = {name for name in modules if not f"{name}.".startswith(FRAMEWORK_MODULES)}
    for name in list(modules):
        for value in vars(sys.modules[name]).values() if name in sys.modules else ():
            imported = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
            if isinstance(imported, str) and imported.rpartition(".")[0] == name.rpartition(".")[0] != "":
                modules.add(imported)
    try:
        sources = [inspect.getsource(sys.modules[name]) for name in sorted(modules)]
    except (OSError, TypeError, KeyError):
        # A class defined in a notebook has no source file, so its entries are valid for this definition only.
        return uuid.uuid4().hex
    return compute_digest(component.__qualname__, list(map(_get_declared_version, versioned)), sources)


def _get_declared_version(component: type) -> int | None:
    return vars(component).get("cache_version")


def _list_file_stats(path: Path) -> list[tuple[str, int, int, int]]:
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    stats = ((file.name, file.stat()) for file in files if file.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
