import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fusekit
from fusekit.builtin.ocr.tesseract import Tesseract
from tests.factories import WORDS, frozen_config, make_page

SMALL_MODEL_OVERRIDES = {
    "branches.image.encoder.model": "test_resnet.r160_in1k",
    "branches.image.encoder.size": 64,
    "train.ocr_sample": 0,
}


@pytest.fixture
def frame():
    rows = []
    for index, label in enumerate(WORDS):
        for seed in range(12):
            page, text = make_page(label, seed)
            rows.append(
                {
                    "image": page,
                    "text": text,
                    "price": 10 * index + 1.7 * seed,
                    "shelf": f"s{index}",
                    "label": label,
                }
            )
    rows[0]["image"] = rows[1]["text"] = rows[2]["price"] = None
    return pd.DataFrame(rows)


def get_branch_inputs(classifier):
    return {name: branch.input_spec.inputs for name, branch in classifier.predictor.model.branches.items()}


def test_default_config_uses_all_table_columns_except_leaking_ones(frame, tmp_path):
    classifier = fusekit.train(data=frame, out=tmp_path / "run", overrides=SMALL_MODEL_OVERRIDES)
    assert get_branch_inputs(classifier) == {
        "image": ("image",),
        "siglip": ("image",),
        "text": ("text",),
        "columns": ("price",),
    }
    assert 'The column "shelf" gives the label away alone. It is not used.' in classifier.run.info["notes"]
    loaded = fusekit.load(tmp_path / "run")
    assert [answer.guess for answer in loaded.predict(frame)] == list(frame["label"])
    with pytest.raises(fusekit.FusekitError, match="no column price"):
        loaded.predict(frame.drop(columns="price"))
    assert "also takes price" in loaded.predict(frame["image"][5])[0].error


def test_default_config_trains_a_text_model_on_text_alone(frame, tmp_path):
    classifier = fusekit.train(data=frame[["text", "label"]], out=tmp_path / "run")
    assert get_branch_inputs(classifier) == {"text": ("text",)}
    assert (
        classifier.predict({"text": "dear sir, thank you for writing. Yours sincerely"})[0].guess == "letter"
    )


def test_images_and_bytes_predict_like_their_files(trained, tmp_path):
    page, _ = make_page("report", 99)
    page.save(file := tmp_path / "page.png")
    answers = fusekit.load(trained).predict([file, page, file.read_bytes(), io.BytesIO(file.read_bytes())])
    assert [answer.probabilities for answer in answers] == [
        pytest.approx(answers[0].probabilities, abs=1e-5)
    ] * 4


def test_check_summarises_data_and_lists_missing_resources(cli, scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    Image.new("L", (600, 800), 255).save(data / "letter/back.png")
    shutil.copy(data / "letter/0.png", data / "letter/copy.png")
    (data / "report/junk.png").write_text("junk")
    overrides = {
        "ocr.languages": "xyz",
        "branches.text.encoder": {"kind": "kim_cnn", "vectors": {"path": "gone.bin"}},
    }
    findings = fusekit.check(data=data, overrides=overrides)
    assert {label: counts.total() for label, counts in findings.counts.items()} == {
        "invoice": 20,
        "letter": 21,
        "report": 20,
    }
    assert (findings.blank, list(findings.unreadable)) == (["letter/back.png"], ["report/junk.png"])
    assert "Duplicates counted once: 1" in " ".join(findings.notes)
    assert ["gone.bin" in findings.missing[0], "xyz" in findings.missing[1]] == [True, True]
    assert cli("check", "--data", data).exit_code == 1


def test_scan_table_without_text_column_uses_ocr_and_keeps_splits(tmp_path):
    splits = ["train", "train", "val", "test"]
    rows = [
        {"image": make_page(label, index)[0], "label": label, "split": split}
        for label in WORDS
        for index, split in enumerate(splits)
    ]
    classifier = fusekit.train(frozen_config(), data=pd.DataFrame(rows), out=tmp_path / "run")
    assert classifier.run.info["text_sources"] == {"tesseract": 12}
    assert classifier.predict(pd.DataFrame(rows[:1]))[0].guess == "invoice"
    unseen = pd.DataFrame(
        [row | {"image": make_page(row["label"], 50 + index)[0]} for index, row in enumerate(rows)]
    )
    assert classifier.evaluate(unseen)["count"] == 3


@pytest.mark.parametrize("column", ["text", "price"])
def test_training_rows_are_recognised_after_reordering(frame, tmp_path, column):
    frame = frame[[column, "label"]].dropna()
    frame.to_csv(tmp_path / "data.csv", index=False)
    classifier = fusekit.train(data=tmp_path / "data.csv", out=tmp_path / "run")
    reordered = frame[::-1].assign(**({"batch": "b"} if column == "text" else {}))
    assert classifier.evaluate(reordered)["count"] == classifier.metrics["test"]["count"]


def test_image_columns_allow_missing_values_and_reject_multi_page_files(frame, tmp_path):
    sides = pd.DataFrame(
        {"front": frame["image"], "back": frame["image"].map(lambda image: image and image.reduce(2))}
    )
    classifier = fusekit.train(
        data=sides.assign(label=frame["label"]), out=tmp_path / "run", overrides=SMALL_MODEL_OVERRIDES
    )
    page = frame["image"][5]
    page.save(tmp_path / "two.tif", save_all=True, append_images=[page])
    single_page, multi_page = classifier.predict(
        [{"front": page, "back": None}, {"front": page, "back": tmp_path / "two.tif"}]
    )
    assert single_page.guess == "invoice"
    assert "back has 2 pages" in multi_page.error


def test_single_group_for_all_rows_is_rejected(frame, tmp_path):
    with pytest.raises(fusekit.FusekitError, match="one group"):
        fusekit.train(data=frame[["text", "label"]].assign(group="a"), out=tmp_path / "run")


def test_train_only_records_are_not_cross_validated(tmp_path):
    records = [
        fusekit.Record(f"{label}{index}", {"text": make_page(label, index)[1]}, label, train_only=index > 5)
        for label in WORDS
        for index in range(12)
    ]
    run = fusekit.train(data=fusekit.Dataset(records, {"text": "text"}), out=tmp_path / "run").run
    assert run.metrics["cross_validation"]["count"] == 18


def make_photo_frame(column):
    """Return a table with text in `column`, and smooth colour patches that are independent of the class."""
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "image": Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8)).resize((200, 200)),
            column: make_page(label, seed)[1],
            "label": label,
        }
        for label in WORDS
        for seed in range(12)
    )


@pytest.mark.parametrize("column", ["text", "description"])
def test_photo_table_skips_ocr_and_always_uses_its_text(tmp_path, monkeypatch, column):
    monkeypatch.setattr(Tesseract, "read", lambda *_: pytest.fail("a photo was read"))
    overrides = SMALL_MODEL_OVERRIDES | {"train.ocr_sample": 40, "predict.max_loss": 0.9}
    classifier = fusekit.train(
        data=(frame := make_photo_frame(column)), out=tmp_path / "run", overrides=overrides
    )
    assert get_branch_inputs(classifier)["text"] == (column,)
    assert classifier.run.manifest.through_ocr is None
    assert not any(answer["early_exit"] for answer in classifier.predict(frame))
    assert f"also takes {column}" in classifier.predict(frame["image"][0])[0].error
    row = {column: frame[column][0]}
    blank, missing = classifier.predict(
        [row | {"image": Image.new("L", (64, 64), 255)}, row | {"image": None}]
    )
    assert (blank.label, blank.probabilities) == ("invoice", missing.probabilities)


def test_text_column_beside_scans_is_in_the_first_stage(frame, tmp_path):
    scans = frame[3::2][["image", "text", "label"]].rename(columns={"text": "note"})
    classifier = fusekit.train(data=scans, out=tmp_path / "run", overrides=SMALL_MODEL_OVERRIDES)
    assert (get_branch_inputs(classifier)["text"], get_branch_inputs(classifier)["text_columns"]) == (
        ("text",),
        ("note",),
    )
    assert "text_columns" in classifier.run.manifest.stages[0]


@pytest.mark.parametrize(
    ("labels", "remedy"),
    [
        ([str(199 + 50 * index) for index in range(36)], "task.kind=regression"),
        ([f"{index / 7:.2f} EUR" for index in range(36)], "task.kind=regression"),
        (["a", "b", "a; b"] * 12, "task.kind=multilabel"),
        (["a"] * 36, "two classes or more, and has only a"),
    ],
)
def test_non_class_labels_are_rejected_with_remedy(frame, tmp_path, labels, remedy):
    with pytest.raises(fusekit.FusekitError, match=remedy):
        fusekit.train(data=frame[["text"]].assign(label=labels), out=tmp_path / "run")


@pytest.mark.parametrize("labels", [list(range(18)) * 2, [4010 + 10 * index for index in range(12)] * 3])
def test_class_numbers_and_account_codes_are_accepted_as_classes(frame, tmp_path, labels):
    run = fusekit.train(data=frame[["text"]].assign(label=labels), out=tmp_path / "run").run
    assert set(run.labels) == set(map(str, labels))
