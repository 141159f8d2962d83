import os
import subprocess
import sys
import tomllib

import pytest

import fusekit
from fusekit.core.registry import REGISTRIES
from fusekit.core.scaffold import write_plugin

# Build all wheels in one process. pip would start two per package.
BUILD_SCRIPT = """
import os, sys
from setuptools.build_meta import build_wheel
for directory in sys.argv[1:]:
    os.chdir(directory)
    build_wheel(os.path.join(directory, "dist"))
"""


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_scaffold_of_every_registry_builds_and_passes_its_tests(tmp_path):
    directories = [tmp_path / registry for registry in REGISTRIES]
    for directory in directories:
        write_plugin(directory.name, f"my_{directory.name}", directory)
        assert tomllib.loads((directory / "pyproject.toml").read_text())["project"]["dependencies"] == []
    run_python("-c", BUILD_SCRIPT, *directories)
    wheels = os.pathsep.join(map(str, tmp_path.glob("*/dist/*.whl")))
    assert f"{len(REGISTRIES)} passed" in run_python(
        "-m", "pytest", *directories, cwd=tmp_path, env=os.environ | {"PYTHONPATH": wheels}
    )


@pytest.mark.parametrize(
    "name", ["", "My", "my-fusion", "2d", "a/../b", 'a"b', "a__b", "a_", "a\n", "a" * 41]
)
def test_invalid_plugin_name_is_rejected(tmp_path, name):
    with pytest.raises(fusekit.ConfigError, match="not a valid plugin name"):
        write_plugin("fusions", name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_existing_name_or_unknown_registry_is_rejected(tmp_path, install_plugin):
    install_plugin("fusekit-acme", "Entry('ocr', 'far', 'acme:Far')")
    for registry, name, message in [
        ("fusions", "concat", "fusekit already provides"),
        ("fusions", "acme", "fusekit-acme already provides"),
        ("fusion", "mine", 'Did you mean "fusions"'),
    ]:
        with pytest.raises(fusekit.ConfigError, match=message):
            write_plugin(registry, name, tmp_path / "new")


def test_existing_file_prevents_all_writes(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(fusekit.FusekitError, match="already exists"):
        write_plugin("fusions", "mine", tmp_path)
    with pytest.raises(fusekit.FusekitError, match="cannot write"):
        write_plugin("fusions", "mine", tmp_path / "README.md")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("README.md", "mine")]
