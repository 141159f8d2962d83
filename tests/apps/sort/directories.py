"""Create, read and snapshot the directories of the sort tests."""

import os
import shutil
from contextlib import contextmanager

import pytest

from tests.factories import make_page


def write_scan(path, label, seed=0, text_name=None):
    page, text = make_page(label, seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    page.save(path)
    path.with_name(text_name or f"{path.stem}.txt").write_text(text)


def read_tree(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    contents = {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
    return {name: content for name, content in contents.items() if not name.startswith(".")}


@contextmanager
def record_snapshots(root):
    """Yield a list that receives a copy of `root` after every file system change, to simulate crashes."""
    states, snapshots = set(), []

    def wrap_with_snapshot(function):
        def call_and_snapshot(*arguments, **options):
            result = function(*arguments, **options)
            state = frozenset((path, path.stat().st_size) for path in root.rglob("*") if path.is_file())
            if state not in states:
                states.add(state)
                snapshots.append(shutil.copytree(root, root.with_name(f"snapshot-{len(snapshots)}")))
            return result

        return call_and_snapshot

    with pytest.MonkeyPatch.context() as patch:
        for name in ("fsync", "rename", "replace", "link", "unlink"):
            patch.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        yield snapshots


def replay_snapshots(root, snapshots):
    """Replace `root` with one of the `snapshots` per iteration."""
    for snapshot in snapshots:
        shutil.rmtree(root)
        yield snapshot.rename(root)
