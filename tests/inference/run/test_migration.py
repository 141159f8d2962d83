"""Runs saved by earlier releases. The fixtures are immutable, so every format change needs migrations."""

import json
import shutil
from pathlib import Path

import pytest

import fusekit
from fusekit.inference.run.manifest import RUN_FORMAT
from fusekit.inference.run.migration import MIGRATIONS

VERSION_1 = Path(__file__).parents[2] / "runs/version_1"
VERSION_2 = Path(__file__).parents[2] / "runs/version_2"
VERSION_2_RUNS = ["classification", "multilabel", "regression", "split", "side_tuning", "distilled"]


@pytest.mark.parametrize("name", ["frozen", "side_tuning"])
def test_format_1_run_reproduces_saved_predictions(name):
    predictions = fusekit.load(VERSION_1 / name).predict(VERSION_1 / "inputs.csv")
    expected = json.loads((VERSION_1 / f"{name}.json").read_text())
    assert [prediction.label for prediction in predictions] == [row["label"] for row in expected]
    assert [prediction.probabilities for prediction in predictions] == [
        pytest.approx(row["probabilities"], abs=1e-3) for row in expected
    ]


@pytest.mark.parametrize("name", ["frozen", "side_tuning"])
def test_format_1_run_supports_report_and_compare(name, cli, tmp_path):
    assert cli("report", VERSION_1 / name, "--out", tmp_path / "report.html").exit_code == 0
    assert "invoice" in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert cli("compare", VERSION_1 / name).exit_code == 0


@pytest.mark.parametrize("engine", ["onnx", "torch"])
@pytest.mark.parametrize("name", VERSION_2_RUNS)
def test_format_2_run_reproduces_saved_predictions(name, engine):
    classifier = fusekit.load(VERSION_2 / name, engine=engine)
    predictions = classifier.predict(VERSION_1 / "inputs.csv") if name != "split" else []
    predictions += classifier.split(VERSION_2 / "stack.pdf") if name in ("classification", "split") else []
    for prediction, expected in zip(
        predictions, json.loads((VERSION_2 / f"{name}.json").read_text()), strict=True
    ):
        for key, value in expected.items():
            assert prediction[key] == pytest.approx(value, abs=2e-3), key


@pytest.mark.parametrize("name", VERSION_2_RUNS)
def test_format_2_run_supports_report(name, cli, tmp_path):
    assert cli("report", VERSION_2 / name, "--out", tmp_path / "report.html").exit_code == 0
    assert fusekit.Run(VERSION_2 / name).manifest.metric.title in (tmp_path / "report.html").read_text(
        "utf-8"
    )


def test_newer_format_is_rejected(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "run.json").write_text('{"format": 4}')
    with pytest.raises(fusekit.FusekitError, match=r"format 4.*upgrade"):
        fusekit.load(run)


@pytest.mark.parametrize(
    "name", ["run.json", "config.toml", "weights.safetensors", "graphs.safetensors", "fitted.safetensors"]
)
def test_corrupt_file_is_named_in_error(trained, tmp_path, name):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / name).write_bytes((run / name).read_bytes()[:3])
    with pytest.raises(fusekit.FusekitError, match=f"{name} cannot be read"):
        fusekit.load(run)


def test_every_older_format_has_migrations():
    assert list(MIGRATIONS) == list(range(1, RUN_FORMAT))


@pytest.mark.parametrize("directory", [VERSION_1 / "frozen", VERSION_2 / "classification"])
def test_fitted_state_is_migrated_to_current_format(directory):
    state = fusekit.Run(directory).read_fitted_state()
    assert state["novelty"].keys() == {"subspace", "language_models", "sensitivities"}
    assert state["task"]["labels"] == fusekit.Run(directory).labels
