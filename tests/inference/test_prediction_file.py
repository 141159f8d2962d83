"""Resuming `predict --out FILE` with `--resume`."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import fusekit
from fusekit.inference.predictor import Predictor
from tests.factories import frozen_config, make_page, make_scans


@pytest.fixture(params=["out.jsonl", "out.csv"])
def out(request, tmp_path, monkeypatch):
    monkeypatch.chdir(make_scans(tmp_path / "data", 2))
    return tmp_path / request.param


@pytest.fixture
def resume(cli, trained, out, monkeypatch):
    """Return a function that runs `predict --resume` and returns the ids of the predicted records."""
    stream, predicted_ids = Predictor.stream_predictions, []

    def record_predicted_ids(self, records, options):
        predicted_ids.extend(record.id for record in records)
        return stream(self, records, options)

    def run_command(*arguments, run=trained, exit_code=0):
        predicted_ids.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Predictor, "stream_predictions", record_predicted_ids)
            result = cli("predict", run, *arguments, "--out", out, "--resume")
        assert result.exit_code == exit_code, result.stderr
        return list(predicted_ids)

    return run_command


def read_rows(out):
    lines = out.read_text(encoding="utf-8-sig").splitlines()
    return list(csv.DictReader(lines) if out.suffix == ".csv" else map(json.loads, lines))


def read_paths(out):
    return sorted(row["path"] for row in read_rows(out))


LETTERS = ["letter/0.png", "letter/1.png"]


@pytest.mark.parametrize("flags", [[], ["--per-page"]])
def test_resume_completes_truncated_file(resume, out, flags):
    for suffix in (".png", ".txt"):
        shutil.copy(f"letter/0{suffix}", f"=cmd{suffix}")
    first, second = (make_page("letter", seed) for seed in (7, 8))
    first[0].save("two.tif", save_all=True, append_images=[second[0]])
    Path("two.txt").write_text(f"{first[1]}\f{second[1]}")
    resume("=cmd.png", "invoice", "two.tif", *flags)
    complete_rows = [(row["path"], row["key"]) for row in read_rows(out)]
    out.write_bytes(out.read_bytes()[:-30])
    assert resume("=cmd.png", "invoice", "two.tif", *flags) == ["two.tif"]
    assert [(row["path"], row["key"]) for row in read_rows(out)] == complete_rows
    assert complete_rows[0][0] == ("'=cmd.png" if out.suffix == ".csv" else "=cmd.png")


def test_resume_recomputes_changed_image_or_text(resume, out):
    resume("letter", "report")
    shutil.copy("invoice/0.png", "letter/0.png")
    shutil.copy("invoice/0.txt", "letter/0.txt")
    Path("report/1.txt").write_text("edited")
    assert resume("letter", "report") == ["letter/0.png", "report/1.png"]
    assert len(read_rows(out)) == 4
    assert {row["path"]: row["label"] for row in read_rows(out)}["letter/0.png"] == "invoice"


def test_equivalent_path_or_rename_adds_no_duplicate_row(resume, out, monkeypatch):
    resume("letter")
    monkeypatch.chdir("..")
    assert resume("data/letter") == []
    assert read_paths(out) == [f"data/{name}" for name in LETTERS]
    Path("data/letter").rename("moved")
    assert resume("moved") == []
    assert read_paths(out) == ["moved/0.png", "moved/1.png"]


def test_identical_files_get_separate_rows_and_unrequested_rows_remain(resume, out):
    resume("letter")
    shutil.copytree("letter", "copy")
    for _ in range(2):
        resume("copy")
        assert read_paths(out) == ["copy/0.png", "copy/1.png", *LETTERS]


def test_different_run_or_options_invalidate_rows(resume, out, tmp_path):
    data = make_scans(tmp_path / "other_run", 4)
    (data / "report").rename(data / "memo")
    other_run = fusekit.train(frozen_config(), data=data, out=tmp_path / "run").run.directory
    resume("letter")
    assert resume("letter", "--min-confidence", 1) == LETTERS
    assert resume("letter", run=other_run) == LETTERS
    assert read_paths(out) == LETTERS and "memo" in out.read_text()
    before = out.read_bytes()
    resume("invoice", exit_code=2)
    assert out.read_bytes() == before


def test_table_rows_are_matched_by_content(resume, out, tmp_path):
    texts = [f'"{make_page(label, seed)[1]}",{label}' for label in ("letter", "report") for seed in range(6)]
    (table := tmp_path / "t.csv").write_text("\n".join(["text,label", *texts]))
    config = {"branches": {"text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf"}}}}
    run = fusekit.train(config, data=table, out=tmp_path / "run").run.directory
    resume(table, run=run)
    table.write_text("\n".join(["text,label", "dear sir this is new,letter", *texts[6:9]]))
    assert resume(table, run=run) == ["t.csv:1"]
    assert read_paths(out) == [f"t.csv:{number}" for number in (1, 2, 3, 4)]


def test_unkeyed_rows_are_recomputed_or_retained(cli, trained, resume, out):
    out.write_text(cli("predict", trained, "letter", "report/0.png", "--format", out.suffix[1:]).stdout)
    assert resume(Path("letter").absolute()) == [str(Path(name).absolute()) for name in LETTERS]
    assert len(read_rows(out)) == 3 and read_rows(out)[0]["label"] == "report"


def test_unrelated_file_is_not_modified(resume, out):
    text = (
        "path,label\nletter/0.png,x\n" if out.suffix == ".csv" else '{"path": "letter/0.png", "label": "x"}\n'
    )
    out.write_text(text)
    resume("letter", exit_code=2)
    assert out.read_text() == text


def test_output_respects_umask_and_is_not_overwritten(cli, trained, out):
    umask = os.umask(0o002)
    try:
        codes = [cli("predict", trained, "letter", "--out", out).exit_code for _ in range(2)]
    finally:
        os.umask(umask)
    assert codes == [0, 2]
    assert out.stat().st_mode & 0o777 == 0o664
