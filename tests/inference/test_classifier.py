import json
import os
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import fusekit
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.inference.segmentation.boundary_model import BoundaryModel
from tests.factories import frozen_config, make_page, make_scans, side_tuning_config

BLANK = Image.new("L", (420, 480), 255)


def write_tiff(path, *pages):
    images = [BLANK if page is None else make_page(page, 50 + index)[0] for index, page in enumerate(pages)]
    images[0].save(path, save_all=True, append_images=images[1:])
    return path


@pytest.fixture(scope="module")
def classifier(trained):
    return fusekit.load(trained)


@pytest.fixture
def ocr_calls(monkeypatch):
    calls, read = [], Tesseract.read
    monkeypatch.setattr(Tesseract, "read", lambda self, page: calls.append(page) or read(self, page))
    return calls


def test_moved_run_reproduces_predictions_offline_with_empty_cache(scans, tmp_path):
    config = side_tuning_config()
    config["branches"]["base"]["encoder"]["statistics"] = "data"
    config["data"] = {"train": 36, "val": 12}
    saved = fusekit.train(config, data=scans, out=tmp_path / "run").run.predictions["test"]
    moved = shutil.move(tmp_path / "run", tmp_path / "elsewhere")
    offline_environment = {
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(tmp_path / "hub"),
        "FUSEKIT_CACHE_DIR": str(tmp_path / "cache"),
    }
    command = [sys.executable, "-m", "fusekit", "predict", moved, *saved["id"], "--format", "jsonl"]
    process = subprocess.run(
        command, cwd=scans, env=os.environ | offline_environment, capture_output=True, text=True
    )
    predictions = [json.loads(line) for line in process.stdout.splitlines()]
    assert (process.returncode, process.stderr) == (0, "Using ONNX Runtime on cpu.\n")
    assert [prediction["path"] for prediction in predictions] == saved["id"]
    np.testing.assert_allclose(
        [list(row["probabilities"].values()) for row in predictions], saved["probabilities"], atol=1e-4
    )
    assert not (tmp_path / "cache").exists()


def test_run_directory_contains_no_page_text(trained, scans):
    line = (scans / "letter/0.txt").read_text().splitlines()[0].encode()
    assert not any(line in file.read_bytes() for file in trained.iterdir())


def test_unreadable_file_does_not_abort_other_predictions(cli, trained, scans, tmp_path):
    (tmp_path / "junk.png").write_text("junk")
    paths = [tmp_path / "junk.png", tmp_path / "missing.png", scans / "letter/0.png", scans / "letter/0.txt"]
    result = cli("predict", trained, *paths, "--format", "jsonl")
    junk, missing, valid = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 1
    assert (set(junk), missing["error"], valid["label"]) == (
        {"path", "error"},
        "no such file or folder",
        "letter",
    )


def test_blank_pages_are_skipped_and_blank_file_abstains(classifier, tmp_path):
    files = (
        write_tiff(tmp_path / "a.tif", "letter", None),
        write_tiff(tmp_path / "b.tif", "letter"),
        write_tiff(tmp_path / "c.tif", None),
    )
    duplex, single, blank = classifier.predict(files)
    assert duplex.probabilities == pytest.approx(single.probabilities)
    assert (duplex["pages"], duplex["pages_read"]) == (2, 1)
    assert (blank.label, blank.reason) == (None, "blank page")


def test_multi_document_file_abstains_with_page_ranges(classifier, tmp_path):
    file = write_tiff(tmp_path / "a.tif", "letter", "letter", None, "invoice")
    [file_prediction] = classifier.predict(file)
    assert (file_prediction.label, file_prediction.reason) == (
        None,
        "several documents in one file: pages 1-2 letter; page 4 invoice",
    )
    pages = classifier.predict(file, per_page=True)
    assert [(page["page"], page.guess if page.reason != "blank page" else None) for page in pages] == [
        (1, "letter"),
        (2, "letter"),
        (3, None),
        (4, "invoice"),
    ]


def test_uncertain_boundary_abstains_in_predict_and_split(trained):
    classifier, letter = fusekit.load(trained), make_page("letter", 50)[1]
    boundaries = classifier.predictor.postprocessor.boundary_model = BoundaryModel(
        {}, [], np.zeros(1), np.zeros(0), 0.5
    )
    pages = {"image": None, "text": f"{letter}\f{letter}"}
    boundaries.weights[-1] = 1.0
    [part], [prediction] = classifier.split(pages), classifier.predict(pages)
    assert (part.label, part.doubtful_pages) == (None, [2])
    assert (prediction.label, prediction.reason) == (
        None,
        "may be several documents: one could start at page 2",
    )
    boundaries.weights[-1] = -3.0
    assert classifier.predict(pages)[0].label == "letter"


def test_max_pages_limits_pages_read(trained, tmp_path, ocr_calls):
    [prediction] = fusekit.load(trained, overrides={"documents.max_pages": 2}).predict(
        write_tiff(tmp_path / "a.tif", *["report"] * 5)
    )
    assert (prediction.label, prediction["pages"], prediction["pages_read"], len(ocr_calls)) == (
        "report",
        5,
        2,
        2,
    )


def test_long_file_is_sampled_uniformly(trained, tmp_path):
    classifier = fusekit.load(trained, overrides={"documents.max_pages": 4})
    [prediction] = classifier.predict(write_tiff(tmp_path / "a.tif", *["letter"] * 4, *["report"] * 6))
    assert prediction.reason == "several documents in one file: pages 1-4 letter; pages 7-10 report"
    assert (prediction["pages"], prediction["pages_read"]) == (10, 4)


@pytest.mark.parametrize(
    ("extra_page_count", "reason"),
    [
        (36, "several documents in one file: page 1 letter; page 2 invoice; pages 3-38 letter"),
        (100, "too long to read whole: 16 of 102 pages were read"),
    ],
)
def test_long_file_with_embedded_document_abstains(classifier, extra_page_count, reason):
    letter, invoice = make_page("letter", 50)[1], make_page("invoice", 50)[1]
    [prediction] = classifier.predict(
        {"image": None, "text": "\f".join([letter, invoice, *[letter] * extra_page_count])}
    )
    assert (prediction.label, prediction.reason) == (None, reason)


def test_skipped_ocr_placeholder_is_not_used_as_text(tmp_path):
    write_tiff(tmp_path / "a.tif", "letter", "letter", "report")
    (tmp_path / "a.txt").write_text("[OCR skipped on page(s) 1-2]\fthird")
    first, second, third = fusekit.read(tmp_path / "a.tif")
    assert (first["source"], second["source"], third["text"]) == ("tesseract", "tesseract", "third")


def test_supplied_text_is_split_at_form_feeds_and_skips_ocr(tmp_path, ocr_calls):
    write_tiff(tmp_path / "a.tif", "letter", "report")
    (tmp_path / "a.txt").write_text("ﬁrst\fsecond\f", encoding="utf-8")
    assert [page["text"] for page in fusekit.read(tmp_path / "a.tif")] == ["first", "second"]
    assert not ocr_calls


def test_read_command_prints_page_text_and_errors(cli, tmp_path):
    page, text = make_page("invoice", 1)
    page.save(tmp_path / "a.png")
    (tmp_path / "b.pdf").write_text("junk")
    result = cli("read", tmp_path, "--format", "jsonl")
    valid, invalid = map(json.loads, result.stdout.splitlines())
    assert (result.exit_code, valid["page"], valid["text"].split()[-16:], set(invalid)) == (
        1,
        1,
        text.split(),
        {"path", "error"},
    )


def test_edited_file_invalidates_cache_entries(trained, tmp_path):
    classifier_with_cache, guesses = fusekit.load(trained, cache=True), []
    for label in ("letter", "report"):
        make_page(label, 70)[0].save(tmp_path / "page.bmp")
        os.utime(tmp_path / "page.bmp", (0, 0))
        guesses.append(classifier_with_cache.predict(tmp_path / "page.bmp")[0].guess)
    assert guesses == ["letter", "report"]


def test_photo_is_out_of_distribution(classifier):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)).resize(
        (300, 300)
    )
    assert classifier.predict(photo)[0].reason == "unlike anything in training"


def test_prediction_below_min_confidence_abstains(classifier, scans):
    [prediction] = classifier.predict(scans / "letter/0.png", min_confidence=1)
    assert (prediction.label, prediction.guess, prediction.reason) == (None, "letter", "confidence below 1")


def test_early_exit_skips_ocr_but_requires_text(scans, tmp_path, ocr_calls):
    early_exit_overrides = {"predict.early_exit": True, "predict.max_loss": 0.15}
    assert not fusekit.train(
        frozen_config(), data=scans, out=tmp_path / "a", overrides=early_exit_overrides
    ).run.manifest.stages
    opening = {"input": "text.opening", "frozen": True, "encoder": {"kind": "tfidf", "width": 16}}
    overrides = early_exit_overrides | {"branches.opening": opening, "train.optimizer": "auto"}
    classifier = fusekit.train(frozen_config(), data=scans, out=tmp_path / "b", overrides=overrides)
    raw = make_scans(tmp_path / "raw", 2, texts=False, first=40)
    early = classifier.predict(raw)
    skipped = sum(prediction["early_exit"] for prediction in early)
    assert (skipped > 0, len(ocr_calls)) == (True, 12 - skipped)
    assert [prediction.guess for prediction in classifier.predict(raw, early_exit=False)] == [
        prediction.guess for prediction in early
    ]
    assert len(ocr_calls) == 24 - skipped
    assert classifier.evaluate(raw)["early_exit"]["skipped"] == skipped / 6


def test_evaluate_excludes_training_data_and_counts_unknown_labels_as_errors(cli, trained, scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    for file in list(data.glob("letter/*")):
        file.rename(file.with_stem(f"renamed{file.stem}"))
    scores = json.loads(cli("evaluate", trained, "--data", data, "--json").stdout)
    assert scores["left_out"]["learned"] == 51
    assert scores["confusion"] == fusekit.Run(trained).metrics["test"]["confusion"]
    shutil.move(make_scans(tmp_path / "extra", 1, first=90) / "letter", data / "memo")
    scores = fusekit.load(trained).evaluate(data)
    assert (scores["count"], scores["accuracy"], scores["per_class"]["memo"]["accuracy"]) == (10, 0.9, 0)


@pytest.mark.skipif(fusekit.cores() < 2, reason="needs two cores")
@pytest.mark.parametrize("pages_per_file", [1, 2])
def test_pages_run_through_ocr_concurrently(classifier, tmp_path, monkeypatch, pages_per_file):
    barrier = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(
        Tesseract, "read", lambda self, page: [fusekit.Word(str(barrier.wait()), (0, 0, 1, 1))]
    )
    files = [
        write_tiff(tmp_path / f"{index}.tif", *["letter"] * pages_per_file)
        for index in range(2 // pages_per_file)
    ]
    assert [prediction.error for prediction in classifier.predict(files)] == [None] * len(files)
