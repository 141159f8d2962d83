"""Serialization of predictions as CSV or JSON Lines."""

import csv
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusekit.core.interfaces.tasks import Task

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


class VerbatimCell(str):
    """A cell read from a CSV file, which is written back without escaping."""


def is_formula(text: str) -> bool:
    return text.lstrip(" ").startswith(FORMULA_PREFIXES)


def format_csv_row(cells: Iterable[Any]) -> str:
    """Format `cells` as one line, prefixing `'` to text that a spreadsheet would evaluate as a formula."""
    line = io.StringIO()
    csv.writer(line).writerow(
        f"'{cell}"
        if isinstance(cell, str) and not isinstance(cell, VerbatimCell) and is_formula(cell)
        else cell
        for cell in cells
    )
    return line.getvalue()[:-2] + "\n"


def flatten_prediction(prediction: Mapping[str, Any]) -> dict[str, Any]:
    """Convert `prediction` to CSV cells by column name."""
    cells: dict[str, Any] = {}
    for key, value in prediction.items():
        if isinstance(value, dict):
            prefix = "p" if key == "probabilities" else key
            cells |= {f"{prefix}({label})": cell for label, cell in value.items()}
        elif key == "interval":
            cells["low"], cells["high"] = value
        else:
            cells[key] = "; ".join(map(str, value)) if isinstance(value, list) else value
    return cells


def get_csv_columns(task: Task, *, per_page: bool) -> list[str]:
    """Return the CSV header for `task`, with the scalar fields first and the per-label fields last."""
    example = task.answer(np.zeros(len(task.outputs)), {})
    scalars = flatten_prediction(
        {key: value for key, value in example.items() if not isinstance(value, dict)}
    )
    pages = ["page"] if per_page else ["pages", "pages_read"]
    return list(dict.fromkeys(["path", *scalars, "reason", "error", *pages, *flatten_prediction(example)]))


@dataclass(frozen=True)
class PredictionFormatter:
    """Formats predictions in `output_format`, which is `jsonl`, or `csv` with the given `columns`."""

    output_format: str
    columns: Sequence[str]

    def format_header(self) -> str:
        return format_csv_row(self.columns) if self.output_format == "csv" else ""

    def format_row(self, prediction: Mapping[str, Any]) -> str:
        if self.output_format == "jsonl":
            return json.dumps(prediction) + "\n"
        return format_csv_row(map(flatten_prediction(prediction).get, self.columns))
