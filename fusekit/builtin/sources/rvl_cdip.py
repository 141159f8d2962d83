"""The source for RVL-CDIP in its published layout."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fusekit import Dataset, File, FusekitError, InputKind, Record, Source, Split

from .listing import TextDirectory

SPLITS: tuple[Split, ...] = ("train", "val", "test")
CLASSES = (
    "letter",
    "form",
    "email",
    "handwritten",
    "advertisement",
    "scientific report",
    "scientific publication",
    "specification",
    "file folder",
    "news article",
    "budget",
    "invoice",
    "presentation",
    "questionnaire",
    "resume",
    "memo",
)


class RvlCdipSource(Source):
    """RVL-CDIP's `images/` directory, split and labelled by the official lists in `labels/`.

    Args:
        path: The directory that contains `images/` and `labels/`.
        texts: A directory of precomputed texts, such as QS-OCR, with the same relative paths as `images/`.
    """

    def __init__(self, *, path: Path, texts: Path | None = None) -> None:
        self.path, self.texts = path, texts

    @classmethod
    def locate(cls, location: str, labelled: bool) -> Mapping[str, Any] | None:
        path = Path(location).expanduser()
        is_rvl_cdip = labelled and (path / "labels" / "train.txt").is_file() and (path / "images").is_dir()
        return {"path": location} if is_rvl_cdip else None

    def check(self) -> None:
        for required_path in ("images", *(f"labels/{split}.txt" for split in SPLITS)):
            if not (self.path / required_path).exists():
                raise FusekitError(f"{self.path} has no {required_path}. Extract all of RVL-CDIP there.")

    def load(self) -> Dataset:
        self.check()
        entries = [entry for split in SPLITS for entry in self._read_list(split)]
        mirror = TextDirectory(self.texts) if self.texts else None
        texts = _pair_texts(mirror, [name for name, _, _ in entries]) if mirror else {}
        images, records = self.path / "images", []
        for name, label, split in entries:
            text, error = texts.get(name, (None, None))
            inputs = {"image": File(images / name)} | ({"text": text} if text else {})
            records.append(Record(f"images/{name}", inputs, label, split, error=error))
        kinds: dict[str, InputKind] = {"image": "image", "text": "text"} if mirror else {"image": "image"}
        return Dataset(records, kinds, mirror.build_notes() if mirror else [])

    def _read_list(self, split: Split) -> Iterator[tuple[str, str, Split]]:
        path = self.path / "labels" / f"{split}.txt"
        labels = {str(number): label for number, label in enumerate(CLASSES)}
        for number, line in enumerate(path.read_text("utf-8-sig", errors="replace").splitlines(), 1):
            match line.strip().rsplit(maxsplit=1):
                case []:
                    pass
                case [name, label] if label in labels:
                    yield name.replace("\\", "/"), labels[label], split
                case _:
                    raise FusekitError(
                        f"{path}, line {number}: write a path, a space and a class from 0 to 15, "
                        f"not {line[:100]!r}."
                    )


def _pair_texts(mirror: TextDirectory, paths: list[str]) -> dict[str, tuple[File | None, str | None]]:
    paths_by_directory = defaultdict(list)
    for path in dict.fromkeys(paths):
        paths_by_directory[path.rpartition("/")[0]].append(path)
    pairs: dict[str, tuple[File | None, str | None]] = {}
    for directory, directory_paths in paths_by_directory.items():
        names = [path.rpartition("/")[2] for path in directory_paths]
        pairs |= zip(directory_paths, mirror.pair_documents(directory, names), strict=True)
    return pairs
