"""Preprocessed batches for use outside `Predictor`: by a `FusionModel` or an exported ONNX model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.records import Record
from fusekit.data.loader import RecordLoader
from fusekit.inference.backends.interface import BaseBranch
from fusekit.inference.predictor import Predictor

PreparedPage = Mapping[str, Any]
"""The prepared input of one page by branch name, with `None` for an absent input."""


def preprocess_record(predictor: Predictor, record: Record) -> Iterator[PreparedPage]:
    """Yield the prepared inputs of the pages of `record` that prediction samples."""
    with RecordLoader(predictor.reader, record) as loader:
        for page in loader.sample_pages():
            yield {
                name: None if (value := page.get_input(branch.input_spec)) is None else branch.prepare(value)
                for name, branch in predictor.model.branches.items()
            }


def preprocess_records(predictor: Predictor, records: Iterable[Record]) -> list[PreparedPage]:
    """Return the prepared pages of all `records`. Raise `InputError` for the first unreadable record."""
    pages: list[PreparedPage] = []
    for record in records:
        try:
            pages += preprocess_record(predictor, record)
        except InputError as error:
            raise InputError(f"{record.id}: {error}") from None
    if not pages:
        raise FusekitError("inputs contains no page. Pass at least one document or record.")
    return pages


def collate_pages(
    branch: BaseBranch, pages: Sequence[PreparedPage]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the [pages, ...] arrays of `branch`, with zeros where absent, and its [pages] presence mask."""
    present = np.array([page[branch.name] is not None for page in pages])
    prepared = [page[branch.name] for page in pages if page[branch.name] is not None]
    arrays = {}
    for key, rows in branch.collate(prepared or [_prepare_placeholder(branch)]).items():
        arrays[key] = np.zeros((len(pages), *rows.shape[1:]), rows.dtype)
        arrays[key][present] = rows[: len(prepared)]
    return arrays, present


def _prepare_placeholder(branch: BaseBranch) -> Any:
    """Prepare an empty input, which provides the array shapes if `branch` is absent from a whole batch."""
    empty_inputs = {"image": Image.new("L", (64, 64)), "text": "", "words": [], "file": b""}
    return branch.prepare(empty_inputs.get(branch.input_spec.takes, dict.fromkeys(branch.input_spec.inputs)))
