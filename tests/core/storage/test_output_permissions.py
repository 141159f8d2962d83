"""A command's output file is no more readable than the documents that it derives from."""

import os
import shutil
import stat
from pathlib import Path

import pytest

import fusekit
from tests.apps.sort.directories import write_scan
from tests.factories import frozen_config

OUTPUTS = {"predict": "answers.csv", "embed": "vectors.parquet", "explain": "page.html"}


@pytest.fixture(autouse=True)
def set_default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


@pytest.mark.parametrize("command", OUTPUTS)
@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "expected"),
    [(0o755, 0o644, 0o644), (0o700, 0o644, 0o600), (0o755, 0o640, 0o640)],
)
def test_output_mode_follows_the_input(cli, trained, tmp_path, command, directory_mode, file_mode, expected):
    write_scan(scan := tmp_path / "inbox/scan.png", "letter")
    scan.chmod(file_mode)
    scan.parent.chmod(directory_mode)
    output = tmp_path / OUTPUTS[command]
    result = cli(command, trained, scan if command == "explain" else scan.parent, "--out", output)
    assert result.exit_code == 0, result.output
    assert stat.S_IMODE(output.stat().st_mode) == expected


def test_report_of_a_private_run_is_private(cli, trained, tmp_path):
    (run := shutil.copytree(trained, tmp_path / "run")).chmod(0o700)
    assert cli("report", run, "--out", tmp_path / "report.html").exit_code == 0
    assert stat.S_IMODE((tmp_path / "report.html").stat().st_mode) == 0o600


def test_parts_of_a_private_stack_are_private(cli, tmp_path):
    (inbox := tmp_path / "inbox").mkdir(0o700)
    saved_runs = Path(__file__).parents[2] / "runs/version_2"
    shutil.copyfile(saved_runs / "stack.pdf", inbox / "stack.pdf")
    assert cli("split", saved_runs / "split", inbox, "--to", tmp_path / "parts").exit_code == 0
    assert stat.S_IMODE((tmp_path / "parts").stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("parts/*.pdf")} == {0o600}


def test_sweep_of_private_data_is_private(scans, tmp_path):
    (data := shutil.copytree(scans, tmp_path / "data")).chmod(0o700)
    fusekit.sweep(frozen_config(), data=data, out=tmp_path / "sweep", seeds=1)
    assert stat.S_IMODE((tmp_path / "sweep").stat().st_mode) == 0o700


def test_replaced_file_loses_the_access_that_its_sources_deny(tmp_path):
    (source := tmp_path / "source").touch(0o600)
    (output := tmp_path / "output").touch(0o644)
    with fusekit.write_atomically(output, sources=[source, "\0not a path"]) as staging_path:
        assert stat.S_IMODE(staging_path.stat().st_mode) == 0o600
    assert stat.S_IMODE(output.stat().st_mode) == 0o600
