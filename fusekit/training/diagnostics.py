"""Measures a model under deployment conditions: its metric with real OCR, and the time of every stage."""

import platform
import time
import timeit
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np

from fusekit.core.console import progress
from fusekit.core.errors import FusekitError, InputError
from fusekit.core.parallel import cores
from fusekit.core.storage.cache import compute_digest
from fusekit.data import documents
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.loader import RecordLoader
from fusekit.data.pages import OCR_REGION_STEPS, Page
from fusekit.data.reader import IMAGE, TEXT, InputReader
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.predictor import Predictor
from fusekit.inference.scoring import score_batch
from fusekit.training.branch_inputs import list_input_names
from fusekit.training.feature_store import FeatureStore
from fusekit.training.plan import TrainingPlan

TIMED_PAGE_COUNT = 5


def evaluate_with_ocr(
    predictor: Predictor, plan: TrainingPlan, cross_validated: bool
) -> dict[str, Any] | None:
    """Return the metric on up to `train.ocr_sample` held-out scans, with supplied text and with OCR."""
    sample_size, reader = plan.config.settings.train.ocr_sample, predictor.reader
    reads_text = any(spec.takes == TEXT and reader.may_ocr(spec) for spec in reader.input_specs)
    reads_only_scans = {IMAGE, TEXT}.issuperset(list_input_names(plan.config))
    if not (sample_size and plan.task.labelled and reads_text and reads_only_scans):
        return None
    scans = (sample for sample in plan.samples if sample.record.inputs.get(IMAGE))
    candidates = [sample for sample in scans if sample.record.inputs.get(TEXT) is not None]
    candidates.sort(key=lambda sample: sample.identity)
    split = "test" if any(sample.split == "test" for sample in candidates) else "val"
    supplied = [sample.record for sample in candidates if sample.split == split][:sample_size]
    if not supplied:
        return None
    if split == "val" and cross_validated:
        return {"reason": "the model was refitted on validation too, and there is no test split."}
    raw = [replace(record, inputs={IMAGE: record.inputs[IMAGE]}) for record in supplied]
    try:
        stream = predictor.map_batches(supplied + raw, partial(score_batch, predictor))
        results = list(progress(stream, "Checking with OCR", 2 * len(raw)))
    except FusekitError as error:
        return {"reason": str(error)}
    if failed := next((result for result in results if result.error), None):
        return {"reason": f"{failed.record.id}: {failed.error}"}
    answers, labels = [result.answer for result in results], [record.label or "" for record in raw]
    return {
        "split": split,
        "count": len(raw),
        "supplied": float(plan.task.scores(answers[: len(raw)], labels).mean()),
        "ocr": float(plan.task.scores(answers[len(raw) :], labels).mean()),
    }


def measure_branch_seconds(features: FeatureStore) -> dict[str, float]:
    """Return the median seconds per page of every step. OCR times come from the page's first reading."""
    branches = [stored.branch for stored in features.branch_features.values()]
    row_count = len(features.sample_indices)
    rows = range(0, row_count, max(1, row_count // TIMED_PAGE_COUNT))[:TIMED_PAGE_COUNT]
    pages = [(features.get_sample(row), int(features.page_indices[row])) for row in rows]
    encoders = [(branch.name, branch.code_key, branch.frozen, branch.input_spec) for branch in branches]
    machine = str(branches[0].hardware), platform.node(), cores(), documents.get_decoding_version()
    key = compute_digest("stages", encoders, machine, [(sample.identity, index) for sample, index in pages])
    # Cached, so that a second run decodes nothing and a sweep's trials report equal times.
    return features.reader.cache.get_or_compute(
        "fitted", key, lambda: _time_branches(features.reader, branches, pages)
    )


def measure_stage_seconds(predictor: Predictor, features: FeatureStore) -> dict[str, float]:
    """Return `measure_branch_seconds` for the branches of `predictor`, and the time of its head."""
    model, reader = predictor.model, predictor.reader
    unused = {f"branch {name}" for name in features.branch_features if name not in model.branches}
    unused |= set() if any(map(reader.may_ocr, reader.input_specs)) else set(OCR_REGION_STEPS)
    try:
        seconds = dict(measure_branch_seconds(features))
    except InputError:  # The data was moved or deleted between `fit` and `save`.
        seconds = {}
    encodings = {name: branch.stack_encodings([None]) for name, branch in model.branches.items()}
    present = dict.fromkeys(encodings, np.array([True]))
    head_seconds = timeit.repeat(
        lambda: model.score_encodings(encodings, present), number=1, repeat=TIMED_PAGE_COUNT
    )
    seconds["fusion and head"] = median(head_seconds)
    return {step: value for step, value in seconds.items() if step not in unused}


def _time_branches(
    reader: InputReader, branches: list[TorchBranch], pages: list[tuple[Sample, int]]
) -> dict[str, float]:
    times: dict[str, list[float]] = defaultdict(list)
    for sample, index in pages:
        with RecordLoader(reader, sample.record) as loader:
            start = time.perf_counter()
            page = Page(loader, index)
            values = [page.get_input(branch.input_spec) for branch in branches]
            times["read"].append(time.perf_counter() - start)
        for step, seconds in page.ocr_seconds.items():
            times[step].append(seconds)
        for branch, value in zip(branches, values, strict=True):
            if value is not None:
                start = time.perf_counter()
                branch.encode_inputs([branch.encoder.prepare(value)])
                times[f"branch {branch.name}"].append(time.perf_counter() - start)
    return {stage: median(seconds) for stage, seconds in times.items() if seconds}
