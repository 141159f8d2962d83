import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import Ridge as SklearnRidge

import fusekit
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.training import cascade
from fusekit.training.solvers.ridge_regression import RidgeRegression, group_indices
from fusekit.training.unlabelled import load_unlabelled_data
from tests.factories import WORDS, make_page, make_scans

SMALL_MODEL_OVERRIDES = {
    "branches.image.encoder.model": "test_resnet.r160_in1k",
    "branches.image.encoder.size": 64,
    "train.ocr_sample": 0,
}


def make_text_frame(sizes, seed=0, topical=0.2):
    """Return `sizes[i]` rows of class `ci`, in which a `topical` fraction of words is class-specific."""
    rng = np.random.default_rng(seed)
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (7, 120, 7))
    vocabularies = [["".join(word) for word in words] for words in letters]
    rows = []
    for label, size in enumerate(sizes):
        for _ in range(size):
            words = (rng.choice(vocabularies[label if rng.random() < topical else -1]) for _ in range(40))
            rows.append({"text": " ".join(words), "label": f"c{label}"})
    return pd.DataFrame(rows)


def compute_accuracy(classifier, rows):
    return np.mean([answer.guess for answer in classifier.predict(rows)] == rows["label"])


@pytest.mark.parametrize("size", [1, 3, 20])
def test_held_out_predictions_match_refitting_without_the_group(size):
    rng = np.random.default_rng(0)
    rows, targets, weights = (
        rng.normal(size=(60, 8)).astype("f"),
        rng.normal(size=(60, 2)),
        rng.uniform(1, 3, 60),
    )
    groups = group_indices(np.arange(60) // size)
    actual = RidgeRegression(rows, targets, weights).solve(np.full(8, 0.5)).predict_held_out(groups)
    for group in groups:
        rest = np.setdiff1d(np.arange(60), group)
        fit = SklearnRidge(alpha=2, fit_intercept=False).fit(rows[rest], targets[rest], weights[rest])
        np.testing.assert_allclose(actual[group], fit.predict(rows[group]), atol=1e-4)


def test_few_shot_data_is_all_trained_on_and_scored_by_leave_one_out(tmp_path):
    rows = make_text_frame([8] * 3, topical=0)
    classifier = fusekit.train(data=rows, out=tmp_path / "run")
    assert {row["split"] for row in classifier.run.split} == {"train"}
    assert classifier.metrics["test"]["count"] == 24
    # The labels are random, so only training rows can be predicted.
    assert classifier.metrics["test"]["accuracy"] < 0.6 < compute_accuracy(classifier, rows)
    assert "rough" in " ".join(classifier.run.manifest.notes)


def test_class_weights_recover_a_rare_class(tmp_path):
    rows, unseen = make_text_frame([4, 100, 100]), make_text_frame([60] * 3, seed=1)
    rare = unseen[unseen["label"] == "c0"]
    balanced = fusekit.train(data=rows, out=tmp_path / "balanced")
    unweighted = fusekit.train(data=rows, out=tmp_path / "plain", overrides={"task.class_weights": "none"})
    assert compute_accuracy(unweighted, rare) < 0.5 < compute_accuracy(balanced, rare)
    assert compute_accuracy(balanced, unseen) > compute_accuracy(unweighted, unseen)


def test_noise_branch_gets_low_weight_and_keeps_accuracy(tmp_path):
    def add_noise_columns(rows):
        return rows.assign(
            **{f"x{index}": x for index, x in enumerate(np.random.default_rng(0).normal(size=(6, len(rows))))}
        )

    rows, unseen = make_text_frame([40] * 3, topical=0.1), make_text_frame([100] * 3, seed=1, topical=0.1)
    fused = fusekit.train(data=add_noise_columns(rows), out=tmp_path / "fused")
    assert fused.metrics["test"]["branch_weights"]["columns"] < 0.3
    baseline = fusekit.train(data=rows, out=tmp_path / "alone")
    assert compute_accuracy(fused, add_noise_columns(unseen)) > compute_accuracy(baseline, unseen) - 0.03


def test_threshold_fitted_on_forty_samples_rejects_unknown_classes(tmp_path):
    classifier = fusekit.train(data=make_text_frame([10] * 4, topical=0.6), out=tmp_path / "run")
    unseen = make_text_frame([50] * 6, seed=1, topical=0.6)
    answers = classifier.predict(unseen, min_confidence=classifier.threshold)
    is_accepted, is_known = np.array([bool(answer.label) for answer in answers]), unseen["label"] < "c4"
    assert classifier.threshold not in (0.8, 0.95)
    assert is_accepted[~is_known].mean() < 0.1 < 0.75 < is_accepted[is_known].mean()


def test_unlabelled_data_improves_accuracy_and_is_never_scored(tmp_path):
    rows, unseen = make_text_frame([3] * 3), make_text_frame([100] * 3, seed=1)
    pd.concat([make_text_frame([60] * 6, seed=2), rows]).to_csv(
        unlabelled_path := tmp_path / "unlabelled.csv", index=False
    )
    baseline = fusekit.train(data=rows, out=tmp_path / "alone")
    semi_supervised = fusekit.train(data=rows, unlabelled=unlabelled_path, out=tmp_path / "helped")
    assert compute_accuracy(semi_supervised, unseen) > compute_accuracy(baseline, unseen)
    assert (
        semi_supervised.labels,
        semi_supervised.metrics["test"]["count"],
        len(semi_supervised.run.split),
    ) == (
        ["c0", "c1", "c2"],
        9,
        9,
    )
    assert "among the labelled examples already: 9" in " ".join(semi_supervised.run.manifest.notes)


def test_unlabelled_data_is_sampled_evenly_to_limit(tmp_path):
    make_text_frame([11], seed=2).to_csv(unlabelled_path := tmp_path / "unlabelled.csv", index=False)
    config = fusekit.load_config(overrides={"data.unlabelled": [str(unlabelled_path)]})
    full, sample = (load_unlabelled_data(config, max_count).records for max_count in (11, 10))
    assert len({record.id for record in sample}) == 10
    assert (sample[0], sample[-1]) == (full[0], full[-1])


def test_pseudo_labels_do_not_leak_labels_into_held_out_scores(tmp_path):
    make_text_frame([200], seed=2, topical=0).to_csv(
        unlabelled_path := tmp_path / "unlabelled.csv", index=False
    )
    run = fusekit.train(
        data=make_text_frame([15] * 3, topical=0), unlabelled=unlabelled_path, out=tmp_path / "run"
    ).run
    assert run.metrics["test"]["accuracy"] < 0.55


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--classes", "a,b"], "Add --unlabelled"),
        (["--data", ".", "--unlabelled", "gone"], "gone cannot be read"),
        (["--data", ".", "--unlabelled", ".", "--set", "fusion.kind=gated"], "closed-form solver"),
        (["fast", "--classes", "menu,letter", "--unlabelled", "."], "the recommended composition"),
    ],
)
def test_unsupported_unlabelled_and_classes_options_are_rejected(
    cli, scans, tmp_path, monkeypatch, words, message
):
    monkeypatch.chdir(scans)
    result = cli("train", *words, "--out", tmp_path / "run")
    assert (result.exit_code, message in result.stderr) == (2, True)


@pytest.mark.siglip
def test_zero_shot_training_predicts_and_reports_no_metrics(cli, tmp_path):
    colours = {"red": (220, 20, 20), "blue": (20, 20, 220)}
    (unlabelled_path := tmp_path / "unlabelled").mkdir()
    for name, colour in colours.items():
        for seed in range(4):
            shades = np.random.default_rng(seed).integers(-20, 20, (6, 6, 3)) + colour
            Image.fromarray(shades.astype(np.uint8)).resize((99, 99)).save(
                unlabelled_path / f"{name}{seed}.png"
            )
    words = [
        "--classes",
        "red, blue",
        "--unlabelled",
        unlabelled_path,
        "--set",
        "branches.text.enabled=false",
    ]
    result = cli("train", *words, "--out", tmp_path / "run")
    assert "accuracy is unknown" in result.stdout
    answers = (classifier := fusekit.load(tmp_path / "run")).predict(unlabelled_path)
    assert [answer.guess for answer in answers] == ["blue"] * 4 + ["red"] * 4
    assert (classifier.metrics, answers[0]["calibrated"]) == ({}, False)
    assert sum(file.stat().st_size for file in (tmp_path / "run").iterdir()) < 250e6


@pytest.fixture(scope="module")
def cascade_classifier(scans, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory := tmp_path_factory.mktemp("staged")))
        overrides = SMALL_MODEL_OVERRIDES | {"predict.max_loss": 0.02}
        return fusekit.train("fast", data=scans, out=directory / "run", overrides=overrides)


def test_confident_page_exits_at_opening_and_never_at_image_alone(cascade_classifier, tmp_path, monkeypatch):
    heights, read = [], Tesseract.read
    monkeypatch.setattr(Tesseract, "read", lambda self, page: heights.append(page.height) or read(self, page))
    page, text = make_page("invoice", 90)
    [early] = cascade_classifier.predict(page)
    assert list(cascade_classifier.run.manifest.exit_thresholds) == ["image + opening"]
    assert (early.label, early["early_exit"], len(heights)) == ("invoice", True, 1)
    assert heights[0] < 0.4 * page.height
    [full] = cascade_classifier.predict(page, early_exit=False)
    assert (full["early_exit"], sum(heights[1:])) == (False, page.height)
    assert not cascade_classifier.predict({"image": page, "text": text})[0]["early_exit"]


def test_predictions_do_not_depend_on_batch_composition(cascade_classifier, tmp_path):
    pages = sorted(make_scans(tmp_path, 3, texts=False, first=70).glob("*/*.png"))
    baseline = [cascade_classifier.predict(page)[0] for page in pages]
    assert cascade_classifier.predict(pages) == baseline
    assert [answer.guess for answer in baseline] == [label for label in WORDS for _ in range(3)]


def test_most_expensive_redundant_branch_is_dropped_and_not_read(tmp_path, monkeypatch):
    """The layout of these pages determines their class, so the OCR branches are redundant."""
    estimate_cost = cascade.estimate_cost  # The small substitute for SigLIP gets the real one's cost.
    monkeypatch.setattr(
        cascade,
        "estimate_cost",
        lambda branch, reader: 230 if branch.name == "siglip" else estimate_cost(branch, reader),
    )
    run = fusekit.train(
        data=make_scans(tmp_path / "data", 42), out=tmp_path / "run", overrides=SMALL_MODEL_OVERRIDES
    ).run
    monkeypatch.setattr(
        "fusekit.data.ocr.OcrRunner.read_words", lambda *_: pytest.fail("the dropped branch was read")
    )
    assert run.manifest.dropped == ["text", "opening"]
    assert (
        fusekit.load(run.directory).predict(make_page("letter", 99)[0], early_exit=False)[0].guess == "letter"
    )


@pytest.mark.parametrize(
    ("overrides", "branches"),
    [
        ({"branches.image.enabled": False}, {"text", "opening"}),
        ({"branches.text.enabled": False}, {"image", "siglip"}),
        (
            {"fusion": {"kind": "alpha_sum", "alphas": {"image": 0.5, "text": 0.5, "columns": 0}}},
            {"image", "text"},
        ),
    ],
)
def test_opening_branch_follows_the_text_branch(scans, tmp_path, overrides, branches):
    fusekit.train(
        {"extends": "recommended"},
        data=scans,
        out=tmp_path / "run",
        overrides=SMALL_MODEL_OVERRIDES | overrides,
    )
    assert set(fusekit.load(tmp_path / "run", engine="torch").predictor.model.branches) == branches


def test_regression_is_robust_to_one_outlier_label(tmp_path):
    rows = make_text_frame([40] * 3, topical=0.6)
    rows["label"] = rows["label"].str[1].astype(float) - 1 + np.random.default_rng(0).normal(0, 0.1, 120)
    with_outlier = rows.assign(label=rows["label"].mask(rows.index == 0, -1e6))
    overrides = {"task.kind": "regression", "task.transform": "none"}
    answers = fusekit.train(data=with_outlier, out=tmp_path / "run", overrides=overrides).predict(rows)
    assert np.median(np.abs([answer.value for answer in answers] - rows["label"])) < 0.3


def test_empty_opening_does_not_allow_early_exit(cascade_classifier):
    assert not cascade_classifier.predict(make_page("report", 90)[0])[0]["early_exit"]
