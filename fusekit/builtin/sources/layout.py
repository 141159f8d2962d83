"""Detection of the wrapper, split and class directories in a labelled directory tree."""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from fusekit import SPLIT_NAMES, FusekitError, Split

UNSURE_DIRECTORY = "unsure"

Parts = tuple[str, ...]
Tree = dict[str, "Tree"]


@dataclass
class DirectoryLayout:
    """The class directories of a tree. Directories are identified by their path parts relative to `root`.

    Attributes:
        root: The data directory.
        record_directories: The directories that directly contain records.
        sort_outputs: The output directories of `fusekit sort`, whose subdirectories are always classes.
        classes: Maps each class directory to its label and split.
    """

    root: Path
    record_directories: Collection[Parts]
    sort_outputs: Collection[Parts]
    classes: dict[Parts, tuple[str, Split | None]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        tree: Tree = {}
        for parts in self.record_directories:
            node = tree
            for part in parts:
                node = node.setdefault(part, {})
        self._parse_directory((), tree, None)
        self._check_case_conflicts()

    def find_class_directory(self, parts: Parts) -> Parts | None:
        """Return the class directory that is or contains the directory `parts`."""
        return next((parts[:end] for end in range(1, len(parts) + 1) if parts[:end] in self.classes), None)

    def _parse_directory(self, parent: Parts, tree: Tree, split: Split | None) -> None:
        tree = {name: subtree for name, subtree in tree.items() if name.lower() != UNSURE_DIRECTORY}
        if parent in self.sort_outputs:
            self.classes |= {(*parent, name): (name, split) for name in tree}
        elif split is None and self._are_splits(parent, tree):
            for name, subtree in tree.items():
                self._parse_directory((*parent, name), subtree, _parse_split_name(name))
        elif split is None and (wrapper := self._find_wrapper(parent, tree)):
            self.notes.append(f"The classes were taken from inside {'/'.join((*parent, wrapper))}.")
            self._parse_directory((*parent, wrapper), tree[wrapper], None)
        else:
            for name, subtree in tree.items():
                self._parse_class_directory((*parent, name), subtree, tree.keys() - {name}, split)
            name_sets = {frozenset(tree[name]) for name in tree if (*parent, name) in self.classes}
            if len(tree) > 1 and len(name_sets) == 1 and len(common := sorted(name_sets.pop())) > 1:
                self.notes.append(
                    f"The class folders {', '.join(tree)} each hold {common[0]} and {common[1]}. If those "
                    "are the classes, name the outer folders train, val and test, or pass just one."
                )

    def _find_wrapper(self, parent: Parts, tree: Tree) -> str | None:
        if len(tree) != 1:
            return None
        [(name, subtree)] = tree.items()
        # A sole directory with documents and one subdirectory is a class, as in an evaluation set.
        min_subdirectory_count = 2 if (*parent, name) in self.record_directories else 1
        return name if len(subtree) >= min_subdirectory_count else None

    def _are_splits(self, parent: Parts, tree: Tree) -> bool:
        non_splits = [name for name in tree if not _parse_split_name(name)]
        if tree and not non_splits:
            return True
        # On its own, a directory named "valid" or "test" may be a class.
        nested_splits = [name for name, subtree in tree.items() if _parse_split_name(name) and subtree]
        if len(nested_splits) > 1 or any(
            _parse_split_name(name) == "train" or tree[name].keys() & non_splits for name in nested_splits
        ):
            raise FusekitError(
                f'{self.root.joinpath(*parent)}: "{nested_splits[0]}" looks like a split, but '
                f'"{non_splits[0]}" beside it is not train, val or test. '
                "Move that folder, or rename the first if it is a class."
            )
        return False

    def _parse_class_directory(
        self, directory: Parts, subtree: Tree, siblings: set[str], split: Split | None
    ) -> None:
        splits = set(map(_parse_split_name, subtree))
        has_records = directory in self.record_directories
        if not has_records and len(subtree) > 1 and subtree.keys() <= siblings:
            self.notes.append(
                f"{'/'.join(directory)} repeats the class folders beside it, and was merged with them."
            )
            self.classes |= {(*directory, name): (name, split) for name in subtree}
        elif split is None and not has_records and {"train"} < splits and None not in splits:
            self.classes |= {(*directory, name): (directory[-1], _parse_split_name(name)) for name in subtree}
        else:
            self.classes[directory] = directory[-1], split

    def _check_case_conflicts(self) -> None:
        spellings: dict[str, str] = {}
        for label in sorted(unicodedata.normalize("NFC", name).strip() for name, _ in self.classes.values()):
            first = spellings.setdefault(label.casefold(), label)
            if first != label:
                raise FusekitError(
                    f'{self.root}: the class folders "{first}" and "{label}" differ only in case. '
                    "Give them one name if they are one class, or clearly different names if not."
                )


def _parse_split_name(name: str) -> Split | None:
    return SPLIT_NAMES.get(name.strip().lower())
