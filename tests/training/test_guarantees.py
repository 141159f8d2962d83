"""Statistical guarantees of a run on unseen documents."""

import shutil

import numpy as np
import pytest

import fusekit
from tests.factories import WORDS, frozen_config, make_page, make_scans

pytestmark = pytest.mark.usefixtures("warm_cache")


def make_unseen_inputs(labels, count):
    pages = (make_page(label, seed) for label in labels for seed in range(1000, 1000 + count))
    return [{"image": image, "text": text} for image, text in pages]


def compute_ood_rate(classifier):
    answers = classifier.predict(make_unseen_inputs(WORDS, 50))
    return np.mean([answer.reason == "unlike anything in training" for answer in answers])


def test_in_distribution_pages_are_rarely_flagged(trained):
    assert compute_ood_rate(fusekit.load(trained)) <= 0.02


def test_false_alarm_rate_matches_the_setting(scans, tmp_path):
    overrides = {"predict.unfamiliar": 0.3}
    classifier = fusekit.train(frozen_config(), data=scans, out=tmp_path / "run", overrides=overrides)
    assert compute_ood_rate(classifier) == pytest.approx(0.3, abs=0.15)


def test_corrections_change_predictions_for_new_documents(tmp_path):
    examples, inbox = make_scans(tmp_path / "examples", 6), tmp_path / "inbox"
    shutil.move(examples / "report", inbox)
    config = frozen_config() | {"train": {"optimizer": "auto", "ocr_sample": 0}}
    first = fusekit.train(config, data=examples, out=tmp_path / "first")
    reports = make_unseen_inputs(["report"], 10)
    before = [answer.guess for answer in first.predict(reports)]
    expected = min(first.labels, key=before.count)

    fusekit.sort(first.run.directory, inbox, tmp_path / "sorted", min_confidence=0)
    (tmp_path / "sorted" / expected).mkdir(exist_ok=True)
    for path in list((tmp_path / "sorted").glob("*/*")):
        path.rename(tmp_path / "sorted" / expected / path.name)
    second = fusekit.train(data=tmp_path / "sorted", out=tmp_path / "second")

    assert [answer.guess for answer in second.predict(reports)] == [expected] * 10
    for label in first.labels:
        assert {answer.guess for answer in second.predict(make_unseen_inputs([label], 5))} == {label}
