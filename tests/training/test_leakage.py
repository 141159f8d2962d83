import numpy as np
import pytest

import fusekit
from fusekit import Dataset, Record
from fusekit.data.deduplication.duplicates import Sample
from fusekit.training.leakage import find_leaking_columns

CLASSES = ["Tax form", "spam", "not spam"] * 20
GENRES = ["Comedy; Drama", "Drama", "Crime; Comedy", "Crime"] * 15
PRICES = np.random.default_rng(0).lognormal(6, 1, 60).round(2)


def is_leaking(cells, labels):
    records = [Record("", {"c": str(cell)}, str(label)) for cell, label in zip(cells, labels, strict=True)]
    samples = [Sample(record, "", ()) for record in records]
    return find_leaking_columns(samples, Dataset(records, {"c": "text"}, is_table=True)) == ["c"]


@pytest.mark.parametrize("labels", [CLASSES, GENRES, PRICES, [1, 2, 3] * 20, ["請求書", "手紙"] * 30])
def test_label_within_text_is_detected(labels):
    assert is_leaking(
        [f"filed as {label} by clerk {100 + index}" for index, label in enumerate(labels)], labels
    )


def test_label_is_detected_with_different_spelling_and_empty_cells():
    cells = [
        f"box{index}/{label.upper().replace(' ', '_')}S" if index % 2 else ""
        for index, label in enumerate(CLASSES)
    ]
    assert is_leaking(cells, CLASSES)


@pytest.mark.parametrize("labels", [CLASSES, GENRES, PRICES])
def test_text_that_often_mentions_its_label_is_not_a_leak(labels):
    assert not is_leaking(
        [f"item {index}: {label if index % 5 else 'fine'}" for index, label in enumerate(labels)], labels
    )


def test_text_mentioning_all_classes_or_only_the_largest_is_not_a_leak():
    assert not is_leaking([f"{index}: tax form, spam or not spam?" for index in range(60)], CLASSES)
    assert not is_leaking([f"invoice {index}" for index in range(60)], ["invoice"] * 57 + ["memo"] * 3)


@pytest.mark.parametrize(
    "cells", [[f"${price:,.2f}" for price in PRICES], PRICES.round(), (PRICES * 1.19).round(2)]
)
def test_copy_of_numeric_label_is_detected(cells):
    assert is_leaking(cells, PRICES)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cells", [PRICES * np.random.default_rng(1).normal(1, 0.02, 60), [0] * 60, [7] * 60])
def test_correlated_or_constant_column_is_not_a_copy(cells):
    assert not is_leaking(cells, PRICES)


def test_saved_run_contains_no_cell_of_an_excluded_column_or_row(tmp_path, capsys):
    rows = [
        f"{index},{index * index % 7},/home/secret{index}/cv.doc,"
        f"{'found' if index else 'secret'}.txt,{'ab'[index % 2]}"
        for index in range(24)
    ]
    (tmp_path / "found.txt").write_text("")
    (tmp_path / "t.csv").write_text("\n".join(["id,size,source,text,label", *rows]))
    config = {
        "branches": {"size": {"input": "size", "frozen": True, "encoder": {"kind": "tabular"}}},
        "data": {"skip_unreadable": True},
        "train": {"optimizer": "auto"},
    }
    run = fusekit.train(config, data=tmp_path / "t.csv", out=tmp_path / "run").run
    assert list(run.info["skipped"]) == ["0"]
    assert "secret.txt" in capsys.readouterr().err
    assert not [path.name for path in run.directory.glob("*.*") if b"secret" in path.read_bytes()]
