"""Builds file paths from a row's cells with a template such as `posters/{id}.jpg`."""

import re
from pathlib import PurePosixPath

from fusekit.core.errors import FusekitError
from fusekit.core.records import InputKind
from fusekit.data.documents import get_document_suffixes
from fusekit.data.tables.cells import CellGrid, normalize_header

FIELD = re.compile(r"\{([^{}]+)\}")


class PathTemplate:
    """A path with `{column}` placeholders."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.columns = [normalize_header(name) for name in FIELD.findall(text)]

    def expand_rows(self, grid: CellGrid) -> list[str | None]:
        """Return the path of every row in `grid`, or `None` where a referenced cell is empty."""
        paths: list[str | None] = []
        for row, cells in enumerate(zip(*map(grid.get_texts, self.columns), strict=True)):
            cells_by_column = dict(zip(self.columns, cells, strict=True))
            for column, cell in cells_by_column.items():
                if ".." in re.split(r"[/\\]", cell or ""):
                    raise FusekitError(
                        f'{grid.format_location(row)}, "{column}": {cell} leads out of the directory '
                        f"of {self.text}. Correct the cell."
                    )
            paths.append(self._substitute_fields(cells_by_column) if all(cells) else None)
        return paths

    def _substitute_fields(self, cells: dict[str, str | None]) -> str:
        return FIELD.sub(lambda field: cells[normalize_header(field[1])] or "", self.text)

    def infer_kind(self) -> InputKind | None:
        """Return the input kind that the template's suffix implies, or `None` if it has no literal suffix."""
        suffix = PurePosixPath(self.text).suffix.lower()
        if not suffix[1:].isalnum():
            return None
        return "image" if suffix in get_document_suffixes() else "text" if suffix == ".txt" else "file"
