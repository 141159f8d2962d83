"""`fusekit.fit` returns a working model in memory, and `save` writes the run that `train` would."""

import shutil

import pytest

import fusekit
from fusekit.builtin.encoders.tfidf import Tfidf
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.training.feature_extraction import extract_features
from fusekit.training.fitting import fit_calibrated_head
from fusekit.training.plan import create_plan
from tests.factories import frozen_config, make_scans
from tests.training.test_ridge_solver import make_text_frame


@pytest.mark.parametrize(
    ("optimizer", "solver"), [("auto", "ridge"), ("lbfgs", "lbfgs"), ("adamw", "gradient")]
)
def test_fit_then_save_equals_train(tmp_path, monkeypatch, optimizer, solver):
    monkeypatch.chdir(tmp_path)
    data, unseen = make_text_frame([20] * 3), make_text_frame([5] * 3, seed=1)
    overrides = {"train.optimizer": optimizer, "train.epochs": 3}
    assert create_plan(None, data, overrides).solver.name == solver

    model = fusekit.fit(data=data, overrides=overrides)
    predictions, metrics = model.predict(unseen), model.evaluate(unseen)
    assert (model.labels, metrics["count"]) == (["c0", "c1", "c2"], 15)
    assert not list(tmp_path.iterdir())
    with pytest.raises(fusekit.FusekitError, match="save"):
        print(model.run.directory)

    expected = fusekit.train(data=data, overrides=overrides, out="trained")
    assert (model.metrics, model.threshold) == (expected.metrics, expected.threshold)
    assert predictions == expected.predict(unseen)
    model.save("saved")
    assert (model.run.directory / "report.html").exists()
    for name in (
        "config.toml",
        "weights.safetensors",
        "fitted.safetensors",
        "predictions.json",
        "split.json",
    ):
        assert (tmp_path / "saved" / name).read_bytes() == (tmp_path / "trained" / name).read_bytes()
    assert fusekit.load("saved").evaluate(unseen)["accuracy"] == metrics["accuracy"]


def test_save_replaces_a_run_only_with_overwrite(tmp_path):
    model = fusekit.fit(data=make_text_frame([8] * 2))
    model.save(tmp_path / "run")
    with pytest.raises(fusekit.FusekitError, match="already holds a run"):
        model.save(tmp_path / "run")
    (tmp_path / "run/notes.txt").write_text("kept")
    model.save(tmp_path / "run", overwrite=True)
    model.save(tmp_path / "copy")
    assert (tmp_path / "run/notes.txt").read_text() == "kept"
    assert fusekit.Run(tmp_path / "copy").metrics == fusekit.Run(tmp_path / "run").metrics


def test_fit_runs_no_ocr_on_supplied_text_and_saves_after_the_data_is_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(Tesseract, "read", lambda *_: pytest.fail("OCR ran"))
    data = make_scans(tmp_path / "data", 6)
    model = fusekit.fit(frozen_config(), data=data, overrides={"train.ocr_sample": 4})
    shutil.rmtree(data)
    model.save(tmp_path / "run")
    assert "reason" in model.run.manifest.through_ocr
    assert fusekit.load(tmp_path / "run").labels == model.labels


def test_train_checks_the_destination_before_reading_data(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(fusekit.FusekitError, match="is not a run directory"):
        fusekit.train(data=tmp_path / "missing", out=tmp_path)


def test_calibrated_head_matches_fit_and_leaves_the_plan_unchanged():
    data = make_text_frame([12] * 3, topical=0.6)
    plan, features = extract_features(create_plan(None, data))
    notes, branches = list(plan.notes), list(plan.branches)
    head, model = fit_calibrated_head(plan, features), fusekit.fit(data=data)
    answers = head.scores["test"].compute_answers(head.postprocessor, list(head.model.branches))
    assert [answer["confidence"] for answer in answers] == model.run.predictions["test"]["confidence"]
    assert (head.threshold, plan.notes, plan.branches) == (model.threshold, notes, branches)


def test_pretrained_files_are_downloaded_once_per_encoder(monkeypatch):
    calls = []
    monkeypatch.setattr(Tfidf, "download", lambda encoder: calls.append(encoder))
    assert len(create_plan(None, make_text_frame([8] * 2)).branches) == len(calls) == 1
