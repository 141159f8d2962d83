"""Sorting while a scanner is still writing."""

import errno
import io
import os
import shutil
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort import open_files
from fusekit.apps.sort.growth import is_continuation
from fusekit.apps.sort.inbox import MOVED_DIRECTORY
from tests.apps.sort.directories import read_tree
from tests.factories import make_page


@pytest.fixture
def sort(classifier, tmp_path):
    return lambda **options: fusekit.sort(
        classifier, tmp_path / "inbox", tmp_path / "out", min_confidence=0, **options
    )


@pytest.fixture
def scan(tmp_path):
    """Write a single-page TIFF and its sidecar to the inbox."""
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/scan.tif").write_bytes(make_tiff(1))
    (tmp_path / "inbox/scan.txt").write_text(make_page("letter", 0)[1])
    return tmp_path / "inbox/scan.tif"


@pytest.fixture
def undetected_writers(monkeypatch):
    """Simulate a remote file system, whose writers cannot be detected."""
    monkeypatch.setattr(open_files, "REMOTE_FILE_SYSTEMS", ("",))
    monkeypatch.setattr(open_files, "_list_files_open_for_writing", set)


@pytest.fixture
def cross_device(monkeypatch, tmp_path):
    replace = os.replace

    def replace_within_device(source, target):
        if Path(source).is_relative_to(tmp_path / "inbox") != Path(target).is_relative_to(tmp_path / "inbox"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_within_device)


def make_tiff(pages):
    first, *rest = (make_page("letter", seed)[0] for seed in range(pages))
    first.save(stream := io.BytesIO(), "TIFF", save_all=True, append_images=rest)
    return stream.getvalue()


def read_filed_files(tmp_path, suffix=".tif"):
    return [content for name, content in read_tree(tmp_path / "out").items() if name.endswith(suffix)]


@pytest.mark.parametrize("leases", [True, False])
@pytest.mark.parametrize(("move", "open_name"), [(True, "scan.tif"), (False, "scan.tif"), (True, "scan.txt")])
def test_file_open_for_writing_is_skipped_and_reported(
    sort, scan, tmp_path, monkeypatch, move, open_name, leases
):
    if not leases:
        monkeypatch.setattr(open_files, "REMOTE_FILE_SYSTEMS", ("",))
    with scan.with_name(open_name).open("ab"):
        [filing] = sort(move=move)
    assert f"{open_name} is still being written" in filing.error
    assert not read_tree(tmp_path / "out") and len(read_tree(scan.parent)) == 2
    with scan.open("rb"):
        assert sort(move=move)[0].to == "letter/scan.tif"


def test_undetected_writer_appends_to_moved_file(sort, scan, tmp_path, undetected_writers):
    with scan.open("r+b") as writer:
        sort(move=True)
        writer.write(make_tiff(3))
    assert read_filed_files(tmp_path) == [make_tiff(3)]
    assert not list(scan.parent.iterdir())


def test_undetected_writer_loses_no_data_in_cross_device_move(
    sort, scan, tmp_path, undetected_writers, cross_device, capsys
):
    with scan.open("r+b") as writer:
        sort(move=True)
        assert not scan.exists() and MOVED_DIRECTORY in capsys.readouterr().err
        assert sort(move=True) == []
        writer.write(make_tiff(3))
    scan.with_suffix(".txt").write_text(make_page("letter", 0)[1])  # A sidecar avoids OCR.
    sort(move=True)
    assert read_filed_files(tmp_path) == [make_tiff(3)]


def test_cross_device_move_of_closed_file_empties_inbox(sort, scan, tmp_path, cross_device):
    sort(move=True)
    assert read_filed_files(tmp_path) == [make_tiff(1)]
    assert not list(scan.parent.iterdir())


@pytest.mark.parametrize("move", [False, True])
def test_longer_version_replaces_filed_prefix(sort, scan, tmp_path, move):
    sort()
    scan.write_bytes(make_tiff(3))
    with scan.with_suffix(".txt").open("a") as text:
        text.write("\fdear sir\fsincerely")
    expected = {f"letter/{name}": content for name, content in read_tree(scan.parent).items()}
    for _ in range(2):
        sort(move=move)
        assert read_tree(tmp_path / "out") == expected


def test_longer_version_is_reclassified_unless_manually_labelled(classifier, sort, scan, tmp_path):
    out = tmp_path / "out"
    fusekit.sort(classifier, scan.parent, out, min_confidence=1)
    scan.write_bytes(make_tiff(2))
    sort()
    assert set(read_tree(out)) == {"letter/scan.tif", "letter/scan.txt"}
    (out / "letter").rename(out / "report")
    scan.write_bytes(make_tiff(3))
    sort()
    assert set(read_tree(out)) == {"report/scan.tif", "report/scan.txt"}
    assert read_filed_files(tmp_path) == [make_tiff(3)]


def test_crash_during_replacement_leaves_no_stale_copy(sort, scan, tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    sort()
    scan.write_bytes(make_tiff(3))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "copyfile", raise_interrupt)
        sort()
    sort()
    assert read_filed_files(tmp_path) == [make_tiff(3)]


def test_different_scan_with_same_name_replaces_nothing(sort, scan, tmp_path):
    sort()
    make_page("letter", 5)[0].save(scan, save_all=True, append_images=[make_page("letter", 6)[0]])
    sort()
    assert sorted(read_filed_files(tmp_path)) == sorted([make_tiff(1), scan.read_bytes()])


def test_error_for_remainder_of_moved_file_names_filed_prefix(sort, scan):
    sort(move=True)
    scan.write_bytes(b"the bytes of page two")
    [filing] = sort(move=True)
    assert "the remainder of letter/scan.tif" in filing.error and scan.exists()


def test_appended_pdf_is_continuation(tmp_path):
    for name in ("short.pdf", "other.pdf"):
        make_page("letter", len(name) + ord(name[0]))[0].save(tmp_path / name)
    longer = shutil.copy(tmp_path / "short.pdf", tmp_path / "longer.pdf")
    make_page("letter", 1)[0].save(longer, append=True)
    assert is_continuation(longer, tmp_path / "short.pdf")
    assert not is_continuation(longer, tmp_path / "other.pdf")


def test_rewritten_pdf_with_more_pages_is_continuation(tmp_path):
    first, second, other = (make_page("letter", seed)[0] for seed in range(3))
    first.save(tmp_path / "short.pdf")
    first.save(tmp_path / "longer.pdf", save_all=True, append_images=[second])
    other.save(tmp_path / "other.pdf", save_all=True, append_images=[first])
    assert is_continuation(tmp_path / "longer.pdf", tmp_path / "short.pdf")
    assert not is_continuation(tmp_path / "other.pdf", tmp_path / "short.pdf")
