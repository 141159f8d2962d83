"""Compare the metric, latency and size of the teacher and student runs."""

import tempfile
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fusekit.core.records import Record
from fusekit.data.reader import IMAGE
from fusekit.evaluation.held_out import get_primary_split
from fusekit.evaluation.statistics import SIGNIFICANCE_LEVEL, run_paired_test
from fusekit.inference.classifier import load
from fusekit.inference.run.directory import Run
from fusekit.training.destination import RUN_FILES
from fusekit.training.plan import TrainingPlan
from fusekit.training.unlabelled import UNLABELLED

TIMING_SAMPLE_SIZE = 24
MAX_METRIC_LOSS = 0.03
"""A larger loss gets a warning even if it is not significant. Absolute for a proportion, else relative."""
MIN_SPEEDUP = 1.1


def compare_runs(
    teacher: Run, student: Run, plan: TrainingPlan, use_ocr: bool, *, allow_remote: bool
) -> dict[str, Any]:
    """Return both runs' measurements, and warnings. `use_ocr` ignores supplied text when timing."""
    split = get_primary_split(student) if get_primary_split(student) in teacher.metrics else None
    # Supplied text is dropped only if training has shown that OCR works on this data.
    image_only = use_ocr and "ocr" in (student.manifest.through_ocr or {})
    records = _select_timing_records(plan, student.manifest.skipped, image_only)
    summary: dict[str, Any] = {"split": split}
    for key, run in (("teacher", teacher), ("small", student)):
        summary[key] = {
            "score": run.metrics[split][run.manifest.metric.name] if split else None,
            "page_seconds": _measure_page_seconds(run, records, allow_remote),
            "bytes": sum(file.stat().st_size for file in run.directory.iterdir() if file.name in RUN_FILES),
        }
    warnings = list_metric_warnings(teacher, student, split) if split else []
    if summary["teacher"]["page_seconds"] < MIN_SPEEDUP * summary["small"]["page_seconds"]:
        warnings.append(f"On {len(records)} documents, the small run was no faster than {teacher.directory}.")
    return summary | {"warnings": warnings}


def list_metric_warnings(teacher: Run, student: Run, split: str) -> list[str]:
    """Return a warning if `student` is worse on `split`, significantly or by more than `MAX_METRIC_LOSS`."""
    metric, columns = student.manifest.metric, student.predictions[split]
    by_identity = dict(zip(*(teacher.predictions[split][key] for key in ("identity", "score")), strict=True))
    indices = [index for index, identity in enumerate(columns["identity"]) if identity in by_identity]
    scores = np.array([columns["score"]], float)[:, indices]
    teacher_scores = np.array([[by_identity[columns["identity"][index]] for index in indices]], float)
    groups = np.array(columns["group"])[indices]
    result = run_paired_test(scores, teacher_scores, groups, is_proportion=metric.is_share)
    loss = -result.mean if metric.higher_is_better else result.mean
    student_value, teacher_value = metric.show(scores.mean()), metric.show(teacher_scores.mean())
    values = f"its {metric.title} is {student_value}, against {teacher_value}"
    remedy = f"Keep {teacher.directory}, or distil with more --unlabelled documents and more --minutes."
    if loss > 0 and result.p_value < SIGNIFICANCE_LEVEL:
        return [f"The small run is clearly worse: {values}. {remedy}"]
    if loss > MAX_METRIC_LOSS * (1 if metric.is_share else abs(teacher_scores.mean())):
        return [f"The small run may be worse: {values}, which is not significant on this sample. {remedy}"]
    return []


def _select_timing_records(
    plan: TrainingPlan, skipped_ids: Collection[str], image_only: bool
) -> list[Record]:
    """Return up to `TIMING_SAMPLE_SIZE` records: test records first, and unlabelled records last."""
    samples = [sample for sample in plan.samples if sample.record.id not in skipped_ids]
    samples.sort(key=lambda sample: (sample.split == UNLABELLED, sample.split != "test", sample.identity))
    records = [sample.record for sample in samples[:TIMING_SAMPLE_SIZE]]
    if not image_only:
        return records
    return [
        replace(row, inputs={IMAGE: row.inputs[IMAGE]}) if row.inputs.get(IMAGE) else row for row in records
    ]


def _measure_page_seconds(run: Run, records: Sequence[Record], allow_remote: bool) -> float:
    """Measure the time per page of `predict` on `records`, on all cores, with early exit and a cold cache."""
    classifier = load(run.directory, allow_remote=allow_remote)
    with tempfile.TemporaryDirectory() as cache_directory:
        classifier.predictor.reader.cache.root = Path(cache_directory)
        list(classifier.stream(records[:2], early_exit=False))  # Warm up the networks and the OCR engine.
        start_time = time.perf_counter()
        page_count = sum(prediction.get("pages_read", 1) for prediction in classifier.stream(records))
        return (time.perf_counter() - start_time) / page_count
