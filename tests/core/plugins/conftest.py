import sys
import textwrap

import pytest

from fusekit.core.registry import get_plugin_registry


@pytest.fixture(autouse=True)
def reset_plugin_registry():
    """Discard the plugins and components that a test registers."""
    get_plugin_registry.cache_clear()
    yield
    get_plugin_registry.cache_clear()


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Return a function that installs a single-module plugin for this process and its children."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))

    def install_plugin(package, entries="", code=""):
        module = package.replace("-", "_")
        hook = f"\n\n@hookimpl\ndef fusekit_components():\n    return [{entries}]\n"
        (site / f"{module}.py").write_text(
            f"from fusekit import Entry, hookimpl\n{textwrap.dedent(code)}{hook}"
        )
        dist_info = site / f"{module}-1.0.dist-info"
        dist_info.mkdir()
        (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (dist_info / "entry_points.txt").write_text(f"[fusekit]\n{module} = {module}\n")
        # Invalidate the import caches, which miss changes within the resolution of the directory's mtime.
        monkeypatch.syspath_prepend(site)
        modules.append(module)
        get_plugin_registry.cache_clear()
        return dist_info

    modules = []
    yield install_plugin
    for module in modules:
        sys.modules.pop(module, None)
