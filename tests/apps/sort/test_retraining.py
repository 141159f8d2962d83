import json
import shutil
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort.journal import SORT_LOG
from tests.factories import frozen_config, make_scans

pytestmark = pytest.mark.usefixtures("warm_cache")


@pytest.fixture
def first(tmp_path):
    """Train a run on 24 examples, with a non-default `train.l2`."""
    scans = make_scans(tmp_path / "scans", 8)
    return fusekit.train(
        frozen_config(), data=scans, out=tmp_path / "first", overrides={"train.l2": 0.25}
    ).run


def move_document(directory, name, label):
    page = directory / name
    (directory / label).mkdir(exist_ok=True)
    for path in (page, page.with_suffix(".txt")):
        path.rename(directory / label / path.name)
    return f"{directory.name}/{label}/{page.name}"


def sort_and_correct(run, to, first_page):
    """Sort nine pages, move one misfiled and three unsure pages, and return the four record ids."""
    confident_inbox = make_scans(to.parent / f"sure{first_page}", 2, first=first_page)
    unsure_inbox = make_scans(to.parent / f"doubtful{first_page}", 1, first=first_page + 2)
    wrong = fusekit.sort(run.directory, confident_inbox, to, min_confidence=0)[0]
    corrected_ids = {move_document(to, wrong.to, "letter" if wrong.label == "report" else "report")}
    for filing in fusekit.sort(run.directory, unsure_inbox, to, min_confidence=1):
        corrected_ids.add(move_document(to, filing.to, Path(filing.path).parent.name))
    return corrected_ids


def get_held_out(run):
    return {(row["marks"][0], row["split"]) for row in run.split if row["split"] != "train"}


def read_notes(run):
    return " ".join(json.loads((run.directory / "run.json").read_text())["notes"])


def test_retraining_inherits_config_examples_and_splits(first, tmp_path, cli):
    corrected_ids = sort_and_correct(first, tmp_path / "sorted", 20)
    result = cli(
        "train", "--data", tmp_path / "sorted", "--out", tmp_path / "second", "--set", "train.seed=7"
    )
    second = fusekit.Run(tmp_path / "second")
    assert f"Builds on {first.directory}" in result.stdout
    assert "of the 24 labelled before sorting" in result.stdout
    assert (second.table["train"]["l2"], second.table["train"]["seed"]) == (0.25, 7)
    assert len(second.split) == 24 + 9
    assert get_held_out(second) == get_held_out(first)
    assert corrected_ids <= {row["id"] for row in second.split if row["split"] == "train"}
    assert not [name for scored in second.predictions.values() for name in scored["id"] if "sorted" in name]


def test_explicit_config_inherits_examples_but_not_settings(first, tmp_path):
    sort_and_correct(first, tmp_path / "sorted", 20)
    second = fusekit.train(frozen_config(), data=tmp_path / "sorted", out=tmp_path / "second").run
    assert "l2" not in second.table["train"]
    assert len(second.split) == 24 + 9


def test_overwriting_run_repeatedly_duplicates_no_example(first, tmp_path):
    before = get_held_out(first)
    for number, name in enumerate(["monday", "monday", "tuesday"], 1):
        sort_and_correct(first, tmp_path / name, 20 * number)
        run = fusekit.train(data=tmp_path / name, out=first.directory, overwrite=True).run
        assert len({row["marks"][0] for row in run.split}) == len(run.split) == 24 + 9 * number
        assert get_held_out(run) == before
    assert fusekit.train(data=tmp_path / "tuesday", out=first.directory, resume=True).run.split == run.split


def test_unchecked_guesses_are_excluded(first, tmp_path):
    inbox = make_scans(tmp_path / "inbox", 2, first=20)
    fusekit.sort(first.directory, inbox, tmp_path / "sorted", min_confidence=0)
    second = fusekit.train(data=tmp_path / "sorted", out=tmp_path / "second").run
    assert {row["marks"][0] for row in second.split} == {row["marks"][0] for row in first.split}
    assert "the model's own guesses: 6" in read_notes(second)


def test_guess_never_leaks_held_out_page_into_training(first, tmp_path):
    fusekit.sort(first.directory, tmp_path / "scans", tmp_path / "sorted", min_confidence=0)
    second = fusekit.train(data=tmp_path / "sorted", out=tmp_path / "second").run
    assert len(second.split) == 24
    assert get_held_out(second) == get_held_out(first)


def test_corrected_held_out_page_moves_to_train_with_new_label(first, tmp_path):
    row = next(row for row in first.split if row["split"] == "test")
    (tmp_path / "inbox").mkdir()
    for suffix in (".png", ".txt"):
        shutil.copy((tmp_path / "scans" / row["id"]).with_suffix(suffix), tmp_path / "inbox")
    fusekit.sort(first.directory, tmp_path / "inbox", tmp_path / "sorted", min_confidence=1)
    (tmp_path / "sorted" / "unsure").rename(tmp_path / "sorted" / "memo")
    second = fusekit.train(data=tmp_path / "sorted", out=tmp_path / "second").run
    assert [(r["label"], r["split"]) for r in second.split if r["marks"][0] == row["marks"][0]] == [
        ("memo", "train")
    ]


@pytest.mark.parametrize(
    ("lost", "expected_note"),
    [("scans", "that run are missing"), ("first", "is gone"), (None, "names no run")],
)
def test_missing_earlier_examples_yield_no_held_out_split(first, tmp_path, lost, expected_note):
    sort_and_correct(first, tmp_path / "sorted", 20)
    if lost:
        shutil.rmtree(tmp_path / lost)
    else:
        log = tmp_path / "sorted" / SORT_LOG
        entries = [json.loads(line) for line in log.read_text().splitlines()]
        log.write_text("".join(json.dumps({k: e[k] for k in e if k != "run"}) + "\n" for e in entries))
    second = fusekit.train(frozen_config(), data=tmp_path / "sorted", out=tmp_path / "second").run
    assert [row["split"] for row in second.split] == ["train"] * 9
    assert not second.metrics
    assert expected_note in read_notes(second)
    assert "There is no score" in read_notes(second)
