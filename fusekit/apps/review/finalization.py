"""Finalises a review: trains and saves a run, and files the unreviewed documents with it."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from fusekit.apps.review.documents import ReviewDocument, ReviewSnapshot
from fusekit.apps.review.model import ReviewModel
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.training_job import TrainingJob, find_missing_classes
from fusekit.apps.sort.batch import move_documents
from fusekit.apps.sort.label_store import LabelStore
from fusekit.apps.sort.naming import fold_name
from fusekit.core.console import first_few
from fusekit.core.errors import FusekitError
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.prediction import Prediction

logger = logging.getLogger(__name__)


@dataclass
class ReviewFinalizer:
    """Runs the finalisation steps, and passes their progress messages to `on_progress`.

    Attributes:
        classifier: The run that the review started from, if any.
        inbox_record_ids: The inbox's records at the start of the review. `--move` removes only these.
    """

    model: ReviewModel
    store: LabelStore
    options: ReviewOptions
    classifier: Classifier | None
    inbox_record_ids: Collection[str]
    on_progress: Callable[[str], None]

    def finalize_review(self, snapshot: ReviewSnapshot, unusable_ids: Collection[str]) -> dict[str, Any]:
        """Save a run, and file the unreviewed documents as one undoable action. Return the page's summary."""
        job = self.model.create_job(snapshot, unusable_ids)
        if (saved := self._train_run(job, snapshot) if job else self.classifier) is None:
            raise FusekitError("a model needs two classes to tell apart. Label some documents of each first.")
        classifier, warning = self._select_classifier(saved, snapshot)
        if warning:
            logger.warning("%s", warning)
        unreviewed = [document for document in snapshot.documents.values() if not document.is_reviewed]
        # A part with an uncertain boundary may not be a whole document, so it is left for the user.
        pending = [
            document for document in unreviewed if not (document.entry and document.entry.doubtful_pages)
        ]
        predictions = self._predict_documents(classifier, pending, snapshot)
        if any(not prediction.error for prediction in predictions):
            self.store.file_predictions(predictions, classifier.run.directory)
        if self.options.move:
            self.on_progress("Moving the pile's files")
            for filing in move_documents(classifier, snapshot.inbox, snapshot.root, self.inbox_record_ids):
                if filing.error:
                    logger.warning("%s stays in the inbox: %s", filing.path, filing.error)
        counts = Counter({"filed": 0, "unsure": len(unreviewed) - len(pending), "failed": 0})
        for prediction in predictions:
            counts["failed" if prediction.error else "filed" if prediction.label else "unsure"] += 1
            if prediction.error:
                logger.error("%s: %s", prediction.path, prediction.error)
        logger.info(
            "%s filed %d documents into %s, and was unsure of %d.",
            classifier.run.directory,
            counts["filed"],
            snapshot.root,
            counts["unsure"],
        )
        return {"run": str(saved.run.directory), "warning": warning, **counts}

    def _train_run(self, job: TrainingJob, snapshot: ReviewSnapshot) -> Classifier:
        # These import torch, and the page must start without that delay.
        from fusekit.training.datasets import load_training_data
        from fusekit.training.destination import get_default_output_directory
        from fusekit.training.trainer import train

        settings = self.model.get_settings()
        options, previous, output_directory = self.options, self.classifier, self.options.out
        if output_directory and previous and output_directory.resolve() == previous.run.directory.resolve():
            _, dataset = load_training_data(settings.config, job.data)
            labels = [record.label for record in dataset.records if record.label] + job.overrides[
                "data.classes"
            ]
            if find_missing_classes(labels, previous.labels, snapshot.class_renames):
                output_directory = None  # Only the previous run has those classes, so it is not overwritten.
        output_directory = output_directory or get_default_output_directory("review", resume=False)
        train(
            settings.source,
            data=job.data,
            out=output_directory,
            overrides=job.overrides,
            overwrite=options.overwrite,
            allow_remote=options.allow_remote,
        )
        options.overwrite = bool(options.out)  # The next finalisation replaces this run.
        return load(output_directory, cache=True, allow_remote=options.allow_remote)

    def _select_classifier(
        self, saved: Classifier, snapshot: ReviewSnapshot
    ) -> tuple[Classifier, str | None]:
        """Return the classifier to file with, and a warning if `saved` lacks a class."""
        previous, renames = self.classifier, snapshot.class_renames
        if previous and (missing := find_missing_classes(saved.labels, previous.labels, renames)):
            return previous, (
                f"The new run lacks {first_few(missing)}, as the examples of {previous.run.directory} were "
                "not found. So that run filed the rest. Train again with --data for each folder of examples."
            )
        if missing := find_missing_classes(saved.labels, snapshot.classes, renames):
            return (
                saved,
                f"The run does not know {first_few(missing)}. Label examples of each, and finish again.",
            )
        return saved, None

    def _predict_documents(
        self, classifier: Classifier, documents: Sequence[ReviewDocument], snapshot: ReviewSnapshot
    ) -> list[Prediction]:
        """Predict `documents`, abstaining where the user deselected the document from the predicted class."""

        def get_class_key(label: str) -> str:
            return fold_name(snapshot.class_renames.get(label, label))

        actions = self.store.list_actions()
        rejected = {
            (sha256, get_class_key(label)) for action in actions for sha256, label in action.unticked.items()
        }
        stream = classifier.stream(
            [document.record for document in documents], min_confidence=classifier.threshold
        )
        predictions = []
        for prediction, document in zip(stream, documents, strict=True):
            if prediction.label and (document.sha256, get_class_key(prediction.label)) in rejected:
                prediction |= {"label": None, "reason": f"you left it out of {prediction.label}"}
            predictions.append(prediction)
            self.on_progress(f"Filing {len(predictions):,} of {len(documents):,}")
        return predictions
