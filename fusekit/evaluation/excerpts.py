"""Find a run's records by content hash, and extract their thumbnails and text prefixes."""

import logging
from collections.abc import Collection
from typing import NamedTuple

from PIL.Image import Image

from fusekit.core.config.schema import DocumentsSection
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.options import configure_component
from fusekit.core.records import Dataset, Record
from fusekit.data.deduplication.duplicates import identify_samples
from fusekit.data.loader import RecordLoader
from fusekit.data.reader import IMAGE, TEXT, WORDS, InputReader, InputSpec
from fusekit.data.sources import DataLike, load_data
from fusekit.inference.run.directory import Run

logger = logging.getLogger(__name__)

THUMBNAIL_SIZE = (420, 520)
MAX_TEXT_LENGTH = 240


class Excerpt(NamedTuple):
    """A thumbnail of a record's first page and a prefix of its text. `None` marks an absent input."""

    image: Image | None
    text: str | None


def find_excerpts(
    run: Run, identities: Collection[str], data: DataLike, *, allow_remote: bool
) -> dict[str, Excerpt]:
    """Return excerpts by content hash, for the `identities` in `data` or, by default, in the run's source."""
    dataset = _load_dataset(run, data)
    samples, _ = identify_samples(dataset)
    records = {sample.identity: sample.record for sample in samples if sample.identity in identities}
    if not records:
        raise FusekitError("--data contains none of the run's mispredicted records. Pass its training data.")
    settings = DocumentsSection(**run.table["documents"] | {"max_pages": 1})
    ocr_spec = configure_component("ocr", run.table["ocr"], ("ocr",))
    reader = InputReader(_create_input_specs(run, dataset), ocr_spec, settings, allow_remote=allow_remote)
    excerpts = {}
    for identity, record in records.items():
        try:
            excerpts[identity] = _read_excerpt(reader, record)
        except InputError as error:
            logger.warning("%s: %s", record.id, str(error))
    return excerpts


def _load_dataset(run: Run, data: DataLike) -> Dataset:
    source = run.table["data"].get("source", {})
    if data is not None:
        return load_data(data, source)
    if not source:
        raise FusekitError(f"{run.directory} has no data.source. Pass its training data as --data.")
    try:
        return configure_component("sources", source, ("data", "source")).build().load()
    except (FusekitError, OSError) as error:
        raise FusekitError(f"data.source cannot be loaded ({error}). Pass its new path as --data.") from None


def _create_input_specs(run: Run, dataset: Dataset) -> list[InputSpec]:
    """Return specs for the first image, the run's text inputs (including word boxes) and its table cells."""
    kinds = {IMAGE: "image", TEXT: "text"} | dataset.inputs
    inputs = dict.fromkeys(TEXT if name == WORDS else name for name in run.manifest.inputs)
    images = [name for name, kind in dataset.inputs.items() if kind == "image"]
    return [
        InputSpec(tuple(images[:1]), IMAGE),
        InputSpec(tuple(name for name in inputs if kinds.get(name) == "text"), TEXT),
        InputSpec(tuple(name for name in inputs if kinds.get(name) == "value"), "values"),
    ]


def _read_excerpt(reader: InputReader, record: Record) -> Excerpt:
    with RecordLoader(reader, record) as loader:
        [page] = loader.sample_pages()
        image, text, cells = (page.get_input(spec) if spec.inputs else None for spec in reader.input_specs)
    if image is not None:
        image = image.copy()
        image.thumbnail(THUMBNAIL_SIZE)
    segments = [f"{column} = {cell}" for column, cell in (cells or {}).items() if cell is not None]
    segments += [] if text is None else [" ".join(text.split(maxsplit=MAX_TEXT_LENGTH))]
    joined = " · ".join(segments)
    ellipsis = "…" if len(joined) > MAX_TEXT_LENGTH else ""
    return Excerpt(image, joined[:MAX_TEXT_LENGTH] + ellipsis if segments else None)
