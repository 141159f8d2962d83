"""Validation that records have the inputs that a model was trained on."""

import logging
from collections.abc import Collection
from dataclasses import replace

from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset, Record
from fusekit.data.reader import IMAGE, TEXT, WORDS, InputReader
from fusekit.inference.run.manifest import RunManifest

logger = logging.getLogger(__name__)


def validate_dataset(dataset: Dataset, manifest: RunManifest, reader: InputReader) -> list[Record]:
    """Return the records, with `error` set on those that lack an input. Raise if a table lacks a column."""
    for note in dataset.notes:
        logger.info(note)
    if dataset.is_table:
        if dataset.records and (missing := find_missing_columns(dataset, manifest)):
            raise FusekitError(
                f"the table has no column {', '.join(missing)}, which the model was trained on. "
                "Add it, with empty cells where it is unknown."
            )
        return dataset.records
    ocr_inputs = {TEXT, WORDS} if reader.reads_text else {WORDS}
    records = []
    for record in dataset.records:
        if not record.error and (missing := _find_missing_inputs(manifest, record.inputs, ocr_inputs)):
            remedy = "Pass a table or a dict that has it, empty where it is unknown."
            record = replace(record, error=f"the model also takes {', '.join(missing)}. {remedy}")
        records.append(record)
    return records


def find_missing_columns(table: Dataset, manifest: RunManifest) -> list[str]:
    """Return the model's inputs that `table` lacks. OCR never replaces a column of the training table."""
    return _find_missing_inputs(manifest, table.inputs, {TEXT, WORDS}.difference(manifest.columns))


def _find_missing_inputs(manifest: RunManifest, supplied: Collection[str], ocr_inputs: set[str]) -> list[str]:
    available = {*supplied, *(ocr_inputs if IMAGE in supplied else ())}
    return [name for name in manifest.inputs if name not in available]
