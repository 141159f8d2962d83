"""Engine selection, and agreement between the engines."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

import fusekit
from fusekit.builtin.fusions.concat import Concat
from fusekit.inference.backends import conversion
from fusekit.inference.run import engines
from tests.factories import frozen_config, make_scans, side_tuning_config

ROOT = Path(__file__).parents[3]
ONNX_ENGINE = "ONNX Runtime on cpu"
# Runs commands, given as JSON, in a process that cannot import the listed modules.
BLOCKED_IMPORTS_SCRIPT = """
import json, sys
from importlib.machinery import PathFinder
blocked, commands = map(json.loads, sys.argv[1:])
class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, *args):
        return None if name in blocked else super().find_spec(name, *args)
sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
from fusekit.cli import fusekit
for arguments in commands:
    try:
        fusekit(arguments)
    except SystemExit as exit_error:
        print("exit", int(exit_error.code or 0))
"""


def run_with_blocked_imports(blocked, *commands):
    arguments = json.dumps([list(map(str, command)) for command in commands])
    process = subprocess.run(
        [sys.executable, "-c", BLOCKED_IMPORTS_SCRIPT, json.dumps(blocked), arguments],
        capture_output=True,
        text=True,
    )
    return re.findall(r"^exit (\d)$", process.stdout, re.MULTILINE), process.stderr


def predict_probabilities(classifier, inputs):
    return np.array([list(result.probabilities.values()) for result in classifier.predict(inputs)])


@pytest.fixture(scope="module")
def unseen_scans(tmp_path_factory):
    return make_scans(tmp_path_factory.mktemp("unseen_scans"), 6, first=100)


def test_predict_does_not_import_training_libraries(trained, unseen_scans):
    slow_modules = ["torch", "timm", "transformers", "onnx", "sklearn", "scipy", "pandas", "pyarrow"]
    command = [
        "predict",
        trained,
        unseen_scans / "letter/100.png",
        "--set",
        "documents.max_pages=2",
        "--set",
        "ocr.psm=6",
    ]
    assert run_with_blocked_imports(slow_modules, command) == (["0"], f"Using {ONNX_ENGINE}.\n")


def test_missing_onnxruntime_falls_back_to_torch_and_logs_once(trained, unseen_scans, tmp_path):
    config, page = tmp_path / "config.toml", unseen_scans / "letter/100.png"
    config.write_text(tomli_w.dumps(frozen_config()))
    commands = [
        ["train", config, "--data", unseen_scans, "--out", tmp_path / "run"],
        ["predict", tmp_path / "run", page],
        ["predict", trained, page],
        ["export", trained, "--onnx", tmp_path / "onnx"],
    ]
    exit_codes, stderr = run_with_blocked_imports(["onnxruntime"], *commands)
    assert exit_codes == ["0", "0", "0", "2"], stderr
    assert stderr.count("Python 3.14, which is faster") == len(commands)
    assert "trained without onnxruntime" in fusekit.load(tmp_path / "run").engine


def test_predict_only_install_predicts_sorts_and_reports_missing_modules(trained, unseen_scans, tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    predict_dependencies = (ROOT / "requirements-predict.txt").read_text().splitlines()[1:]
    assert set(predict_dependencies) < set(dependencies)
    excluded = {
        re.match(r"[\w-]+", line)[0].replace("-", "_")
        for line in set(dependencies) - set(predict_dependencies)
    }
    distributions = packages_distributions().items()
    blocked = [
        module for module, names in distributions if any(n.replace("-", "_") in excluded for n in names)
    ]
    exit_codes, stderr = run_with_blocked_imports(
        blocked,
        ["predict", trained, unseen_scans, "--out", tmp_path / "answers.csv"],
        ["sort", trained, unseen_scans / "letter", "--to", tmp_path / "sorted"],
        ["predict", trained, unseen_scans, "--engine", "torch"],
        ["train", "--data", unseen_scans, "--out", tmp_path / "run"],
    )
    assert "torch" in blocked and exit_codes == ["0", "0", "2", "2"], stderr
    assert stderr.count("pip install .") == 2


def test_engines_agree_on_trained_encoders_and_absent_inputs(unseen_scans, tmp_path):
    config = side_tuning_config()
    config["train"]["epochs"] = 1
    fusekit.train(config, data=unseen_scans, out=tmp_path / "run")
    onnx_classifier, torch_classifier = (
        fusekit.load(tmp_path / "run"),
        fusekit.load(tmp_path / "run", engine="torch"),
    )
    assert (onnx_classifier.engine, torch_classifier.engine) == (ONNX_ENGINE, "torch on cpu")
    inputs = [
        unseen_scans / "report",
        *({"image": None, "text": text} for text in ("tax", "dear yours " * 400)),
    ]
    np.testing.assert_allclose(
        predict_probabilities(onnx_classifier, inputs),
        predict_probabilities(torch_classifier, inputs),
        atol=1e-4,
    )
    vectors = [
        [result.embedding for result in classifier.embed(inputs)]
        for classifier in (onnx_classifier, torch_classifier)
    ]
    np.testing.assert_allclose(*vectors, atol=1e-3)


def test_run_stores_no_duplicate_weights(trained):
    run = fusekit.Run(trained)
    graphs, weights = run.read_graphs(), run.weights()
    assert not [name for name in weights if name.startswith("encoders.1.")]
    stored = [*weights.values(), run.read_fitted_state()["branches"]["text"]["directions"]]
    for record in [graphs["top"], *(branch["graph"] for branch in graphs["branches"].values())]:
        proto = record["proto"].tobytes()
        for array in (array for array in stored if len(np.unique(array)) > 20):
            assert array.tobytes() not in proto and array.astype(np.float32).tobytes() not in proto


def test_frozen_encoder_graph_and_encodings_are_cached(unseen_scans, tmp_path, monkeypatch):
    fusekit.train(frozen_config(), data=unseen_scans, out=tmp_path / "first")
    monkeypatch.setattr(conversion, "convert_module", lambda *_, **__: pytest.fail("exported again"))
    fusekit.train(frozen_config(), data=unseen_scans, out=tmp_path / "second", overrides={"train.l2": 2.0})
    classifier = fusekit.load(tmp_path / "second")
    for branch in classifier.predictor.model.branches.values():
        monkeypatch.setattr(branch.graph, "run", lambda _: pytest.fail("encoded again"))
    assert [result.label for result in classifier.predict(unseen_scans / "letter")] == ["letter"] * 6


def test_data_dependent_fusion_falls_back_to_torch(unseen_scans, tmp_path, monkeypatch, capsys):
    forward = Concat.forward

    def forward_with_data_dependent_branch(self, encodings, present):
        output = forward(self, encodings, present)
        return output * 0 if output.abs().max() > 1e6 else output

    monkeypatch.setattr(Concat, "forward", forward_with_data_dependent_branch)
    trained = fusekit.train(frozen_config(), data=unseen_scans, out=tmp_path / "run")
    assert "predicts through torch" in capsys.readouterr().err
    loaded = fusekit.load(tmp_path / "run")
    assert loaded.engine.startswith("torch on cpu, since its fusion")
    assert np.array_equal(
        predict_probabilities(loaded, unseen_scans), predict_probabilities(trained, unseen_scans)
    )
    with pytest.raises(fusekit.FusekitError, match="needs torch, since its fusion"):
        fusekit.load(tmp_path / "run", engine="onnx")


def test_changed_network_config_invalidates_graphs(trained, unseen_scans, tmp_path):
    overrides = {"branches.text.encoder.max_characters": 5}
    assert "config has changed" in fusekit.load(trained, overrides=overrides).engine
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "config.toml").write_text(
        (run / "config.toml").read_text().replace("length = 1.0", "length = 9.0")
    )
    assert not np.allclose(
        predict_probabilities(fusekit.load(run), unseen_scans),
        predict_probabilities(fusekit.load(trained), unseen_scans),
    )


def test_device_selection_ignores_saved_device(cli, trained, unseen_scans, tmp_path, monkeypatch):
    run = shutil.copytree(trained, tmp_path / "run")
    config = (run / "config.toml").read_text()
    (run / "config.toml").write_text(config.replace('device = "auto"', 'device = "cuda"'))
    monkeypatch.setattr(engines, "_is_cuda_available", lambda: False)
    assert fusekit.load(run).engine == ONNX_ENGINE
    monkeypatch.setattr(engines, "_is_cuda_available", lambda: True)
    monkeypatch.setattr(engines, "_load_torch_network", lambda *_: pytest.fail("selected the GPU"))
    for choice in (["--device", "cpu"], ["--set", "train.device=cpu"], ["--engine", "onnx"]):
        assert (
            cli("predict", run, unseen_scans / "letter/100.png", *choice).stderr == f"Using {ONNX_ENGINE}.\n"
        )
    with pytest.raises(fusekit.ConfigError, match='Did you mean "onnx"'):
        fusekit.load(run, engine="onx")


def test_gpu_without_kernels_is_skipped(monkeypatch, capsys):
    from fusekit.models import device

    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nmore")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", raise_kernel_error)
    monkeypatch.setattr(device, "_is_cuda_usable", device._is_cuda_usable.__wrapped__)
    assert device.Hardware.select_device().device.type != "cuda"
    assert "no kernel image" in capsys.readouterr().err
