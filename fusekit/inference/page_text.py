"""`fusekit.read`: the text of each page, as a model receives it."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fusekit.core.config.layers import Overrides
from fusekit.core.config.resolve import build_layers
from fusekit.core.errors import InputError
from fusekit.core.options import configure_component
from fusekit.core.parallel import map_parallel
from fusekit.core.records import Record
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import OPENING, PAGE_OPENING, PAGE_TEXT, InputReader
from fusekit.data.sources import collect_inputs
from fusekit.inference.run.directory import CONFIG_FILE

logger = logging.getLogger(__name__)


def read(
    inputs: Any, *, config: str | Path | None = None, overrides: Overrides = (), allow_remote: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield `path`, `page`, `text`, `source`, `turned` and `blank` for every page, or `path` and `error`.

    Args:
        inputs: The same types as for `Classifier.predict`.
        config: A config file or run directory that provides the OCR settings.
        overrides: Config keys to change, such as `{"ocr.languages": "deu+eng"}`.
        allow_remote: Allow an OCR engine that sends pages to another machine.
    """
    layers = build_layers(
        Path(config, CONFIG_FILE) if config and Path(config).is_dir() else config, overrides
    )
    engine = configure_component("ocr", layers.get_component_table("ocr"), ("ocr",), layers.resolve_path)
    # With a `text.opening` branch, OCR processes each page as two regions.
    branches = layers.values.get("branches", {}).values() if config else ()
    has_opening = any(branch.get("input") == OPENING and branch.get("enabled", True) for branch in branches)
    input_specs = [PAGE_TEXT, PAGE_OPENING] if has_opening else [PAGE_TEXT]
    reader = InputReader(input_specs, engine, allow_remote=allow_remote)
    datasets = collect_inputs(inputs, {})
    for note in (note for dataset in datasets for note in dataset.notes):
        logger.info(note)
    records = [record for dataset in datasets for record in dataset.records]
    # One work item per page, so that a single long document uses every core.
    pages = (page for record in records for page in _list_pages(reader, record))
    return map_parallel(lambda page: _read_page(reader, *page), pages, reader.get_thread_count(records))


def _list_pages(reader: InputReader, record: Record) -> list[tuple[Record, int]]:
    """Pair `record` with each of its page indices. An unreadable record gets one pair and an `error`."""
    try:
        with RecordLoader(reader, record) as loader:
            return [(record, index) for index in range(loader.count_pages())]
    except InputError as error:
        return [(replace(record, error=str(error)), 0)]


def _read_page(reader: InputReader, record: Record, index: int) -> dict[str, Any]:
    if record.error:
        return {"path": record.id, "error": record.error}
    try:
        with RecordLoader(reader, record) as loader:
            page = Page(loader, index)
            content = {"text": page.get_text() or "", "source": page.text_source, "blank": page.is_blank}
            return {"path": record.id, "page": index + 1, **content, "turned": page.rotation}
    except InputError as error:
        return {"path": record.id, "error": f"page {index + 1}: {error}"}
