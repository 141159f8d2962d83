"""Implement `fusekit.explain`."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.interfaces.tasks import Task
from fusekit.core.records import Record
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import Page
from fusekit.data.reader import IMAGE, TEXT, WORDS, InputReader, InputSpec
from fusekit.evaluation.explanation import occlusion
from fusekit.evaluation.explanation.ablation import AblationScorer
from fusekit.evaluation.explanation.results import Explanation
from fusekit.evaluation.explanation.summary import format_summary
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import BLANK_PAGE_REASON
from fusekit.inference.predictor import PredictOptions, Predictor

MAX_INPUT_LENGTHS = {TEXT: (20_000, "characters"), WORDS: (4_000, "words")}


def explain(
    run: Classifier | str | os.PathLike[str],
    file: Any,
    *,
    page: int | None = None,
    row: int | None = None,
    early_exit: bool = True,
    allow_remote: bool = False,
) -> Explanation:
    """Attribute a document's predicted label to branches, and to image regions, words and table cells.

    The prediction equals that of `predict`. Nothing is written to the cache.

    Args:
        run: A run directory or a `Classifier`.
        file: A single input, in any form that `Classifier.predict` accepts.
        page: The 1-based page to explain in isolation. By default, the document's label is explained, on the
            page with the highest probability for it.
        row: The 1-based record number, if `file` is a table.
        early_exit: If false, read every input even when an early cascade stage is confident.
        allow_remote: Allow an OCR engine to send pages to another machine.
    """
    classifier = run if isinstance(run, Classifier) else load(run)
    if type(classifier.task).log_odds is Task.log_odds:
        raise FusekitError(
            f'task.kind="{classifier.config.task.kind}" predicts no label to explain. '
            "`explain` requires a task that implements `log_odds`."
        )
    record, reader = _select_record(classifier, file, row), classifier.predictor.reader
    allow_remote = allow_remote or reader.ocr.allow_remote
    # A new reader has no cache, unlike the classifier's.
    reader = InputReader(reader.input_specs, reader.ocr.spec, reader.settings, allow_remote=allow_remote)
    predictor = replace(classifier.predictor, reader=reader)
    try:
        with RecordLoader(reader, record) as loader:
            if page is not None and not 1 <= page <= (page_count := loader.count_pages()):
                raise InputError(f"there is no page {page}. Pass a --page from 1 to {page_count}.")
            pages = loader.sample_pages() if page is None else [Page(loader, page - 1)]
            options = PredictOptions(early_exit=early_exit)
            return _explain_document(predictor, EncodedDocument(record, pages), options, classifier.threshold)
    except InputError as error:
        raise InputError(f"{record.id}: {error}") from None


def _explain_document(
    predictor: Predictor, document: EncodedDocument, options: PredictOptions, threshold: float
) -> Explanation:
    [prediction] = predictor.predict_batch([document], [options])
    if prediction.error or not (scores := predictor.score_document(document)).branch_subset:
        raise InputError(prediction.error or "none of the model's inputs is present")
    label = max(prediction.probabilities, key=prediction.probabilities.__getitem__)
    page_probabilities = [answer["probabilities"][label] for answer in scores.page_answers]
    page_row = page_probabilities.index(max(page_probabilities))
    page = document.pages[page_row]
    explanation = Explanation(
        path=prediction.path,
        label=label,
        confidence=prediction.probabilities[label],
        probabilities=prediction.probabilities,
        reason=prediction.reason,
        page=page.index + 1,
        pages=page.page_count,
        branches=[],
    )
    if prediction.reason != BLANK_PAGE_REASON:
        scorer = AblationScorer(predictor, document, label)
        explanation.branches = scorer.compute_shapley_values()
        explanation.notes += _describe_scope(explanation, len(document.pages))
        for spec in dict.fromkeys(branch.input_spec for branch in scorer.loaded_branches):
            _add_evidence(explanation, page, spec, partial(scorer.compute_occlusion_effects, page_row, spec))
        explanation.evidence.sort(key=lambda item: -item.weight)
    input_types = {name: branch.input_spec.takes for name, branch in predictor.model.branches.items()}
    threshold = threshold if predictor.postprocessor.task.single_label else 0
    explanation.summary = format_summary(explanation, input_types, threshold)
    return explanation


def _describe_scope(explanation: Explanation, loaded_page_count: int) -> Iterator[str]:
    """Yield end-user notes for a multi-page document and for branches that early exit skipped."""
    if loaded_page_count > 1:
        yield (
            f"Every figure is the whole document's, from {loaded_page_count} of its {explanation.pages} "
            f"pages. The parts shown are those of page {explanation.page}, which speaks most for the "
            "label."
        )
    elif explanation.pages > 1:
        yield f"Every figure is from page {explanation.page} of {explanation.pages} alone."
    if skipped := [branch.name for branch in explanation.branches if branch.skipped]:
        yield (
            f"The model was sure early, so like predict it skipped these branches: {', '.join(skipped)}. "
            "--no-early-exit explains the answer from all of them."
        )


def _select_record(classifier: Classifier, file: Any, row: int | None) -> Record:
    records = classifier.records(file)
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else "the input"
    if not records:
        raise FusekitError(f"{name} contains no record to explain. Pass a document or a table.")
    if row is None and len(records) > 1:
        raise FusekitError(f"{name} contains {len(records)} records. Pass a single file, or a table's --row.")
    if row is not None and not 1 <= row <= len(records):
        raise FusekitError(f"{name} has no row {row}. Pass a --row from 1 to {len(records)}.")
    return records[(row or 1) - 1]


def _add_evidence(
    explanation: Explanation, page: Page, spec: InputSpec, compute_effects: occlusion.EffectFunction
) -> None:
    """Occlude the features of the `spec` input of `page`, if present, and record them in `explanation`."""
    value: Any = page.get_input(spec)
    if value is None:
        return
    name = WORDS if spec.takes == WORDS else ", ".join(spec.inputs)
    if spec.takes in MAX_INPUT_LENGTHS:
        max_length, unit = MAX_INPUT_LENGTHS[spec.takes]
        if len(value) > max_length:
            value = value[:max_length]
            explanation.notes.append(f"{name} is long, so only its first {max_length:,} {unit} were weighed.")
    if spec.takes == IMAGE:
        explanation.pictures[name] = value
        explanation.evidence += occlusion.attribute_regions(name, value, compute_effects)
    elif spec.takes == TEXT:
        explanation.texts[name] = value
        explanation.evidence += occlusion.attribute_words(name, value, compute_effects)
    elif spec.takes == WORDS:
        explanation.pictures[name] = page.loader.get_view(page.index).image
        explanation.texts[name] = " ".join(word.text for word in value)
        explanation.evidence += occlusion.attribute_word_boxes(name, value, compute_effects)
    elif spec.takes == "values":
        explanation.evidence += occlusion.attribute_cells(name, value, compute_effects)
    else:
        explanation.notes.append(f"{name} is read as a whole file, so it has a share but no parts.")
