"""Run the docs' `bash` and `python` blocks, in order on each page."""

import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

from fusekit.core.config.resolve import load_config
from tests.factories import make_scans

pytestmark = pytest.mark.usefixtures("warm_cache")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def extract_code_blocks(page, *languages):
    matches = re.findall(
        r"^```(\w+)[^\n]*\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [(language, code) for language, code in matches if language in languages and "--8<--" not in code]


@pytest.fixture
def example_directory(tmp_path, monkeypatch, scans, trained):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(ROOT / "plugins", tmp_path / "plugins")
    shutil.copytree(scans, tmp_path / "my-scans")
    shutil.copytree(trained, tmp_path / "runs/mine")
    (tmp_path / "inbox").mkdir()
    for page in make_scans(tmp_path / "new", 1, texts=False, first=80).glob("*/*.png"):
        page.rename(tmp_path / "inbox" / f"{page.parent.name}.png")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if extract_code_blocks(p, "bash", "python")], ids=lambda page: page.name
)
def test_the_commands_and_snippets_run(page, example_directory, cli):
    namespace = {"__name__": "docs"}
    for language, code in extract_code_blocks(page, "bash", "python"):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for line in filter(None, code.replace("\\\n", "").splitlines()):
            # A plain fusekit command runs in this process, which spares importing torch for each.
            if line.startswith("fusekit ") and not re.search(r"[|>$*&]", line):
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.exit_code == 0, f"{line}\n{result.stderr}"
            else:
                subprocess.run(["bash", "-euc", line], check=True)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code_blocks(page, "toml")], ids=lambda page: page.name
)
def test_the_configs_are_valid(page, example_directory):
    for _, code in extract_code_blocks(page, "toml"):
        table = tomllib.loads(code)
        is_complete = "extends" in table or all(
            "input" in b for b in table.get("branches", {"": {}}).values()
        )
        assert load_config(table if is_complete else {"extends": "recommended"} | table).get_active_branches()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippet_markers_are_whole_and_name_a_file(page):
    # mkdocs shows a damaged marker as text, and does not warn.
    for line in re.findall(r"^.*-\s*8\s*<.*$", page.read_text(encoding="utf-8"), re.MULTILINE):
        marker = re.fullmatch(r'--8<-- "([^"]+)"', line)
        assert marker, f'{line} should read --8<-- "PATH"'
        assert (ROOT / marker[1]).is_file()
