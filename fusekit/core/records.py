"""The data types that sources and OCR engines return."""

import hashlib
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from fusekit.core.errors import InputError

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

InputKind = Literal["image", "text", "value", "file"]
"""In order: a document or photo, free text, a number or category, and any other file."""

MAX_TEXT_BYTES = 50_000_000


class File:
    """Lazily read bytes, whose `source` is a path, a bytes object or a function that returns bytes."""

    __slots__ = ("_digest", "name", "source")

    def __init__(self, source: Path | bytes | Callable[[], bytes], name: str = "") -> None:
        self.source, self.name = source, name
        self._digest: str | None = None

    @property
    def suffix(self) -> str:
        """The lower-case extension of `name` or else of the path, for decoders without a signature."""
        name = self.name or (self.source.name if isinstance(self.source, Path) else "")
        return PurePath(name).suffix.lower()

    def read(self) -> bytes:
        """Return the entire content."""
        if isinstance(self.source, Path):
            return self.source.read_bytes()
        return self.source if isinstance(self.source, bytes) else self.source()

    @property
    def digest(self) -> str:
        """The SHA-256 hex digest of the content, computed once."""
        if self._digest is None:
            if isinstance(self.source, Path):
                with self.source.open("rb") as stream:
                    self._digest = hashlib.file_digest(stream, "sha256").hexdigest()
            else:
                self._digest = hashlib.sha256(self.read()).hexdigest()
        return self._digest


class TextFile(File):
    """A UTF-8 text file whose pages are separated by form feeds."""

    __slots__ = ()

    def text(self) -> str:
        """Decode the content. Raise `InputError` if it is not UTF-8, or is a file of over 50 MB."""
        name = self.source.name if isinstance(self.source, Path) else "the text"
        if isinstance(self.source, Path) and self.source.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{name} is over the limit of {MAX_TEXT_BYTES:,} bytes for a text")
        try:
            return self.read().decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


@dataclass(frozen=True, slots=True)
class Record:
    """One document or table row.

    Attributes:
        id: The identifier in output: a path, or a table and row. It is never passed to an encoder.
        inputs: Files, texts and cells by name. `image` is the document whose pages are classified.
            `None` is an absent input. If there is no `text` key at all, text is read from `image`.
        label: The raw label, which the task parses, or `None` if the record is unlabelled.
        split: The split that the dataset predefines, if any.
        group: Records with the same group are assigned to the same split.
        train_only: If true, the label is a model's prediction, so it is excluded from evaluation.
        error: The reason that the record is unusable, if the source detected one.
        picked: If true, it was selected for labelling by similarity, so it may be used for calibration
            but not for evaluation.
    """

    id: str
    inputs: Mapping[str, File | str | None]
    label: str | None = None
    split: Split | None = None
    group: str | None = None
    train_only: bool = False
    error: str | None = None
    picked: bool = False

    def __post_init__(self) -> None:
        if self.label is not None:
            # Directory names on macOS are in NFD, while spreadsheet cells are in NFC.
            object.__setattr__(self, "label", unicodedata.normalize("NFC", self.label).strip() or None)


@dataclass
class Dataset:
    """The result of `Source.load`.

    Attributes:
        records: The records, in a deterministic order.
        inputs: The kind of each input that the source supplies. Text that needs OCR is not listed.
        notes: Messages for the user, such as skipped files. They are logged and saved in the run.
        is_table: If true, the inputs are columns, and a table to predict must contain all of them.
    """

    records: list[Record]
    inputs: dict[str, InputKind]
    notes: list[str] = field(default_factory=list)
    is_table: bool = False


class Word(NamedTuple):
    """A word on an upright page.

    Attributes:
        text: The word, with no whitespace.
        box: Left, top, right and bottom, as fractions of the page's width and height.
        confidence: The recognition confidence, from 0 to 1.
        line: The index of its line, in reading order.
    """

    text: str
    box: tuple[float, float, float, float]
    confidence: float = 1.0
    line: int = 0
