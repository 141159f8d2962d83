"""Portable directory and file names that the `folder` source reads back as training data."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path, PurePath

from fusekit.data.documents import get_document_suffixes
from fusekit.data.system_files import is_system_name

UNSURE_DIRECTORY = "unsure"
# The leading dot makes training and later sorts skip these directories.
ORIGINALS_DIRECTORY = ".fusekit-originals"
REPLACED_DIRECTORY = ".fusekit-replaced"
INBOX_MARKER = ".fusekit-inbox"
"""Marks an inbox inside a sorted directory, so that it is never read as a class."""
MAX_NAME_BYTES = 200

FORBIDDEN_PATTERN = re.compile(r'[<>:"/\\|?*\x00-\x1f\x7f]|^[.~$ ]+|[. ]+$')
# All but the last are Windows device names.
RESERVED_PATTERN = re.compile(rf"(con|prn|aux|nul|com\d|lpt\d)(\..*)?|{UNSURE_DIRECTORY}", re.IGNORECASE)


def normalize_name(name: str) -> str:
    """Return `name` in Unicode NFC."""
    return unicodedata.normalize("NFC", name)


def fold_name(name: str) -> str:
    """Return `name` in NFC and case-folded, as a case-insensitive file system compares it."""
    return normalize_name(name).casefold()


def assign_class_directories(
    labels: Sequence[str], logged_labels: Mapping[str, str], existing_names: Sequence[str]
) -> dict[str, str]:
    """Map `labels` to distinct directory names.

    Args:
        labels: The class names.
        logged_labels: The label of every directory in the log. These assignments are retained.
        existing_names: The directories on disk, whose spelling is reused.
    """
    directories = {label: name for name, label in logged_labels.items() if _sanitize_label(name) == name}
    spellings = {fold_name(name): name for name in existing_names}
    # A label that is already a valid directory name has priority for that name.
    for label in sorted(
        labels, key=lambda name: (name not in existing_names, _sanitize_label(name) != name, name)
    ):
        if label not in directories:
            used_names = set(map(fold_name, directories.values()))
            candidates = generate_numbered_stems(_sanitize_label(label))
            name = next(name for name in candidates if fold_name(name) not in used_names)
            directories[label] = name if name in existing_names else spellings.get(fold_name(name), name)
    return directories


def _sanitize_label(label: str) -> str:
    name = FORBIDDEN_PATTERN.sub("_", truncate_name(label)) or "_"
    return f"_{name}" if RESERVED_PATTERN.fullmatch(name) or is_system_name(name) else name


def truncate_name(name: str) -> str:
    """Return the longest prefix of `name` that encodes to at most `MAX_NAME_BYTES`."""
    name = name[:MAX_NAME_BYTES]
    while len(os.fsencode(name)) > MAX_NAME_BYTES:
        name = name[:-1]
    return name


def generate_numbered_stems(stem: str) -> Iterator[str]:
    """Yield `stem`, `stem-2`, `stem-3` and so on."""
    yield stem
    yield from (f"{truncate_name(stem)}-{number}" for number in count(2))


def generate_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then its variants with a numbered stem."""
    return (path.with_name(stem + path.suffix) for stem in generate_numbered_stems(path.stem))


def find_unused_path(path: Path) -> Path:
    """Return `path` or, if that exists, the first numbered variant that does not."""
    return next(candidate for candidate in generate_numbered_paths(path) if not os.path.lexists(candidate))


def is_text(path: str) -> bool:
    return path.lower().endswith(".txt")


def filter_scans(paths: Iterable[str]) -> list[str]:
    """Return the `paths` whose suffix a registered decoder handles."""
    suffixes = tuple(get_document_suffixes())
    return [path for path in paths if path.lower().endswith(suffixes)]


def list_text_names(name: str) -> list[str]:
    """Return the possible sidecar names of the document `name`: `scan.png.txt`, then `scan.txt`."""
    return [f"{name}.txt", f"{name.rpartition('.')[0] or name}.txt"]


def list_companion_paths(path: str) -> list[str]:
    """Return a document's `path`, followed by the possible paths of its sidecar text."""
    return [path, *(name[:-3] + suffix for name in list_text_names(path) for suffix in ("txt", "TXT"))]


def get_stem(relative_path: str) -> str:
    """Return the file name of `relative_path` without its suffix."""
    name = relative_path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def get_top_directory(relative_path: str) -> str:
    """Return the first component of `relative_path`."""
    return relative_path.partition("/")[0]


class FileNameAllocator:
    """Allocates names that are unused in all class directories, so that a later move cannot collide."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._used_names: set[str] = set()
        self._sidecar_counts: Counter[str] = Counter()  # By text name, the documents that it would pair with.
        self._stem_iterators: dict[str, Iterator[str]] = {}
        self.reset(names)

    def reset(self, names: Iterable[str]) -> None:
        """Replace the set of used names with `names`."""
        used_names = set(map(fold_name, names))
        self._stem_iterators.clear()
        if released := self._used_names - used_names:
            self._used_names -= released
            self._sidecar_counts -= Counter(text for name in released for text in _list_sidecar_names(name))
        for name in used_names - self._used_names:
            self._reserve_name(name)

    def allocate(self, name: str, text_name: str | None) -> tuple[str, str | None]:
        """Return unused variants of `name` and `text_name` that pair with no other file."""
        path = PurePath(name)
        omits_suffix = text_name is not None and fold_name(text_name) != fold_name(f"{name}.txt")
        for stem in self._stem_iterators.setdefault(name, generate_numbered_stems(path.stem)):
            candidate = stem + path.suffix
            sidecars = list_text_names(candidate)
            new_names = [candidate, sidecars[omits_suffix]] if text_name else [candidate]
            is_unused = self._used_names.isdisjoint(map(fold_name, [candidate, *sidecars]))
            if is_unused and not any(self._sidecar_counts[fold_name(new_name)] for new_name in new_names):
                break
        for new_name in new_names:
            self._reserve_name(new_name)
        return candidate, new_names[1] if text_name else None

    def allocate_text_name(self, name: str) -> str:
        """Return a sidecar name for the already filed document `name`."""
        long_name, short_name = list_text_names(name)
        key = fold_name(short_name)
        text_name = long_name if self._sidecar_counts[key] > 1 or key in self._used_names else short_name
        self._reserve_name(text_name)
        return text_name

    def _reserve_name(self, name: str) -> None:
        if (name := fold_name(name)) not in self._used_names:
            self._used_names.add(name)
            self._sidecar_counts.update(_list_sidecar_names(name))


def _list_sidecar_names(name: str) -> list[str]:
    return [] if is_text(name) else list_text_names(name)
