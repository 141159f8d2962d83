"""A damaged log line promotes no guess, and demotes only the files that it may describe."""

import pytest

import fusekit
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort import test_provenance
from tests.apps.sort.directories import write_scan
from tests.apps.sort.test_provenance import get_person_paths, load_dataset

sort = test_provenance.sort


def read_lines(directory):
    return (directory / fusekit.SORT_LOG).read_text().splitlines(keepends=True)


def write_lines(directory, lines):
    (directory / fusekit.SORT_LOG).write_text("".join(lines))


def interrupt_write(sort, inbox, out, end_marker):
    """Leave `out` as after a kill while the line about `next.png` was written, up to `end_marker`."""
    write_scan(inbox / "next.png", "letter", 5)
    sort()
    *lines, last_line = read_lines(out)
    write_lines(out, [*lines, last_line[: last_line.index(end_marker)]])
    for path in out.glob("letter/next.*"):
        path.unlink()


@pytest.mark.parametrize("end_marker", ['rom"', "next.png", '"to"', '"sha256"', '"by"'])
@pytest.mark.parametrize("has_later_lines", [False, True])
def test_interrupted_write_demotes_no_correction(sort, inbox, out, end_marker, has_later_lines):
    sort(min_confidence=1)
    write_scan(inbox / "wrong.png", "letter", 1)
    sort()
    interrupt_write(sort, inbox, out, end_marker)
    if has_later_lines:  # Earlier releases ended the partial line, and appended to it.
        write_lines(out, [*read_lines(out), "\n", read_lines(out)[3]])
    (out / "unsure/letter.png").rename(out / "letter/letter.png")
    (out / "report").mkdir()
    (out / "letter/wrong.png").rename(out / "report/wrong.png")
    assert get_person_paths(out, inbox) == {"letter/letter.png", "report/wrong.png"}


@pytest.mark.parametrize("end_marker", ['"to"', '"by"'])
def test_interrupted_write_of_a_known_file_demotes_no_added_file(sort, inbox, out, end_marker):
    sort()
    interrupt_write(sort, inbox, out, end_marker)
    write_scan(out / "letter/own.png", "letter", 1)
    assert get_person_paths(out, inbox) == {"letter/own.png"}


def test_next_sort_removes_an_interrupted_write(sort, inbox, out):
    sort()
    interrupt_write(sort, inbox, out, "next.png")
    sort()
    write_scan(out / "letter/own.png", "letter", 1)
    assert len(read_lines(out)) == 4 and not load_dataset(out).notes
    assert get_person_paths(out, inbox) == {"letter/own.png"}


@pytest.mark.parametrize("end_marker", ["letter.png", '"to"', '"by"'])
def test_log_that_lost_its_tail_promotes_nothing(sort, inbox, out, end_marker):
    sort()
    first, second, _ = read_lines(out)
    write_lines(out, [first, second[: second.index(end_marker)]])
    sort()
    assert not get_person_paths(out, inbox)
    assert "is damaged at line 2" in load_dataset(out).notes[0]


def test_unreadable_line_demotes_no_move_between_classes(sort, inbox, out):
    sort()
    write_lines(out, [*read_lines(out)[:2], "garbage\n"])
    (out / "invoice/invoice.png").rename(out / "letter/invoice.png")
    assert get_person_paths(out, inbox) == {"letter/invoice.png"}


@pytest.mark.parametrize("line_index", [-2, -1])
@pytest.mark.parametrize("length", [0, 30])
def test_damaged_merge_promotes_nothing(sort, inbox, out, line_index, length):
    sort()
    LabelStore(out, inbox).rename_class("invoice", "letter")
    lines = read_lines(out)
    lines[line_index] = lines[line_index][:length] + "x\n"
    write_lines(out, lines)
    assert not get_person_paths(out, inbox)


@pytest.mark.parametrize("length", [0, 30])
def test_damaged_undo_does_not_restore_a_confirmation(sort, inbox, out, length):
    sort()
    label_store = LabelStore(out, inbox)
    label_store.assign_labels({out / "invoice/invoice.png": "invoice"})
    label_store.assign_labels({out / "letter/letter.png": "letter"})
    label_store.undo_action()
    *lines, undo_line = read_lines(out)
    write_lines(out, [*lines, undo_line[:length] + "x\n"])
    assert get_person_paths(out, inbox) == {"invoice/invoice.png"}


@pytest.mark.parametrize("deleted_slice", [slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 3)])
def test_deleted_line_promotes_no_guess(sort, inbox, out, deleted_slice):
    sort()
    lines = read_lines(out)
    del lines[deleted_slice]
    write_lines(out, lines)
    (out / "letter/letter.png").rename(out / "letter/renamed.png")
    write_scan(out / "letter/own.png", "letter", 1)
    assert get_person_paths(out, inbox) == {"letter/own.png"}
    assert any("is missing the lines for" in note for note in load_dataset(out).notes)
    assert all(filing.earlier for filing in sort())
    scans = [path for path in out.glob("*/*.png") if path.name != "own.png"]
    LabelStore(out, inbox).assign_labels({path: path.parent.name for path in scans})
    assert len(get_person_paths(out, inbox)) == 4
    assert not any("is missing the lines for" in note for note in load_dataset(out).notes)


def test_deleted_line_of_second_sort_is_no_manual_move(classifier, sort, inbox, out):
    sort(min_confidence=1)
    fusekit.sort(classifier, out / "unsure", out, move=True, min_confidence=0)
    write_lines(out, read_lines(out)[:-1])
    assert not get_person_paths(out, inbox)


def test_deleted_undo_does_not_restore_confirmation(sort, inbox, out):
    sort()
    label_store = LabelStore(out, inbox)
    label_store.assign_labels({out / "letter/letter.png": "letter"})
    label_store.undo_action()
    write_lines(out, read_lines(out)[:-1])
    assert not get_person_paths(out, inbox)


def test_undone_predictions_are_not_reported_as_deleted(classifier, inbox, out):
    label_store = LabelStore(out, inbox)
    label_store.file_predictions(classifier.predict(inbox), classifier.run.directory)
    label_store.undo_action()
    write_scan(out / "letter/letter.png", "letter")
    assert get_person_paths(out, inbox) == {"letter/letter.png"}
