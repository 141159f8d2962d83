"""Per-document results that do not depend on the labels of a review."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fusekit.core.errors import InputError
from fusekit.core.records import Dataset, Record
from fusekit.data.deduplication.duplicates import Sample, identify_samples
from fusekit.inference.classifier import Classifier
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import DocumentScores

if TYPE_CHECKING:
    from fusekit.training.incremental import IncrementalTrainer


@dataclass(frozen=True)
class DocumentInfo:
    """The result of reading one document.

    Attributes:
        sample: The record with its content hashes.
        scores: The classifier's output, if a classifier read the document.
        is_training_sample: The document is in that classifier's labelled data.
    """

    sample: Sample
    is_blank: bool
    scores: DocumentScores | None = None
    is_training_sample: bool = False


def read_documents(
    source: "Classifier | IncrementalTrainer", dataset: Dataset, records: Sequence[Record]
) -> Iterator[DocumentInfo | InputError]:
    """Encode `records` of `dataset` with `source`, filling the cache. Yield a result or error per record."""
    classifier = source if isinstance(source, Classifier) else None
    training_hashes = {key for row in classifier.run.split for key in row["marks"]} if classifier else set()

    def describe_document(document: EncodedDocument) -> DocumentInfo | InputError:
        if document.error:
            return InputError(document.error)
        samples, errors = identify_samples(replace(dataset, records=[document.record]))
        if errors:
            return InputError(errors[document.record.id])
        try:
            is_blank = all(page.is_blank for page in document.pages)
            scores = classifier.predictor.score_document(document) if classifier else None
        except InputError as error:
            return InputError(str(error))  # A copy, because the traceback references the decoded pages.
        return DocumentInfo(samples[0], is_blank, scores, samples[0].identity in training_hashes)

    encoder = source.predictor if isinstance(source, Classifier) else source
    return encoder.map_documents(records, describe_document)
