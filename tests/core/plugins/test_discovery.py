import json
import shutil
import subprocess
import sys

import pytest

import fusekit
from fusekit.core.catalogue import describe_component, list_components
from fusekit.core.registry import get_plugin_registry

CONCAT = "fusekit.builtin.fusions.concat:Concat"
HEAVY_MODULES = {"torch", "pandas", "scipy", "gensim", "easyocr", "transformers"}


def run_cli(*arguments):
    program = [sys.executable, "-X", "importtime", "-c", "from fusekit.cli import main; main()"]
    return subprocess.run([*program, *arguments], capture_output=True, text=True, check=False)


def get_components(registry):
    return {component["name"]: component for component in list_components()[registry]}


@pytest.mark.parametrize("arguments", [["--help"], ["plugins"]])
def test_help_and_listing_import_no_heavy_modules(arguments):
    result = run_cli(*arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "plugins" in result.stdout
    assert "click" in imported and not imported & HEAVY_MODULES


def test_broken_plugins_are_reported_and_others_load(install_plugin):
    install_plugin("acme-syntax", code="def (:")
    install_plugin("acme-raises", "1 / 0")
    install_plugin("acme-registry", f"Entry('fusion', 'odd', '{CONCAT}')")
    install_plugin("acme-hook", code="@hookimpl\ndef fusekit_component(): ...")
    install_plugin("acme-sound", f"Entry('fusions', 'sound', '{CONCAT}')")
    result = run_cli("plugins", "--json")
    assert result.returncode == 0 and "Traceback" not in result.stderr
    assert {"name": "sound", "package": "acme-sound", "available": True} in json.loads(result.stdout)[
        "fusions"
    ]
    for package in "acme-syntax", "acme-raises", "acme-registry", "acme-hook":
        assert f"the plugin {package} is broken" in result.stderr


def test_component_import_error_is_raised_on_use_and_names_package(install_plugin):
    install_plugin("acme", "Entry('fusions', 'lost', 'acme_gone:Lost')")
    assert "lost" in get_components("fusions")
    with pytest.raises(fusekit.ConfigError, match="package acme fails to import"):
        fusekit.create("fusions", "lost")


def test_package_on_path_twice_is_loaded_once_with_its_version(install_plugin, tmp_path, monkeypatch):
    dist_info = install_plugin("acme", f"Entry('fusions', 'copy', '{CONCAT}')")
    shutil.copytree(dist_info.parent, tmp_path / "copy")
    monkeypatch.syspath_prepend(tmp_path / "copy")
    registration = get_plugin_registry().get_registration("fusions", "copy")
    assert (registration.package, registration.version) == ("acme", "1.0")


def test_name_conflict_error_names_both_packages(install_plugin):
    for package in "acme-one", "acme-two":
        install_plugin(package, f"Entry('fusions', 'twin', '{CONCAT}')")
    result = run_cli("plugins", "twin")
    assert result.returncode == 2 and "acme-one" in result.stderr and "acme-two" in result.stderr
    with pytest.raises(fusekit.ConfigError, match=r"acme-... and acme-... both provide"):
        fusekit.create("fusions", "twin")
    assert fusekit.create("fusions", "concat", widths={"a": 1, "b": 2}).width == 3


def test_component_with_missing_module_lists_install_command(install_plugin):
    install_plugin("acme", "Entry('ocr', 'far', 'acme:Far', ('acme_engine',), 'pip install acme-engine')")
    expected = {"name": "far", "package": "acme", "available": False, "install": "pip install acme-engine"}
    assert get_components("ocr")["far"] == expected
    assert expected.items() <= describe_component("far")[0].items()
    with pytest.raises(fusekit.ConfigError, match="Install it with: pip install acme-engine"):
        fusekit.create("ocr", "far")


def test_registering_name_again_replaces_class():
    for text in "first", "second":

        class Engine(fusekit.OcrEngine):
            def read(self, page, text=text):
                return text

        fusekit.register("ocr", "mine", Engine)
    assert fusekit.create("ocr", "mine").read(None) == "second"
    with pytest.raises(fusekit.ConfigError, match="fusekit already provides"):
        fusekit.register("ocr", "tesseract", Engine)
    with pytest.raises(fusekit.ConfigError, match=r"must subclass fusekit\.Source"):
        fusekit.register("sources", "mine", Engine)
