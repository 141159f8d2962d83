"""Distinguishes a table of photos, whose text is a separate column, from a table of scans, which need OCR."""

from collections.abc import Sequence
from contextlib import suppress

from fusekit.core.errors import InputError
from fusekit.core.records import File
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.data import documents
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.documents.orientation import detect_orientation
from fusekit.data.inputs import get_file_key
from fusekit.data.reader import IMAGE

SAMPLE_SIZE = 24


def has_photo_majority(samples: Sequence[Sample]) -> bool:
    """Return whether most of up to `SAMPLE_SIZE` images of `samples` contain no printed text."""
    images = (
        sample.record.inputs.get(IMAGE) for sample in sorted(samples, key=lambda sample: sample.identity)
    )
    files = [file for file in images if isinstance(file, File)][:SAMPLE_SIZE]
    key = compute_digest("photos", documents.get_decoding_version(), list(map(get_file_key, files)))
    return Cache().get_or_compute("fitted", key, lambda: 2 * sum(map(_has_printed_text, files)) < len(files))


def _has_printed_text(file: File) -> bool:
    with suppress(InputError), documents.Document(file) as document:
        return detect_orientation(document.render_view(0).image).has_print
    return False
