"""What a sort or a review writes is no more readable than the inbox, even in a public output directory."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort import test_stacks
from tests.apps.sort.directories import write_scan
from tests.apps.sort.test_stacks import make_part, write_numbered_stack

sort = test_stacks.sort
GROUP_ID = 54321


@contextmanager
def switch_account(user_id):
    """Act as an account with a primary group of its own, membership of GROUP_ID and a umask of 077."""
    groups, group_id, umask = os.getgroups(), os.getegid(), os.umask(0o077)
    try:
        os.setgroups([GROUP_ID])
        os.setegid(user_id)
        os.seteuid(user_id)
        yield
    finally:
        os.seteuid(0)
        os.setegid(group_id)
        os.setgroups(groups)
        os.umask(umask)


def list_public_documents(directory):
    """Return the documents that the modes below `directory` let any account read."""
    return [
        path
        for path in directory.rglob("[!.]*")
        if path.is_file()
        and path.stat().st_mode & stat.S_IROTH
        and all(
            parent.stat().st_mode & stat.S_IXOTH for parent in path.parents if directory in parent.parents
        )
    ]


@pytest.mark.parametrize("move", [False, True])
def test_documents_of_a_private_inbox_stay_private_in_a_public_class_directory(classifier, inbox, out, move):
    inbox.chmod(0o700)
    (out / "letter").mkdir(parents=True)
    for directory in (out, out / "letter"):
        directory.chmod(0o755)
    fusekit.sort(classifier, inbox, out, min_confidence=0, move=move)
    assert (out / "letter/letter.png").exists() and list_public_documents(out) == []


def test_parts_and_originals_of_a_private_inbox_stay_private(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 3).parent
    inbox.chmod(0o700)
    out.mkdir()
    out.chmod(0o755)
    sort(inbox, out, [make_part(1, 1), make_part(2, 3)], move=True)
    label_store = LabelStore(out, inbox)
    label_store.cut_document(out / "letter/post-p002-003.tif", 3)
    label_store.rename_class("letter", "mail")
    assert list_public_documents(out) == []
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in out.glob("*/")}
    assert modes == dict.fromkeys(["mail", "unsure", ".fusekit-originals", ".fusekit-replaced"], 0o700)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can assign any group")
def test_actions_in_a_group_directory_stay_usable_by_the_group(tmp_path, out):
    write_scan(tmp_path / "inbox/scan.png", "letter")
    out.mkdir()
    (out / ".fusekit-sort.jsonl").touch()
    for path, mode in [(tmp_path / "inbox", 0o770), (out, 0o770), (out / ".fusekit-sort.jsonl", 0o660)]:
        os.chown(path, -1, GROUP_ID)
        path.chmod(mode)
    (tmp_path / "inbox/scan.png").chmod(0o644)
    LabelStore(out, tmp_path / "inbox").assign_labels({tmp_path / "inbox/scan.png": "letter"})
    statuses = [(out / name).stat() for name in ("letter", "letter/scan.png")]
    assert [(stat.S_IMODE(status.st_mode), status.st_gid) for status in statuses] == [
        (0o770, GROUP_ID),
        (0o640, GROUP_ID),
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other accounts")
def test_second_account_can_act_in_a_group_directory():
    with tempfile.TemporaryDirectory() as name:  # The parents of tmp_path are private.
        office = Path(name)
        for seed in range(3):
            write_scan(office / f"inbox/{seed}.png", "letter", seed)
        # This also imports the modules that other accounts may be unable to read.
        LabelStore(office / "warm-up", office / "inbox").assign_labels({office / "inbox/2.png": "letter"})
        for path in (office, office / "inbox", *office.glob("inbox/*")):
            os.chown(path, -1, GROUP_ID)
            path.chmod(0o770 if path.is_dir() else 0o640)
        for index in range(2):
            with switch_account(GROUP_ID + 1 + index):
                label_store = LabelStore(office / "sorted", office / "inbox")
                label_store.assign_labels({office / f"inbox/{index}.png": "letter"})
                label_store.rename_class("letter", f"mail-{index}")
                label_store.undo_action()
        assert sorted(path.name for path in office.glob("sorted/letter/*.png")) == ["0.png", "1.png"]
