"""Crash recovery, failed commits, and the `fusekit_document_filed` hook."""

import errno
import json
import os
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort import test_stacks
from tests.apps.sort.directories import read_tree, record_snapshots, replay_snapshots
from tests.apps.sort.test_edits import append_page
from tests.apps.sort.test_stacks import make_part, write_numbered_stack

sort = test_stacks.sort


class RecordingPlugin:
    def __init__(self, error=None):
        self.calls, self.error = [], error

    @fusekit.hookimpl
    def fusekit_document_filed(self, path, directory, entry):
        if self.error:
            raise self.error
        # This would deadlock if the hook were called with the directory's lock held.
        assert path in [
            document.path for document in LabelStore(directory, directory.parent).list_documents()
        ]
        self.calls.append((path.relative_to(directory).as_posix(), entry["label"], entry["by"]))


@pytest.fixture
def register_plugin(isolated_registry):
    return lambda plugin: fusekit.register_hooks(plugin) or plugin


def test_hook_is_called_once_per_filed_document(classifier, inbox, out, register_plugin):
    plugin = register_plugin(RecordingPlugin())
    for options in ({"dry_run": True}, {}, {"move": True}):
        fusekit.sort(classifier, inbox, out, min_confidence=0, **options)
    assert plugin.calls == [(f"{x}/{x}.png", x, "model") for x in ("invoice", "letter", "report")]


def test_hook_is_called_for_parts_and_review_moves_only(sort, tmp_path, out, register_plugin):
    plugin, inbox = (
        register_plugin(RecordingPlugin()),
        write_numbered_stack(tmp_path / "inbox/a.tif", 2).parent,
    )
    sort(inbox, out, [make_part(1, 1), make_part(2, 2)])
    label_store = LabelStore(out, inbox)
    label_store.assign_labels(
        {out / "letter/a-p001-001.tif": "letter", out / "letter/a-p002-002.tif": "memo"}
    )
    label_store.rename_class("memo", "note")
    label_store.undo_action()
    assert plugin.calls == [
        ("letter/a-p001-001.tif", "letter", "model"),
        ("letter/a-p002-002.tif", "letter", "model"),
        ("memo/a-p002-002.tif", "memo", "person"),
    ]


def test_failing_hook_is_reported_and_loses_no_file(classifier, inbox, out, register_plugin, caplog):
    plugin = register_plugin(RecordingPlugin())
    register_plugin(RecordingPlugin(RuntimeError("the ledger is offline")))
    expected = sorted(read_tree(inbox).values())
    assert not any(filing.error for filing in fusekit.sort(classifier, inbox, out, move=True))
    assert sorted(read_tree(out).values()) == expected and not read_tree(inbox)
    assert len(plugin.calls) == 3 and sum("the ledger is offline" in x for x in caplog.messages) == 3


def test_replacement_is_atomic_under_crash(classifier, tmp_path):
    root = tmp_path / "root"
    inbox, out = root / "inbox", root / "out"
    append_page(inbox / "scan.pdf", "letter")
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    old_state = read_tree(out)
    append_page(inbox / "scan.pdf", "letter")
    with record_snapshots(root) as snapshots:
        fusekit.sort(classifier, inbox, out, min_confidence=0)
    new_state = read_tree(out)
    assert len(snapshots) >= 6 and new_state != old_state
    for _ in replay_snapshots(root, snapshots):
        LabelStore(out, inbox).list_documents()
        assert read_tree(out) in (old_state, new_state) and not (out / ".fusekit-replaced").exists()


@pytest.mark.parametrize("error_number", [errno.ENOSPC, errno.EACCES])
def test_failed_rename_blocks_no_other_document(classifier, inbox, out, monkeypatch, error_number):
    rename, expected = os.rename, sorted(read_tree(inbox).values())

    def rename_or_fail(source, target):
        if Path(target) == out / "invoice/invoice.png":
            raise OSError(error_number, os.strerror(error_number))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rename", rename_or_fail)
        filings = fusekit.sort(classifier, inbox, out, min_confidence=0, move=True)
    assert [bool(filing.error) for filing in filings] == [True, False, False]
    fusekit.sort(classifier, inbox, out, min_confidence=0, move=True)
    assert sorted(read_tree(out).values()) == expected and not read_tree(inbox)


def test_sort_interrupted_in_previous_release_is_completed(classifier, inbox, out):
    """That release logged a filing without `transaction`, and staged the copy in a single fixed file."""
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    expected, log = read_tree(out), out / fusekit.SORT_LOG
    new_keys = {"transaction", "moves", "thumbnail"}
    lines = [
        {k: v for k, v in json.loads(x).items() if k not in new_keys} for x in log.read_text().splitlines()
    ]
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    for path in (".fusekit-sort.index", "letter/letter.txt", "report/report.txt"):
        (out / path).unlink()
    (out / "report/report.png").rename(out / ".fusekit-sort.draft")
    fusekit.sort(classifier, inbox, out, min_confidence=0, move=True)
    assert read_tree(out) == expected and not read_tree(inbox) and not (out / ".fusekit-sort.draft").exists()
