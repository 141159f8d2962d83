"""A sorted directory discloses no more than its inbox, and a group can share it."""

import os
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fusekit
from fusekit.apps.sort.journal import SUMMARY_FILE
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort.directories import read_tree, write_scan
from tests.apps.split.stacks import PATCH_CODES, draw_patch_code, write_stack
from tests.factories import make_page

GROUP_ID = 54320
# The interpreter and the run may be unreadable to other accounts, so they are loaded before the switch.
SORT_AS_ACCOUNTS = f"""
import os, sys, fusekit
from fusekit.apps.sort.label_store import LabelStore

classifier, base = fusekit.load(sys.argv[1]), sys.argv[2]
fusekit.sort(classifier, f"{{base}}/warm-up", f"{{base}}/warm-up/sorted")
os.umask(0o022)
os.setgroups([{GROUP_ID}])
for user_id in (54321, 54322):
    os.setegid(user_id)
    os.seteuid(user_id)
    inbox, output = f"{{base}}/group/{{user_id}}", f"{{base}}/group/sorted"
    filings = fusekit.sort(classifier, inbox, output, min_confidence=0, move=True)
    assert [filing.error for filing in filings] == [None], filings
    LabelStore(output, inbox).assign_labels({{f"{{output}}/{{filings[0].to}}": "memo"}})
    os.seteuid(0)
"""


@pytest.fixture(autouse=True)
def default_umask():
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def list_exposed_files(directory):
    """Return the non-empty files that the group or others can reach from `directory` and read."""
    if not directory.stat().st_mode & (stat.S_IXGRP | stat.S_IXOTH):
        return []
    exposed = []
    for path in directory.iterdir():
        if path.is_dir():
            exposed += list_exposed_files(path)
        elif path.stat().st_size and path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            exposed.append(path)
    return exposed


@pytest.mark.parametrize("move", [False, True])
def test_private_inbox_gives_a_private_directory_and_log(classifier, inbox, out, move):
    inbox.chmod(0o700)
    fusekit.sort(classifier, inbox, out, min_confidence=0, move=move)
    assert len(read_tree(out)) == 6
    for path in (out, out / "letter", out / fusekit.SORT_LOG):
        assert not path.stat().st_mode & 0o077


@pytest.mark.parametrize("method", ["copy", "move", "split", "review"])
def test_private_files_stay_private_in_a_world_readable_directory(classifier, inbox, out, tmp_path, method):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    public_files = set(list_exposed_files(out))
    assert len(public_files) == 8
    private = tmp_path / "private"
    write_stack(
        private / "post.tif",
        [make_page("letter", 1), (draw_patch_code(PATCH_CODES["T"]), ""), make_page("report", 1)],
    )
    private.chmod(0o700)
    if method == "review":
        LabelStore(out, private).assign_labels({private / "post.tif": "letter"})
    else:
        fusekit.sort(
            classifier, private, out, min_confidence=0, move=method == "move", split=method == "split"
        )
    assert len(read_tree(out)) > 6
    assert set(list_exposed_files(out)) == public_files - {out / fusekit.SORT_LOG, out / SUMMARY_FILE}


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="changing the user id requires root")
def test_second_account_can_sort_and_review_in_a_groups_directory(trained):
    with tempfile.TemporaryDirectory() as name:  # The parents of `tmp_path` are private.
        base = Path(name)
        base.chmod(0o755)
        write_scan(base / "warm-up/scan.png", "letter")
        for user_id in (54321, 54322):
            write_scan(base / f"group/{user_id}/{user_id}.png", "letter", user_id)
        for directory in (base / "group", *base.glob("group/*")):
            os.chown(directory, 0, GROUP_ID)
            directory.chmod(0o2770)
        command = [sys.executable, "-c", SORT_AS_ACCOUNTS, trained, base]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stderr
        assert set(read_tree(base / "group/sorted")) == {
            f"memo/{user_id}.{suffix}" for user_id in (54321, 54322) for suffix in ("png", "txt")
        }
