import hashlib
import json
import os
import shutil
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort.journal import Journal
from fusekit.apps.sort.label_store import LabelStore
from fusekit.apps.sort.naming import FileNameAllocator, assign_class_directories
from fusekit.apps.sort.store import lock_directory
from tests.apps.sort.directories import read_tree, record_snapshots, replay_snapshots, write_scan
from tests.factories import WORDS


def read_log(directory):
    return [json.loads(line) for line in (directory / fusekit.SORT_LOG).read_text().splitlines()]


def prefix_class_directories(files):
    return {f"{Path(name).stem}/{name}": content for name, content in files.items()}


def test_documents_are_copied_with_sidecars_and_logged(classifier, inbox, out):
    before = read_tree(inbox)
    os.utime(inbox / "letter.png", (1e9, 1e9))
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    assert read_tree(inbox) == before
    assert read_tree(out) == prefix_class_directories(before)
    assert (out / "letter/letter.png").stat().st_mtime == 1e9
    assert len(read_log(out)) == 3
    assert {
        "from": str(inbox / "letter.png"),
        "to": "letter/letter.png",
        "folder": "letter",
        "sha256": hashlib.sha256(before["letter.png"]).hexdigest(),
        "label": "letter",
        "reason": None,
        "run": str(classifier.run.directory.resolve()),
    }.items() <= read_log(out)[1].items()


def test_min_confidence_defaults_to_run_threshold(classifier, inbox, out, monkeypatch):
    monkeypatch.setattr(classifier.run.manifest, "threshold", 1.0)
    fusekit.sort(classifier, inbox, out)
    assert {(e["folder"], e["label"], e["reason"]) for e in read_log(out)} == {
        ("unsure", None, "confidence below 1")
    }
    assert [entry.guess for entry in fusekit.read_sort_log(out)] == list(WORDS)


def test_dry_run_writes_nothing_and_matches_real_run(classifier, inbox, out):
    write_scan(inbox / "more/letter.png", "letter", 1)
    before = read_tree(inbox)
    dry_run_filings = fusekit.sort(classifier, inbox, out, move=True, dry_run=True)
    assert not out.exists() and read_tree(inbox) == before
    assert dry_run_filings == fusekit.sort(classifier, inbox, out, move=True)


@pytest.mark.parametrize("move", [False, True])
def test_crash_at_any_step_loses_and_duplicates_no_file(classifier, tmp_path, move):
    root = tmp_path / "live"
    for label in ("invoice", "letter"):
        write_scan(root / "inbox" / f"{label}.png", label)
    inbox, out, expected = root / "inbox", root / "out", prefix_class_directories(read_tree(root / "inbox"))
    with record_snapshots(root) as snapshots:
        fusekit.sort(classifier, inbox, out, move=move, min_confidence=0)
    assert len(snapshots) >= 8
    for _ in replay_snapshots(root, snapshots):
        assert read_tree(out).items() <= expected.items()
        for name in read_tree(out):
            assert any(name in (entry["to"], entry["text"]) for entry in read_log(out))
        fusekit.sort(classifier, inbox, out, move=move, min_confidence=0)
        assert read_tree(out) == expected
        assert len(read_log(out)) == 2
        assert len(read_tree(inbox)) == (0 if move else 4)
        assert not list(out.glob("*draft"))


def test_truncated_log_line_does_not_corrupt_next_line(classifier, inbox, out):
    out.mkdir()
    (out / fusekit.SORT_LOG).write_text('{"from": "/in')
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    lines = (out / fusekit.SORT_LOG).read_text().splitlines()
    assert [json.loads(line)["label"] for line in lines] == list(WORDS)


@pytest.mark.parametrize("move", [False, True])
def test_corrected_file_is_not_filed_again(classifier, inbox, out, move):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    (out / "letter/letter.png").rename(out / "report/renamed.png")
    corrected = read_tree(out)
    filings = fusekit.sort(classifier, inbox, out, move=move, min_confidence=0)
    assert read_tree(out) == corrected
    assert (filings[1].to, filings[1].earlier) == ("report/renamed.png", True)
    assert len(read_tree(inbox)) == (0 if move else 6)


def test_move_never_removes_only_copy(classifier, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    shutil.rmtree(out / "letter")
    (out / "invoice/invoice.png").write_bytes(b"edited")
    (inbox / "report.txt").write_text("typed in since")
    before = read_tree(inbox)
    filings = fusekit.sort(classifier, inbox, out, move=True, min_confidence=0)
    assert {*before.values(), b"edited"} <= {*read_tree(out).values(), *read_tree(inbox).values()}
    assert set(read_tree(inbox)) == {"report.png", "report.txt"}
    assert ["another text" in filing.error for filing in filings if filing.error] == [True]


def test_file_modified_during_inference_remains_in_inbox(classifier, inbox, out, monkeypatch):
    write_scan(inbox / "z.png", "letter", 1)

    stream = classifier.stream

    def stream_and_overwrite(records, **options):
        for prediction in stream(records, **options):
            if prediction.path.endswith("z.png"):
                (inbox / "z.png").write_bytes(b"rescanned")
            yield prediction

    monkeypatch.setattr(classifier, "stream", stream_and_overwrite)
    assert "changed" in fusekit.sort(classifier, inbox, out, move=True)[-1].error
    assert set(read_tree(inbox)) == {"z.png", "z.txt"}
    assert not list(out.rglob("z.*"))


def test_colliding_names_retain_their_sidecars(classifier, tmp_path, out):
    inbox = tmp_path / "inbox"
    names = [("a/scan.png", None), ("b/scan.png", None), ("c/SCAN.bmp", None), ("d/scan.png", "scan.png.txt")]
    for seed, (name, text_name) in enumerate(names):
        write_scan(inbox / name, "letter", seed, text_name)
    (out / "letter").mkdir(parents=True)
    (out / "letter/scan.txt").write_text("someone's own")

    def read_pairs(directory):
        return {(r.inputs["image"].read(), r.inputs["text"].read()) for r in classifier.records(directory)}

    expected = read_pairs(inbox)
    fusekit.sort(classifier, inbox, out, move=True, min_confidence=0)
    assert len(expected) == 4 and read_pairs(out) == expected
    assert (out / "letter/scan.txt").read_text() == "someone's own"


def test_allocated_sidecar_name_pairs_with_no_other_scan():
    names = FileNameAllocator(["a.png", "b.txt", "c.png.txt"])
    assert names.allocate("a.jpg", "a.txt") == ("a-2.jpg", "a-2.txt")
    assert names.allocate("a.tif", "a.tif.txt") == ("a.tif", "a.tif.txt")
    assert names.allocate("a.txt", None) == ("a-3.txt", None)
    assert names.allocate("B.png", None) == ("B-2.png", None)
    assert names.allocate("c.png", None) == ("c-2.png", None)


def test_output_directory_may_be_nested_in_inbox(classifier, inbox):
    expected = prefix_class_directories(read_tree(inbox))
    for move in (False, True, True):
        fusekit.sort(classifier, inbox, inbox / "sorted", move=move, min_confidence=0)
        assert read_tree(inbox / "sorted") == expected
    with pytest.raises(fusekit.FusekitError, match="another directory"):
        fusekit.sort(classifier, inbox, inbox)


def test_unsure_directory_can_be_sorted_again(classifier, inbox, out):
    expected = prefix_class_directories(read_tree(inbox))
    fusekit.sort(classifier, inbox, out, min_confidence=1)
    unsure = read_tree(out)
    fusekit.sort(classifier, out / "unsure", out, move=True, min_confidence=1)
    assert read_tree(out) == unsure
    fusekit.sort(classifier, out / "unsure", out, move=True, min_confidence=0)
    assert read_tree(out) == expected


@pytest.mark.parametrize(
    "labels",
    [
        ["../x", "/etc/x", ".."],
        ["unsure", "train", "CON"],
        ["Memo", "memo", "é" * 300],
        ["a/b", "a_b", "~$x"],
    ],
)
def test_unsafe_label_is_sanitized_and_round_trips(classifier, inbox, out, tmp_path, monkeypatch, labels):
    monkeypatch.setattr(classifier.run.manifest, "labels", labels)
    monkeypatch.setattr(classifier.task, "outputs", labels)
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    assert sorted(tmp_path.iterdir()) == [inbox, out]
    directories = {Path(name).parent.as_posix().lower() for name in read_tree(out)}
    assert len(directories - {"unsure", "con"}) == 3
    records = fusekit.create("sources", "folder", path=out).load().records
    assert {Path(record.id).stem: record.label for record in records} == dict(zip(WORDS, labels, strict=True))


def test_class_directory_assignment_is_stable_across_sorts():
    assert assign_class_directories(["a_b", "a/b"], {"a_b": "a/b"}, ["a_b"]) == {"a/b": "a_b", "a_b": "a_b-2"}
    assert assign_class_directories(["memo"], {}, ["Memo"]) == {"memo": "Memo"}
    assert assign_class_directories(["memo"], {"../up": "memo"}, []) == {"memo": "memo"}


def test_concurrent_sort_into_same_directory_is_rejected(classifier, inbox, out):
    with lock_directory(out), pytest.raises(fusekit.FusekitError, match="another process"):
        fusekit.sort(classifier, inbox, out)


def test_unreadable_file_remains_in_inbox_and_is_reported(cli, trained, inbox, out):
    (inbox / "broken.png").write_bytes(b"not a picture")
    result = cli("sort", trained, inbox, "--to", out, "--move")
    assert result.exit_code == 1
    assert "broken.png" in result.stderr and "Moved 3" in result.stderr
    assert len(result.stdout.splitlines()) == 3
    assert list(read_tree(inbox)) == ["broken.png"]


def test_copy_preserves_mode_and_owner(classifier, inbox, out):
    (inbox / "letter.png").chmod(0o640)
    if os.geteuid() == 0:
        os.chown(inbox / "letter.png", 1234, 5678)
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    before, after = (inbox / "letter.png").stat(), (out / "letter/letter.png").stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


@pytest.mark.parametrize("move", [False, True])
def test_link_target_is_filed_once_and_never_removed(classifier, tmp_path, out, move):
    inbox, archive = tmp_path / "inbox", tmp_path / "archive"
    write_scan(archive / "letter.png", "letter")
    inbox.mkdir()
    (inbox / "shortcut").symlink_to("../archive")
    (inbox / "twin").symlink_to(archive)
    (inbox / "z.png").symlink_to(archive / "letter.png")
    before = read_tree(archive)
    for name in ("renamed", "again"):
        filings = fusekit.sort(classifier, inbox, out, move=move, min_confidence=0)
        assert not any(filing.error for filing in filings)
        assert read_tree(archive) == before
        assert sorted(read_tree(out).values()) == sorted(before.values())
        for link in list(inbox.iterdir()):
            link.unlink()
        (inbox / name).symlink_to(archive)


@pytest.mark.parametrize("move", [False, True])
def test_links_to_same_file_are_filed_as_one_document(classifier, inbox, out, move):
    expected = prefix_class_directories(read_tree(inbox))
    (inbox / "sub").mkdir()
    for name in ("report.png", "report.txt"):
        (inbox / name).rename(inbox / "sub" / name)
    (inbox / "a-folder").symlink_to("sub")
    (inbox / "a-link.png").symlink_to("letter.png")
    (inbox / "a-link.txt").symlink_to("letter.txt")
    os.link(inbox / "invoice.png", inbox / "second.png")
    for _ in range(2):
        filings = fusekit.sort(classifier, inbox, out, move=move, min_confidence=0)
        assert not any(filing.error for filing in filings)
        assert read_tree(out) == expected
    assert not move or sorted(path.name for path in inbox.rglob("*")) == ["a-folder", "sub"]


RECYCLE_BIN_NAMES = [
    "#recycle",
    "#snapshot",
    "@Recycle",
    "@Recently-Snapshot",
    "~snapshot",
    "System Volume Information",
]


def test_recycle_bins_are_neither_sorted_nor_classes(classifier, tmp_path, out):
    share, classes = tmp_path / "share", ["#1 priority", "@home", "recycled", "trash"]
    for seed, name in enumerate([*RECYCLE_BIN_NAMES, *classes]):
        write_scan(share / name / "scan.png", "letter", seed)
    assert [
        record.label for record in fusekit.create("sources", "folder", path=share).load().records
    ] == classes
    fusekit.sort(classifier, share, out, move=True)
    assert {Path(name).parent.name for name in read_tree(share)} == set(RECYCLE_BIN_NAMES)
    assert assign_class_directories(["#recycle", "@home"], {}, []) == {
        "#recycle": "_#recycle",
        "@home": "@home",
    }


def test_copy_in_recycle_bin_does_not_count_as_filed(classifier, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    (out / "letter").rename(out / "#recycle")
    fusekit.sort(classifier, inbox, out, move=True, min_confidence=0)
    assert set(read_tree(out / "letter")) == {"letter.png", "letter.txt"}


def test_concurrently_committed_file_is_not_duplicated(classifier, inbox, out):
    """The sort starts between the review's commit record and its moves."""
    label_store, append = LabelStore(out, inbox), Journal.append_lines
    sort_thread = threading.Thread(
        target=fusekit.sort, args=(classifier, inbox, out), kwargs={"min_confidence": 0}
    )

    def append_and_wait(journal, *lines):
        append(journal, *lines)
        if sort_thread.ident is None:
            sort_thread.start()
            sort_thread.join(0.5)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append_lines", append_and_wait)
        label_store.assign_labels({inbox / "letter.png": "memo"})
    sort_thread.join()
    assert sorted(read_tree(out).values()) == sorted(read_tree(inbox).values())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize(
    "stem", ["n" * 251, os.fsdecode(b"M\xe4rz"), 'a\n"b" %s'], ids=["long", "bytes", "marks"]
)
def test_unusual_file_name_is_filed_once(classifier, tmp_path, out, stem):
    write_scan(tmp_path / "inbox" / f"{stem}.png", "letter")
    expected = {f"letter/{name}": content for name, content in read_tree(tmp_path / "inbox").items()}
    for move in (False, True):
        [filing] = fusekit.sort(classifier, tmp_path / "inbox", out, min_confidence=0, move=move)
        assert not filing.error
    assert read_tree(out) == expected


def test_legacy_log_without_sizes_matches_renamed_file(classifier, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    keys = ["from", "name", "to", "text", "folder", "sha256", "label", "confidence", "reason"]
    lines = [json.dumps({key: line[key] for key in keys}) + "\n" for line in read_log(out)]
    (out / fusekit.SORT_LOG).write_text("".join(lines))
    (out / "letter/letter.png").rename(out / "letter/mine.png")
    assert all(filing.earlier for filing in fusekit.sort(classifier, inbox, out))
    LabelStore(out, inbox).assign_labels({inbox / "letter.png": "memo"})
    assert len(list(out.glob("*/*.png"))) == 3


def test_journal_uses_under_2000_bytes_per_entry(classifier, inbox, out):
    fusekit.sort(classifier, inbox, out)
    line = read_log(out)[0]
    unique_keys = ["from", "name", "to", "text", "sha256"]
    lines = [line | {key: f"{line[key]}{n}" for key in unique_keys} | {"size": n} for n in range(500)]
    (out / fusekit.SORT_LOG).write_text("".join(json.dumps(line) + "\n" for line in lines))
    tracemalloc.start()
    journal = Journal(out)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes / len(journal.entries) < 2000
