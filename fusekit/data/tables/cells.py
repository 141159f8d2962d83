"""Converts DataFrame cells of any dtype to text or files."""

import io
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fusekit.core.errors import FusekitError, format_suggestion
from fusekit.core.records import File

if TYPE_CHECKING:
    import pandas as pd

Cell = File | str | None

FORMULA_ERROR = re.compile(
    r"#[¡¿]?(?:DIV/0|VALUE|REF|NAME|NUM|NULL|SPILL|CALC|ERROR|FIELD|BLOCKED|CONNECT|BUSY|UNKNOWN"
    # Excel's localised spellings.
    r"|WERT|BEZUG|ZAHL|VALEUR|NOM|NOMBRE|NOME|VALORE?|RIF|NÚM|WAARDE|VERW|NAAM|GETAL|DEEL/0|ДЕЛ/0|ЗНАЧ)[!?]"
    # LibreOffice's codes, and a number that was too wide for its column.
    r"|Err:[57]\d\d|#{6,}"
)


class CellGrid:
    """A DataFrame's cells by normalised header, with source line numbers for error messages."""

    def __init__(self, frame: "pd.DataFrame", name: str, lines: Sequence[int] | None) -> None:
        self.frame, self.name, self.lines = frame, name, lines
        self.headers: dict[str, int] = {}
        for column_index, header in enumerate(map(normalize_header, frame.columns)):
            if header in self.headers:
                raise FusekitError(f'{name}: two columns are called "{header}". Rename one.')
            self.headers[header] = column_index
        if not len(frame):
            raise FusekitError(f"{name} has no rows. Add one row per record.")

    def __len__(self) -> int:
        return len(self.frame)

    def format_location(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}" if self.lines else f"{self.name}, row {row + 1}"

    def require_columns(self, columns: Iterable[str], purpose: str = "") -> None:
        for column in columns:
            if column not in self.headers:
                suggestion = format_suggestion(column, self.headers, "Its columns")
                raise FusekitError(f'{self.name} has no column "{column}"{purpose}. {suggestion}')

    def get_values(self, column: str) -> list[Any]:
        """Return the raw values of `column`, with `None` for nulls."""
        series = self.frame.iloc[:, self.headers[column]]
        # As Python floats, single-precision numbers would gain digits.
        values = series.array if series.dtype.kind == "f" else series.tolist()
        return [None if is_null else value for value, is_null in zip(values, series.isna(), strict=True)]

    def get_cells(self, column: str) -> list[Cell]:
        """Return the cells of `column`. Raises `TypeError` if a value is a collection."""
        return [to_cell(value) for value in self.get_values(column)]

    def contains_files(self, column: str) -> bool:
        """Return whether `column` has in-memory images or bytes, as opposed to paths."""
        return any(isinstance(value, File | bytes | Image.Image) for value in self.get_values(column))

    def get_texts(self, column: str | None, *, join_lists: bool = False) -> list[str | None]:
        """Return the stripped cells of `column`, with `None` for empty cells or a missing column."""
        if column not in self.headers:
            return [None] * len(self)
        try:
            return [_convert_to_text(value, join_lists) or None for value in self.get_values(column)]
        except TypeError:
            raise FusekitError(f'{self.name}: cells of "{column}" must be one text or number.') from None

    def find_formula_errors(self, column: str, cells: Sequence[Cell]) -> dict[int, str]:
        """Return an error message by row index for `cells` with a spreadsheet error such as `#REF!`."""
        return {
            row: f'{self.format_location(row)}, "{column}": {cell} is a spreadsheet error. '
            "Correct or empty the cell."
            for row, cell in enumerate(cells)
            if isinstance(cell, str) and FORMULA_ERROR.fullmatch(cell.strip())
        }


def normalize_header(name: object) -> str:
    """Return `name` stripped, in lower case and in Unicode NFC."""
    return unicodedata.normalize("NFC", str(name)).strip().lower()


def _convert_to_text(value: Any, join_lists: bool) -> str:
    if join_lists and isinstance(value, list | tuple | set | np.ndarray):
        texts = [text for item in value if (text := _convert_to_text(item, False))]
        return "; ".join(sorted(texts) if isinstance(value, set) else texts)
    cell = to_cell(value)
    if isinstance(cell, File):
        raise TypeError("expected text, got a File")
    return (cell or "").strip()


def to_cell(value: Any) -> Cell:
    """Convert `value` to its CSV text or to a `File`. Raises `TypeError` for a collection."""
    if value is None or isinstance(value, str | File):
        return value
    if isinstance(value, float | np.floating):
        return str(int(value)) if float(value).is_integer() and abs(float(value)) < 2**53 else str(value)
    if isinstance(value, bytes):
        return File(value)
    if isinstance(value, Image.Image):
        return File(partial(_encode_image, value))
    if isinstance(value, dict) and value and value.keys() <= {"bytes", "path"}:
        content, path = value.get("bytes"), value.get("path")
        return path if content is None else File(content, path or "")
    if isinstance(value, list | tuple | set | dict | np.ndarray):
        raise TypeError(type(value).__name__)
    return str(value)


def _encode_image(image: Image.Image) -> bytes:
    # PNG is smaller and keeps transparency, but TIFF supports all other modes.
    image_format = "PNG" if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else "TIFF"
    image.load()
    # Other TIFF tags describe the layout of the original file, so only the orientation is copied.
    exif = Image.Exif()
    exif[0x0112] = image.getexif().get(0x0112, 1)
    dpi = {"dpi": image.info["dpi"]} if "dpi" in image.info else {}
    stream = io.BytesIO()
    image.save(stream, image_format, exif=exif, compress_level=1, **dpi)
    return stream.getvalue()


def to_path(cell: str, base: Path) -> Path:
    """Resolve `cell` against `base`, treating backslashes as separators."""
    return base / cell.strip().replace("\\", "/")
