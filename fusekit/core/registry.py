"""Plugin discovery and component lookup. A component is imported only when it is used."""

import logging
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, distributions
from importlib.util import find_spec
from typing import Any, get_args

import pluggy

from fusekit.core import hooks
from fusekit.core.errors import ConfigError, format_suggestion
from fusekit.core.hooks import Entry, RegistryName

logger = logging.getLogger(__name__)

REGISTRIES: tuple[RegistryName, ...] = get_args(RegistryName)
BASE_CLASS_NAMES: dict[RegistryName, str] = {
    "sources": "Source",
    "decoders": "Decoder",
    "ocr": "OcrEngine",
    "vectors": "Vectors",
    "encoders": "Encoder",
    "adapters": "Adapter",
    "fusions": "Fusion",
    "tasks": "Task",
}
REGISTRY_NOUNS = {registry: class_name.lower() for registry, class_name in BASE_CLASS_NAMES.items()}
REGISTRY_NOUNS |= {"ocr": "OCR engine", "vectors": "word vector model"}
UNPACKAGED = "(registered from Python)"


@dataclass(frozen=True)
class Registration:
    """An `Entry` with the name and version of the package that provides it."""

    entry: Entry
    package: str
    version: str = ""

    @property
    def title(self) -> str:
        """The component's name in messages, such as `the fusion "gated"`."""
        return f'the {REGISTRY_NOUNS[self.entry.registry]} "{self.entry.name}"'

    @property
    def missing_modules(self) -> list[str]:
        return [module for module in self.entry.requires if find_spec(module.partition(".")[0]) is None]

    @property
    def install_command(self) -> str:
        return self.entry.install or f"pip install {' '.join(self.missing_modules)}"

    def load_class(self) -> Any:
        """Import the component's class. Raise `ConfigError` if that fails or it has the wrong base class."""
        if missing := self.missing_modules:
            raise ConfigError(
                f"{self.title} needs {', '.join(missing)}. Install it with: {self.install_command}"
            )
        title = f"{self.title} of the package {self.package}"
        component = import_target(self.entry.target, title)
        base_name = BASE_CLASS_NAMES[self.entry.registry]
        base_class = pkgutil.resolve_name(f"fusekit:{base_name}")
        if not (isinstance(component, type) and issubclass(component, base_class)):
            raise ConfigError(f"{title} must subclass fusekit.{base_name}.")
        return component


def import_target(target: object, title: str) -> Any:
    """Resolve `target` if it is a `"module:attribute"` string. On failure, the error starts with `title`."""
    try:
        return pkgutil.resolve_name(target) if isinstance(target, str) else target
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{title} fails to import: {error!r}") from error


def _iter_entry_points() -> Iterator[tuple[EntryPoint, str, str]]:
    """Yield each entry point of the `fusekit` group, with the name and version of its package.

    `entry_points()` parses the entry points of every package, and `Distribution.name` imports the email
    parser. Avoiding both halves the time that plugin discovery adds to every command.
    """
    seen = set()
    for distribution in distributions():
        if "[fusekit]" not in (distribution.read_text("entry_points.txt") or ""):
            continue
        metadata = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
        headers = dict(re.findall(r"^(Name|Version): *(\S+)", metadata.partition("\n\n")[0], re.MULTILINE))
        for entry_point in distribution.entry_points.select(group="fusekit"):
            package = headers.get("Name", entry_point.name)
            # A package can be on `sys.path` more than once, and the first occurrence is the one imported.
            if (key := (re.sub(r"[-_.]+", "-", package).lower(), entry_point.name)) not in seen:
                seen.add(key)
                yield entry_point, package, headers.get("Version", "")


class PluginRegistry:
    """The hooks and components of installed plugins. A plugin that fails to load is logged and skipped."""

    def __init__(self) -> None:
        self.manager = pluggy.PluginManager("fusekit")
        self.manager.add_hookspecs(hooks)
        self.registrations: list[Registration] = []
        for entry_point, package, version in _iter_entry_points():
            try:
                self.add_plugin(entry_point.load(), package, version)
            except (Exception, SystemExit) as error:
                logger.warning("the plugin %s is broken and was skipped: %r", package, error)

    def add_plugin(self, plugin: object, package: str, version: str = "") -> None:
        """Register the hooks and components of `plugin`, a module or object, or none of them on error."""
        existing_plugins = self.manager.get_plugins()
        try:
            self.manager.register(plugin, name=f"{package}:{id(plugin)}")
            self.manager.check_pending()
            results = self.manager.subset_hook_caller("fusekit_components", remove_plugins=existing_plugins)()
            entries = [entry for result in results for entry in result]
            for entry in entries:
                check_registry_name(entry.registry)
        except Exception:
            if plugin not in existing_plugins and self.manager.is_registered(plugin):
                self.manager.unregister(plugin)
            raise
        self.registrations += [Registration(entry, package, version) for entry in entries]

    def list_registrations(self, registry: RegistryName) -> list[Registration]:
        """Return the components of `registry`, sorted by name."""
        matches = (item for item in self.registrations if item.entry.registry == registry)
        return sorted(matches, key=lambda registration: registration.entry.name)

    def get_registration(self, registry: RegistryName, name: str) -> Registration:
        """Return the component `name` of `registry`. Raise `ConfigError` if it is unknown or ambiguous."""
        registrations = self.list_registrations(registry)
        matches = [registration for registration in registrations if registration.entry.name == name]
        if not matches:
            names = {registration.entry.name for registration in registrations}
            suggestion = format_suggestion(name, names, "Installed")
            raise ConfigError(f'no {REGISTRY_NOUNS[registry]} named "{name}". {suggestion}')
        if len(matches) > 1:
            packages = " and ".join(match.package for match in matches)
            raise ConfigError(f"{packages} both provide {matches[0].title}. Uninstall one of them.")
        return matches[0]


def check_registry_name(name: str) -> RegistryName:
    if name not in REGISTRIES:
        raise ConfigError(f'no registry named "{name}". {format_suggestion(name, REGISTRIES)}')
    return name


@cache
def get_plugin_registry() -> PluginRegistry:
    """Return the process-wide registry, loading the installed plugins on the first call."""
    return PluginRegistry()


def notify_plugins(hook_name: str, /, **arguments: Any) -> list[tuple[str, Any]]:
    """Call each implementation of `hook_name` separately, and log its exception instead of raising it.

    Returns:
        The package name and result of each successful call, in registration order.
    """
    results = []
    for implementation in getattr(get_plugin_registry().manager.hook, hook_name).get_hookimpls():
        package = implementation.plugin_name.rpartition(":")[0]
        try:
            result = implementation.function(*(arguments[name] for name in implementation.argnames))
            results.append((package, list(result) if isinstance(result, Iterator) else result))
        except (Exception, SystemExit) as error:
            logger.warning("the hook %s of the plugin %s failed: %r", hook_name, package, error)
    return results


def register(registry: RegistryName, name: str, component: type) -> None:
    """Register the class `component` as `name` in this process, without a package.

    Registering `name` again replaces the class, so a notebook cell can be re-run. A name that an installed
    package provides raises `ConfigError`.
    """
    check_registry_name(registry)
    registration = Registration(Entry(registry, name, component), UNPACKAGED)
    registration.load_class()
    plugin_registry = get_plugin_registry()
    for existing in plugin_registry.list_registrations(registry):
        if existing.entry.name == name:
            if existing.package != UNPACKAGED:
                raise ConfigError(f"{existing.package} already provides {existing.title}. Use another name.")
            plugin_registry.registrations.remove(existing)
    plugin_registry.registrations.append(registration)


def register_hooks(plugin: Any) -> None:
    """Register `plugin`, an object or module with `@hookimpl` functions, in this process only."""
    get_plugin_registry().add_plugin(plugin, UNPACKAGED)
