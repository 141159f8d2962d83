import subprocess
import sys
from pathlib import Path

import pytest
import tomli_w
import torch
from safetensors.torch import load_file

import fusekit
from tests.factories import make_scans, side_tuning_config

# Imports take most of the time, so torchrun does them once and forks its workers.
TORCHRUN = "import accelerate, onnx, sklearn.metrics, timm, torch.distributed.run as run; run.main()"


def divisible_config():
    """Dropout and BatchNorm depend on how a batch is divided, so this model trains neither."""
    config = side_tuning_config()
    config["branches"]["side"]["enabled"] = False
    config["branches"]["text"]["encoder"] = {"kind": "tfidf", "width": 8}
    config["head"]["dropout"] = 0.0
    return config


def assert_same_training(expected, actual):
    torch.testing.assert_close(
        *(load_file(run.directory / "weights.safetensors") for run in (expected, actual)), atol=1e-5, rtol=0
    )
    assert [metrics["loss"] for metrics in actual.history] == pytest.approx(
        [metrics["loss"] for metrics in expected.history], rel=1e-4
    )
    assert actual.predictions.keys() == expected.predictions.keys() >= {"test"}
    for split in expected.predictions:
        assert actual.predictions[split]["id"] == expected.predictions[split]["id"]
        assert actual.metrics[split]["confusion"] == expected.metrics[split]["confusion"]


def test_two_processes_train_the_same_model_as_one(tmp_path, monkeypatch):
    # 25 training pages: the last batch is one of five, with one process or two.
    data, config = make_scans(tmp_path / "data", 12), divisible_config()
    (tmp_path / "my.toml").write_text(tomli_w.dumps(config))
    torchrun = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--start-method=fork", "--run-path"]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    program = Path(fusekit.__file__).with_name("__main__.py")
    command = [*torchrun, program, "train", "my.toml", "--data", "data", "--out", "two"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Test accuracy") == 1
    monkeypatch.setenv("FUSEKIT_CACHE_DIR", str(tmp_path / "cache"))
    expected = fusekit.train(config, data=data, out=tmp_path / "one").run
    assert_same_training(expected, fusekit.Run(tmp_path / "two"))
