"""Implement `Classifier.evaluate`: score a run on labelled data, excluding its training records."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

from fusekit.core.config.resolve import BaseConfig
from fusekit.core.console import progress
from fusekit.core.errors import FusekitError
from fusekit.core.interfaces.tasks import Answer
from fusekit.core.metrics import compute_metrics
from fusekit.core.records import Dataset, Record
from fusekit.data.deduplication.duplicates import Sample, drop_duplicates, filter_unseen, identify_samples
from fusekit.data.labels import normalize_labels
from fusekit.data.sources import DataLike, load_data
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.input_validation import find_missing_columns, validate_dataset
from fusekit.inference.predictor import Predictor
from fusekit.inference.run.directory import Run
from fusekit.inference.segmentation.stack_metrics import (
    ReferenceDocument,
    SegmentationMetrics,
    build_segmentation_answers,
)

logger = logging.getLogger(__name__)

SEGMENTATION_BATCH_SIZE = 500


class RecordResult(NamedTuple):
    """A record's `answer` from all inputs, its early-exit answer, and its abstention `reason` or `error`."""

    record: Record
    answer: Answer
    early_exit_answer: Answer | None = None
    reason: str | None = None
    error: str | None = None


def evaluate_run(run: Run, config: BaseConfig, predictor: Predictor, data: DataLike) -> dict[str, Any]:
    """Return the metrics on the test split of `data`, or on all of `data` if it has no splits."""
    task = predictor.postprocessor.task
    dataset = normalize_labels(_load_dataset(run, config, data), task)
    records = validate_dataset(dataset, run.manifest, predictor.reader)
    if any(record.split for record in records):
        records = [record for record in records if record.split == "test"]
        if not records:
            raise FusekitError("the data has splits, but none named test. Pass one split's directory.")
    labelled = [record for record in records if record.label and not record.train_only]
    if not labelled:
        raise FusekitError("the data has no labels to score. Use class directories or a label column.")
    samples, errors = identify_samples(replace(dataset, records=labelled))
    unseen, excluded_counts = filter_unseen(run.split, samples)
    excluded_counts["unlabelled"] = len(records) - len(labelled)
    if not config.settings.data.keep_overlaps:
        distinct, notes = drop_duplicates(unseen, task)
        excluded_counts["duplicates"], unseen = len(unseen) - len(distinct), distinct
        for note in notes:
            logger.info("%s", note)
    if not unseen and _has_leave_one_out_scores(run, drop_duplicates(samples, task)[0]):
        logger.info("The run was trained on all of these records, so these are its leave-one-out scores.")
        return run.metrics["test"] | {"unsure": {}, "early_exit": None, "left_out": {}, "errors": errors}
    records, segmentation_metrics = [sample.record for sample in unseen], SegmentationMetrics()
    if task.labelled:
        stream = predictor.map_batches(records, partial(score_batch, predictor))
    else:
        stream = _score_segmentation(predictor, records, segmentation_metrics)
    results = list(progress(stream, "Scoring", len(records)))
    errors |= {result.record.id: result.error for result in results if result.error}
    if not (results := [result for result in results if not result.error]):
        causes = "".join(f"\n  {record_id}: {cause}" for record_id, cause in errors.items())
        excluded_counts["unreadable"] = len(errors)
        counts = ", ".join(f"{count} {reason}" for reason, count in excluded_counts.items() if count)
        raise FusekitError(f"no record remains to score. Excluded: {counts}.{causes}")
    stacks = {} if task.labelled else {"stacks": segmentation_metrics.compute()}
    return _summarize_results(predictor, results) | stacks | {"left_out": excluded_counts, "errors": errors}


def score_batch(predictor: Predictor, documents: Sequence[EncodedDocument]) -> list[RecordResult]:
    """Score fully encoded `documents` with all branches, and simulate early exit by masking later stages."""
    postprocessor, cascade = predictor.postprocessor, predictor.cascade
    results = {}
    for index, scores in enumerate(predictor.score_documents(documents)):
        if scores:
            with (document := documents[index]).capture_input_error():
                reason = postprocessor.build_prediction(document, scores, 0).reason
                results[index] = RecordResult(document.record, scores.answer, reason=reason)
    pending = [index for index in results if postprocessor.can_exit_early(documents[index])]
    for stage in cascade.accumulate_stages():
        masked_branches = predictor.model.branches.keys() - stage
        stage_scores = predictor.score_documents([documents[index] for index in pending], masked_branches)
        for index, scores in zip(pending, stage_scores, strict=True):
            if scores and cascade.should_exit(scores):
                results[index] = results[index]._replace(early_exit_answer=scores.answer)
        pending = [index for index in pending if results[index].early_exit_answer is None]
    return [
        RecordResult(document.record, {}, error=document.error) if document.error else results[index]
        for index, document in enumerate(documents)
    ]


def _score_segmentation(
    predictor: Predictor, records: list[Record], metrics: SegmentationMetrics
) -> Iterator[RecordResult]:
    """Concatenate `records` into stacks, segment those, update `metrics`, and yield per-record results."""

    def create_reference(document: EncodedDocument) -> ReferenceDocument | RecordResult:
        if not document.error:
            with document.capture_input_error():
                scores = predictor.score_document(document)
                return ReferenceDocument("", *predictor.postprocessor.extract_scored_pages(document, scores))
        return RecordResult(document.record, {}, error=document.error)

    items = predictor.map_documents(records, create_reference)
    for batch in batched(zip(records, items, strict=True), SEGMENTATION_BATCH_SIZE):
        yield from (item for _, item in batch if isinstance(item, RecordResult))
        if readable := [(record, item) for record, item in batch if isinstance(item, ReferenceDocument)]:
            readable_records, references = zip(*readable, strict=True)
            exact_match_rates = metrics.update(predictor.postprocessor, references).tolist()
            yield from map(RecordResult, readable_records, build_segmentation_answers(exact_match_rates))


def _has_leave_one_out_scores(run: Run, samples: list[Sample]) -> bool:
    """Return whether `samples`, none of which is unseen, include every record of the run's test scores."""
    if not (columns := run.predictions.get("test")):
        return False
    keys = {
        (digest, sample.label) for sample in samples for digest in (sample.identity, *sample.content_hashes)
    }
    hashes_by_identity = {row["marks"][0]: row["marks"] for row in run.split}
    return all(
        any((digest, label) in keys for digest in hashes_by_identity[identity])
        for identity, label in zip(columns["identity"], columns["label"], strict=True)
    )


def _load_dataset(run: Run, config: BaseConfig, data: DataLike) -> Dataset:
    """Load `data`, with the training source's options if it has the same path."""
    options, source = config.source, run.table["data"].get("source", {})
    if isinstance(data, str | Path) and "path" in source and Path(data).resolve() == Path(source["path"]):
        options = source | options
    dataset = load_data(data, options, labelled=config.task.component.labelled, training=False)
    if dataset.is_table and (missing := find_missing_columns(dataset, run.manifest)):
        # Column role inference drops columns that are empty or look like ids, even if the run needs them.
        unfiltered = load_data(data, options, labelled=False)
        if len(unfiltered.records) == len(dataset.records) and unfiltered.inputs.keys() >= set(missing):
            records = [
                replace(record, inputs={**record.inputs, **{name: row.inputs[name] for name in missing}})
                for record, row in zip(dataset.records, unfiltered.records, strict=True)
            ]
            inputs = dataset.inputs | {name: unfiltered.inputs[name] for name in missing}
            return Dataset(records, inputs, is_table=True)
    return dataset


def _summarize_results(predictor: Predictor, results: list[RecordResult]) -> dict[str, Any]:
    task, labels = predictor.postprocessor.task, [result.record.label or "" for result in results]
    metrics = compute_metrics(task, [result.answer for result in results], labels)
    metrics["unsure"] = dict(Counter(result.reason.split(":")[0] for result in results if result.reason))
    metrics["early_exit"] = None
    if thresholds := predictor.cascade.thresholds:
        scores = task.scores([result.early_exit_answer or result.answer for result in results], labels)
        metrics["early_exit"] = {
            "threshold": next(iter(thresholds.values())),
            task.metric.name: float(scores.mean()),
            "skipped": sum(result.early_exit_answer is not None for result in results) / len(results),
        }
    return metrics
