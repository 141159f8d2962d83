"""Pool-based active learning: selects the unlabelled documents that are most useful to label."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fusekit.apps.review.active_learning import compute_uncertainty, reduce_dimensions, select_representatives
from fusekit.apps.review.document_info import DocumentInfo, read_documents
from fusekit.core.config.resolve import Config, load_config
from fusekit.core.console import progress
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.fitting import thin
from fusekit.core.records import Dataset
from fusekit.data.deduplication.duplicates import identify_samples
from fusekit.data.sources import collect_inputs
from fusekit.inference.classifier import Classifier, load

logger = logging.getLogger(__name__)

MAX_CANDIDATES = 4000
MIN_CANDIDATES_PER_SUGGESTION = 4

ErrorHandler = Callable[[str, str], None]


@dataclass(frozen=True)
class Suggestion:
    """A document to label.

    Attributes:
        path: The same `path` as in the output of `predict`.
        guess: The run's prediction, if there is a run.
        confidence: The probability of that prediction, for a single-label task.
    """

    path: str
    guess: str | None = None
    confidence: float | None = None


def suggest(
    pile: Any,
    run: Classifier | str | os.PathLike[str] | None = None,
    *,
    count: int = 40,
    config: str | Path | Mapping[str, Any] | None = None,
    allow_remote: bool = False,
    on_error: Callable[[str, str], None] = lambda path, error: logger.warning("%s: %s", path, error),
) -> list[Suggestion]:
    """Return up to `count` documents of `pile` to label next, in descending order of usefulness.

    The selection is greedy facility location on the model's embeddings. With `run`, documents are weighted
    by uncertainty. Blank documents, duplicates and the run's training samples are never returned.

    Args:
        pile: A directory or table of documents, or any other input of `Classifier.predict`.
        run: A run directory, or the result of `fusekit.load`.
        count: The maximum number of suggestions.
        config: Without `run`, the config whose encoders embed the documents. Defaults to the recommended one.
        allow_remote: Allow an OCR engine to send pages to another machine.
        on_error: Called with the path and error message of every unreadable document.
    """
    if count < 1:
        raise FusekitError(f"count must be 1 or more, not {count}.")
    if run is not None and config is not None:
        raise FusekitError(
            "run and config are mutually exclusive, because a run has its own config. Pass one."
        )
    if isinstance(pile, str | os.PathLike) and "://" not in str(pile) and not Path(pile).exists():
        raise FusekitError(f"{pile}: no such file or directory.")
    if isinstance(run, str | os.PathLike):
        run = load(run, cache=True, allow_remote=allow_remote)
    source = run or load_config(config)
    dataset = _load_candidates(
        pile, source, max(MAX_CANDIDATES, MIN_CANDIDATES_PER_SUGGESTION * count), on_error
    )
    if isinstance(source, Classifier):
        return _suggest_by_uncertainty(source, dataset, count, on_error)
    return _suggest_by_diversity(source, dataset, count, on_error, allow_remote)


def _suggest_by_uncertainty(
    classifier: Classifier, dataset: Dataset, count: int, on_error: ErrorHandler
) -> list[Suggestion]:
    infos = _filter_usable(read_documents(classifier, dataset, dataset.records), dataset, on_error)
    if not (scores := [info.scores for info in infos if info.scores]):
        return []
    weights = np.ones(len(scores))
    if classifier.task.single_label:
        probabilities = np.array([list(score.answer["probabilities"].values()) for score in scores])
        weights = np.where(
            [score.is_out_of_distribution for score in scores], 1, compute_uncertainty(probabilities)
        )
    points = reduce_dimensions(np.stack([score.embedding for score in scores]))
    indices = select_representatives(
        points, weights, np.array([info.is_training_sample for info in infos]), count
    )
    selected = [(infos[index].sample.record.id, scores[index].answer) for index in indices]
    return [
        Suggestion(path, classifier.task.describe(answer), answer.get("confidence"))
        for path, answer in selected
    ]


def _suggest_by_diversity(
    config: Config, dataset: Dataset, count: int, on_error: ErrorHandler, allow_remote: bool
) -> list[Suggestion]:
    from fusekit.training.incremental import IncrementalTrainer  # It imports torch, which a run may not need.

    trainer = IncrementalTrainer(config, dataset, allow_remote=allow_remote)
    infos = _filter_usable(read_documents(trainer, dataset, dataset.records), dataset, on_error)
    if not (extracted := trainer.extract_features([info.sample for info in infos])):
        return []
    embeddings = trainer.compute_embeddings(extracted)
    samples = [info.sample for info in infos if info.sample.identity in embeddings]
    points = reduce_dimensions(np.stack([embeddings[sample.identity] for sample in samples]))
    indices = select_representatives(points, np.ones(len(samples)), np.zeros(len(samples), bool), count)
    return [Suggestion(samples[index].record.id) for index in indices]


def _filter_usable(
    results: Iterable[DocumentInfo | InputError], dataset: Dataset, on_error: ErrorHandler
) -> list[DocumentInfo]:
    """Return the readable, non-blank `results` of the records of `dataset`, and report the errors."""
    infos = []
    for result, record in zip(
        progress(results, "Reading", len(dataset.records)), dataset.records, strict=True
    ):
        if isinstance(result, InputError):
            on_error(record.id, str(result))
        elif not result.is_blank:
            infos.append(result)
    return infos


def _load_candidates(
    inputs: Any, source: Classifier | Config, max_count: int, on_error: ErrorHandler
) -> Dataset:
    """List `inputs`, subsample them evenly to `max_count` records, and remove duplicates."""
    datasets = collect_inputs(
        inputs, source.config.source if isinstance(source, Classifier) else source.source
    )
    combined = Dataset([], {}, is_table=any(dataset.is_table for dataset in datasets))
    for dataset in datasets:
        if isinstance(source, Classifier):
            combined.records += source.admit(dataset)
        else:
            combined.records += dataset.records
            for note in dataset.notes:
                logger.info("%s", note)
        combined.inputs |= dataset.inputs
    if not (total := len(combined.records)):
        raise FusekitError("pile holds no documents. Pass a directory of scans, or a table.")
    combined.records = thin(combined.records, max_count)
    if len(combined.records) < total:
        logger.info("Selecting from a sample of %d of the %d documents.", len(combined.records), total)
    samples, errors = identify_samples(combined)
    for path, error in errors.items():
        on_error(path, error)
    first_by_identity = {sample.identity: sample.record for sample in reversed(samples)}
    combined.records = list(first_by_identity.values())[::-1]
    return combined
