"""Detect class directories that were renamed in a file manager, and build the log lines for the rename."""

import os
import secrets
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusekit.apps.sort.content_index import ContentIndex
from fusekit.apps.sort.journal import Action, JournalLine, SortEntry
from fusekit.apps.sort.naming import (
    ORIGINALS_DIRECTORY,
    fold_name,
    get_top_directory,
    list_companion_paths,
    normalize_name,
)

# Unlike a marker file, an extended attribute neither blocks `rmdir` nor moves with a directory's files.
NAME_ATTRIBUTE = "user.fusekit.directory"


def tag_directory(path: Path) -> None:
    """Store the current name of `path` in `NAME_ATTRIBUTE`, if the file system supports it."""
    if sys.platform == "linux" and _read_tag(path) != path.name:
        with suppress(OSError):
            os.setxattr(path, NAME_ATTRIBUTE, os.fsencode(path.name))


def _read_tag(path: Path) -> str | None:
    if sys.platform == "linux":
        with suppress(OSError):
            return os.fsdecode(os.getxattr(path, NAME_ATTRIBUTE))
    return None


def detect_class_renames(index: ContentIndex) -> Iterator[list[JournalLine]]:
    """Yield the log lines of every unlogged rename. The caller must apply them before it resumes.

    A class is renamed if its directory is gone, and a new directory contains most of its remaining files
    or has its tag. Files that were moved to another class of the model are corrections.
    """
    former_names = {name: _read_tag(index.root / name) or name for name in index.list_directories()}
    while lines := _detect_next_rename(index, former_names):
        yield lines
        action = next(reversed(index.journal.actions.values()))
        # The new directory is now accounted for, which may free its predecessor's name for another rename.
        former_names |= {name: name for name in action.classes}
        former_names = {
            name: name if former in action.emptied else former for name, former in former_names.items()
        }


def _detect_next_rename(index: ContentIndex, former_names: dict[str, str]) -> list[JournalLine]:
    labels = index.journal.labels
    logged_names = set(map(normalize_name, labels))
    new_names = {
        name for name in former_names if normalize_name(name) not in logged_names and index.get_label(name)
    }
    directories = set(map(normalize_name, former_names))
    # The tag of a renamed directory is stale until the next sort, even if the rename is logged.
    pending = {
        name: former_name
        for name, former_name in former_names.items()
        if former_name != name and (name in new_names or former_name in labels) and "/" not in former_name
    }
    replaced = {name for name, former_name in pending.items() if former_name not in former_names}
    vanished = {
        name for name in [*labels, *pending.values()] if normalize_name(name) not in directories
    } | replaced
    if not (vanished and new_names):
        return []
    moved: dict[str, dict[str, SortEntry]] = defaultdict(dict)
    for path in sorted(filter(index.is_displaced, index.paths)):
        if not path.startswith(ORIGINALS_DIRECTORY) and (entry := index.match_entry(path)[0]):
            moved[entry.folder][path] = entry
    by_content = [(name, _find_majority(name, moved[name], new_names)) for name in labels if name in vanished]
    occupied = new_names.intersection(map(get_top_directory, index.paths))
    by_tag = [(old, new) for new, old in pending.items() if new in occupied and old in vanished]
    for old_name, new_name in by_content + by_tag:
        if new_name and (old_label := index.get_label(old_name)):
            pair = {fold_name(old_label), fold_name(new_name)}
            if len(pair) == 1 or not any(pair <= names for names in index.journal.read_run_labels()):
                return _build_rename_lines(index, old_name, old_label, new_name, moved[old_name])
    return []


def _find_majority(old_name: str, entries: dict[str, SortEntry], new_names: set[str]) -> str | None:
    """Return the directory in `new_names` with at least half of `entries`, and twice as many as the next."""
    # A directory that was moved into another one retains its name.
    names = (get_top_directory(path) for path in entries if f"/{old_name}/" not in path)
    counts = Counter(name for name in names if name in new_names)
    (name, count), (_, second_count), *_ = [*counts.most_common(2), ("", 0), ("", 0)]
    return name if 2 * count >= len(entries) and count > 2 * second_count else None


def _build_rename_lines(
    index: ContentIndex, old_name: str, old_label: str, new_name: str, entries: dict[str, SortEntry]
) -> list[JournalLine]:
    """Return the lines that a review writes for the same rename, so that it can also be undone."""
    label = normalize_name(new_name)
    paths = sorted(path for path in index.paths if get_top_directory(path) == new_name)
    moves = [(old_name + path.removeprefix(new_name), path) for path in paths]
    action = Action(
        id=secrets.token_hex(8),
        kind="rename",
        moves=moves,
        classes={new_name: label},
        emptied={old_name: old_label},
        renamed={old_label: label} if label != old_label else {},
    )
    lines: list[JournalLine] = []
    for old_path, path in moves:
        entry = entries.get(path)
        # A file that no hash matches any more retains its entry, as it would have without the rename.
        if not entry and (logged := index.journal.latest.get(old_path)) and not index.match_entry(path)[0]:
            entry = None if index.find_copy(logged) else logged
        if entry:
            text = next((name for name in list_companion_paths(path)[1:] if name in index.paths), None)
            entry = replace(entry, to=path, text=None if text == path else text, folder=new_name)
            lines.append(replace(entry, label=label, run=None, action=action.id))
    return [*lines, action]
