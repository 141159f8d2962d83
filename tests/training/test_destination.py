"""Replacing a run leaves all other files in its directory unchanged."""

import os
import shutil

import pytest

import fusekit
from fusekit.training.destination import RUN_FILES, check_destination, stage_run
from tests.factories import frozen_config, make_scans

USER_FILES = {
    "notes.txt": "mine",
    "tables/a.csv": "a,b",
    "logs/mine.log": "x",
    "files/mine.vec": "y",
    "replaced/z": "z",
}
OLD_RUN_FILES = {
    "run.json": "old",
    "weights.safetensors": "old",
    "history.json": "old",
    "config.toml": '[branches.text.encoder.vectors]\npath = "files/0123-words.vec"',
    "files/0123-words.vec": "old",
    "logs/events.out.tfevents.1": "old",
}
NEW_RUN_FILES = {
    "run.json": "new",
    "weights.safetensors": "new",
    "config.toml": "",
    "logs/events.out.tfevents.2": "new",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    return {
        path.relative_to(directory).as_posix(): path.read_text()
        for path in directory.rglob("*")
        if path.is_file()
    }


def replace_run(directory, files=NEW_RUN_FILES, *, resume=False):
    check_destination(directory, resume=resume, overwrite=not resume)
    with stage_run(directory, {"config": {}, "data": ""}, [], resume=resume) as staging:
        write_files(staging, files)


def test_run_is_retrained_on_data_inside_its_directory(tmp_path):
    out = tmp_path / "run"
    fusekit.train(frozen_config(), data=make_scans(tmp_path / "data", 4), out=out)
    data = (tmp_path / "data").rename(out / "data")
    before = set(out.rglob("*"))
    run = fusekit.train(frozen_config(), data=data, out=out, overrides={"train.l2": 9}, overwrite=True).run
    assert run.table["train"]["l2"] == 9
    assert set(out.rglob("*")) == before and list(tmp_path.iterdir()) == [out]


@pytest.mark.parametrize("resume", [False, True])
def test_crash_at_any_step_leaves_a_complete_run_and_user_files(tmp_path, monkeypatch, resume):
    live, snapshots = tmp_path / "live", []
    write_files(live / "run", USER_FILES | OLD_RUN_FILES)

    def add_snapshot(operation):
        def call_and_snapshot(*arguments, **options):
            operation(*arguments, **options)
            snapshots.append(shutil.copytree(live, tmp_path / str(len(snapshots))))

        return call_and_snapshot

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, add_snapshot(getattr(os, name)))
        replace_run(live / "run")
    assert len(snapshots) > 10
    for snapshot in snapshots:
        actual = read_files(snapshot / "run")
        assert USER_FILES.items() <= actual.items()
        if "run.json" in actual:
            assert actual in (USER_FILES | OLD_RUN_FILES, USER_FILES | NEW_RUN_FILES)
        else:
            assert NEW_RUN_FILES.items() <= read_files(snapshot / "run.partial").items()
        replace_run(snapshot / "run", resume=resume)
        assert read_files(snapshot / "run") == USER_FILES | NEW_RUN_FILES
        assert not (snapshot / "run.partial").exists()


def test_user_files_in_staging_directory_are_kept(tmp_path):
    directory, staging = tmp_path / "run", tmp_path / "run.partial"
    write_files(staging, {"started.json": "{}", "checkpoint.safetensors": "old"} | USER_FILES)
    with pytest.raises(fusekit.FusekitError, match="bad data"), stage_run(directory, {}, [], resume=False):
        raise fusekit.FusekitError("bad data")
    for _ in range(2):
        replace_run(directory)
        assert (read_files(directory), read_files(staging)) == (NEW_RUN_FILES, USER_FILES)


def test_bundled_file_referenced_by_new_run_is_kept(tmp_path):
    write_files(directory := tmp_path / "run", OLD_RUN_FILES)
    config = f"[branches.text.encoder.vectors]\npath = '{directory / 'files/0123-words.vec'}'"
    replace_run(directory, NEW_RUN_FILES | {"config.toml": config})
    assert (directory / "files/0123-words.vec").exists()


def test_run_files_list_covers_everything_that_training_writes(trained):
    assert {path.name for path in trained.iterdir()} == RUN_FILES - {"distillation.json"}
