"""Plain-text tables for terminals."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from fusekit.core.console import escape_control_characters


def format_text_table(headers: Sequence[str], rows: Iterable[Sequence[object]], width: int = 100_000) -> str:
    """Format `rows` with the first column left-aligned, wrapping cells to fit `width` characters."""
    table = Table(box=None, pad_edge=False)
    for index, header in enumerate(map(escape_control_characters, headers)):
        table.add_column(header, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*(escape_control_characters(str(cell)) for cell in row))
    console = Console(width=width, color_system=None, markup=False, emoji=False)
    with console.capture() as captured:
        console.print(table)
    return captured.get().rstrip("\n")
