"""List the documents of a sorted directory, with their sidecar texts and provenance."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from fusekit.apps.sort.journal import SortEntry
from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, filter_scans, get_top_directory, is_text
from fusekit.apps.sort.provenance import Labeller, ProvenanceIndex
from fusekit.core.records import File
from fusekit.data.sidecars import pair_texts


@dataclass(frozen=True, slots=True)
class FiledDocument:
    """A document in a sorted directory. `label`, `labeller` and `entry` are its `Provenance`.

    Attributes:
        root: The sorted directory.
        relative_path: The document's path, relative to `root`.
        text_path: The path of its sidecar text, relative to `root`.
    """

    root: Path
    relative_path: str
    text_path: str | None
    label: str | None
    labeller: Labeller
    entry: SortEntry | None

    @property
    def path(self) -> Path:
        return self.root / self.relative_path

    def build_entry(self) -> SortEntry:
        """Return `entry` with the current paths, or a new entry for a file that was never logged."""
        entry = self.entry or SortEntry(
            to="", folder="", sha256=File(self.path).digest, size=self.path.stat().st_size, label=None
        )
        directory = get_top_directory(self.relative_path)
        return replace(entry, to=self.relative_path, text=self.text_path, folder=directory)


def list_documents(index: ProvenanceIndex, relative_paths: Iterable[str]) -> list[FiledDocument]:
    """Return the documents in `relative_paths`, which must also contain their sidecars."""
    paths = sorted(path for path in relative_paths if not path.startswith(ORIGINALS_DIRECTORY))
    scans, texts = _group_by_parent(filter_scans(paths)), _group_by_parent(filter(is_text, paths))
    has_scans = bool(scans or filter_scans(index.paths))
    documents = []
    for parent in sorted(scans.keys() | texts.keys()):
        text_names = (text for text, _ in pair_texts(scans[parent], texts[parent]))
        sidecars = dict(zip(scans[parent], text_names, strict=True))
        unpaired_texts = dict.fromkeys(sorted(set(texts[parent]).difference(sidecars.values())))
        for name, text in (sidecars | unpaired_texts).items():
            provenance = index.get_provenance(path := f"{parent}/{name}")
            # In a directory of scans, a text is a document only if it was filed as one.
            if name in sidecars or provenance.entry or not has_scans:
                fields = provenance.label, provenance.labeller, provenance.entry
                documents.append(FiledDocument(index.root, path, text and f"{parent}/{text}", *fields))
    return documents


def _group_by_parent(paths: Iterable[str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for parent, _, name in (path.rpartition("/") for path in paths):
        names[parent].append(name)
    return names
