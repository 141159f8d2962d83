import errno
import os
import signal
import subprocess
import sys

import pytest
import tomli_w
from safetensors.torch import load_file

import fusekit
from fusekit.training import checkpoint
from tests.factories import frozen_config, make_scans, side_tuning_config

SELF_KILLING_SCRIPT = """
import os, signal, sys, fusekit
class Killer:
    @fusekit.hookimpl
    def fusekit_training_event(self, event, values):
        if event == "epoch" and values["epoch"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)
fusekit.register_hooks(Killer())
fusekit.train(sys.argv[1], data=sys.argv[2], out=sys.argv[3])
"""


def weights(directory):
    return {name: value.tolist() for name, value in load_file(directory / "weights.safetensors").items()}


@pytest.fixture
def small_dataset(tmp_path):
    return make_scans(tmp_path / "few", 6)


def interrupt(monkeypatch, config, data, out, *, after):
    save = checkpoint.TrainingState.save

    def save_then_stop(self, *arguments):
        save(self, *arguments)
        if len(self.history) == after:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint.TrainingState, "save", save_then_stop)
        fusekit.train(config, data=data, out=out)


def test_killed_run_resumes_to_the_same_weights(small_dataset, tmp_path):
    (config := tmp_path / "my.toml").write_text(tomli_w.dumps(side_tuning_config()))
    killed = subprocess.run(
        [sys.executable, "-c", SELF_KILLING_SCRIPT, config, small_dataset, tmp_path / "run"], env=os.environ
    )
    assert killed.returncode == -signal.SIGKILL
    with pytest.raises(fusekit.FusekitError, match="has not finished"):
        fusekit.load(tmp_path / "run")
    resumed = fusekit.train(config, data=small_dataset, out=tmp_path / "run", resume=True).run
    uninterrupted = fusekit.train(config, data=small_dataset, out=tmp_path / "unbroken").run
    assert weights(resumed.directory) == weights(uninterrupted.directory)
    assert [metrics["loss"] for metrics in resumed.history] == [
        metrics["loss"] for metrics in uninterrupted.history
    ]
    assert sorted(os.listdir(resumed.directory)) == sorted(os.listdir(uninterrupted.directory))  # noqa: PTH208


def test_adamw_resumes_to_the_same_losses(small_dataset, tmp_path, monkeypatch):
    config = side_tuning_config()
    config["train"] |= {"optimizer": "adamw", "lr": 0.001}
    interrupt(monkeypatch, config, small_dataset, tmp_path / "run", after=1)
    runs = [
        fusekit.train(config, data=small_dataset, out=tmp_path / name, resume=True).run
        for name in ("run", "unbroken")
    ]
    assert [metrics["loss"] for metrics in runs[0].history] == [
        metrics["loss"] for metrics in runs[1].history
    ]


def test_resume_rejects_changed_config_or_data(small_dataset, tmp_path, monkeypatch):
    config, out = side_tuning_config(), tmp_path / "run"
    interrupt(monkeypatch, config, small_dataset, out, after=1)
    with pytest.raises(fusekit.FusekitError, match="Pass --resume"):
        fusekit.train(config, data=small_dataset, out=out)
    with pytest.raises(fusekit.FusekitError, match=r"train\.lr changed"):
        fusekit.train(config, data=small_dataset, out=out, resume=True, overrides={"train.lr": 0.5})
    (small_dataset / "letter/0.txt").write_text("edited")
    with pytest.raises(fusekit.FusekitError, match="the data changed"):
        fusekit.train(config, data=small_dataset, out=out, resume=True)


def test_run_is_replaced_only_with_overwrite_and_only_when_complete(small_dataset, tmp_path, monkeypatch):
    out, overrides = tmp_path / "run", {"train.l2": 9}
    before = weights(fusekit.train(frozen_config(), data=small_dataset, out=out).run.directory)
    with pytest.raises(fusekit.FusekitError, match="already holds a run"):
        fusekit.train(frozen_config(), data=small_dataset, out=out, overrides=overrides)

    def raise_disk_full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("fusekit.inference.run.weights.write_json", raise_disk_full)
        fusekit.train(frozen_config(), data=small_dataset, out=out, overrides=overrides, overwrite=True)
    assert weights(out) == before
    fusekit.train(frozen_config(), data=small_dataset, out=out, overrides=overrides, overwrite=True)
    assert weights(out) != before


def test_non_run_directory_is_never_overwritten(small_dataset):
    with pytest.raises(fusekit.FusekitError, match="is not a run directory"):
        fusekit.train(frozen_config(), data=small_dataset, out=small_dataset, overwrite=True)


def test_default_output_directories_are_distinct(small_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = [
        fusekit.train(frozen_config(), data=small_dataset).run.directory.as_posix() for _ in range(2)
    ]
    assert directories == ["runs/run", "runs/run-2"]
