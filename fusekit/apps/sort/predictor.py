"""Classify, and optionally split, the files of an inbox."""

from collections.abc import Iterator, Sequence

from fusekit.core.errors import FusekitError
from fusekit.core.records import Record
from fusekit.inference.classifier import Classifier
from fusekit.inference.prediction import Part
from fusekit.inference.segmentation.separators import SeparatorPaths


class SortPredictor:
    """A single-label `classifier`, with the prediction options of `fusekit.sort`."""

    def __init__(
        self,
        classifier: Classifier,
        min_confidence: float | None = None,
        early_exit: bool = True,
        split: bool = False,
        separators: SeparatorPaths = (),
    ) -> None:
        if not classifier.task.single_label:
            raise FusekitError(
                f'sort requires a single-label task; task.kind is "{classifier.config.task.kind}". '
                f"Use `fusekit {'split' if split else 'predict'}`, or train a classification run."
            )
        if separators and not split:
            raise FusekitError("--separator requires --split. Add --split, or remove --separator.")
        self.classifier, self._early_exit = classifier, early_exit
        self._min_confidence = classifier.threshold if min_confidence is None else min_confidence
        self._splitter = None
        if split:
            self._splitter = classifier.splitter(min_confidence=self._min_confidence, separators=separators)

    def predict_parts(self, records: Sequence[Record]) -> Iterator[list[Part]]:
        """Yield the documents in every record's file. Without `split`, that is the whole file."""
        if self._splitter:
            return self._splitter.split_records(records)
        stream = self.classifier.stream(
            records, min_confidence=self._min_confidence, early_exit=self._early_exit
        )
        return ([Part(prediction, first_page=1, last_page=prediction.get("pages"))] for prediction in stream)
