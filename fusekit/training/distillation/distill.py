"""Implement `fusekit.distill`."""

import logging
import math
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from accelerate import Accelerator

from fusekit.core.config.layers import Overrides
from fusekit.core.errors import FusekitError
from fusekit.core.storage.cache import compute_digest
from fusekit.core.storage.permissions import list_record_files
from fusekit.data.deduplication.duplicates import serialize_hashes
from fusekit.data.reader import TEXT
from fusekit.data.sources import DataLike
from fusekit.inference.backends.conversion import get_numpy_weights
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.run.directory import DISTILLATION_FILE, WEIGHTS_FILE, Run, get_staging_path, write_json
from fusekit.models.device import Hardware
from fusekit.training import destination, distributed
from fusekit.training.cascade import DISTILLED_ENCODER_KIND
from fusekit.training.distillation.comparison import compare_runs
from fusekit.training.distillation.early_exit import restrict_early_exit
from fusekit.training.distillation.feature_matching import train_student
from fusekit.training.distillation.student_plan import (
    STUDENT_BRANCH,
    create_student_plan,
    list_image_branches,
    select_teacher_branches,
)
from fusekit.training.distillation.transfer_set import encode_transfer_set, select_transfer_samples
from fusekit.training.feature_store import FeatureStore
from fusekit.training.plan import TrainingPlan
from fusekit.training.trainer import fit_plan, start_accelerator, to_absolute_paths

logger = logging.getLogger(__name__)

DEFAULT_MINUTES = 8.0
MIN_PAGE_COUNT, MIN_RECOMMENDED_PAGE_COUNT = 8, 500
CPU_PAGES_PER_MINUTE, GPU_PAGES_PER_MINUTE = 500, 2500
"""Transfer set size per minute of `minutes`. On a CPU, encoding that many takes about as long as training."""
MIN_SAMPLE_LIMIT = 2000
"""Lower bound of the transfer set limit, which leaves enough validation pages for any `minutes`."""

PathLike = str | os.PathLike[str]


@distributed.isolate_accelerate_state()
def distill(
    run: PathLike,
    *,
    unlabelled: PathLike | Sequence[PathLike],
    out: PathLike | None = None,
    minutes: float = DEFAULT_MINUTES,
    data: DataLike = None,
    reuse: PathLike | None = None,
    overrides: Overrides = (),
    resume: bool = False,
    overwrite: bool = False,
    allow_remote: bool = False,
) -> Classifier:
    """Distil the large frozen image encoders of `run` into one small encoder, and save the resulting run.

    `run.distillation` of the result contains the measurements of both runs, and any warnings.

    Args:
        run: The teacher's run directory.
        unlabelled: One or more directories or tables of in-domain documents. They are not read by OCR.
        out: The output run directory. Defaults to a new directory under `runs/`.
        minutes: The time limit of student training, excluding teacher encoding and refitting the head.
        data: The teacher's labelled data, if it has moved or was in memory.
        reuse: A distilled run whose student encoder is copied, without training.
        overrides: Config keys to change in the new run, such as `{"train.device": "cpu"}`.
        resume: Continue an interrupted distillation from its last checkpoint.
        overwrite: Replace the run at `out`, once the new run is complete.
        allow_remote: Allow an OCR engine to send the labelled pages to another machine.
    """
    if not (paths := to_absolute_paths(unlabelled)):
        raise FusekitError("--unlabelled is empty. Pass a directory or table of unlabelled documents.")
    if not 0 < minutes < math.inf:
        raise FusekitError(f"--minutes must be a finite number above 0, not {minutes:g}.")
    name = f"{Run(run).directory.resolve().name}-small"
    directory = Path(out) if out else destination.get_default_output_directory(name, resume=resume)
    destination.check_destination(directory, resume=resume, overwrite=overwrite)
    reused_run = Run(reuse) if reuse else None
    teacher = load(run, device="cpu", allow_remote=allow_remote)
    teacher.run.require_records("distil it")
    replaced = select_teacher_branches(teacher)
    encoder_table = _get_encoder_table(directory, reused_run)
    plan = create_student_plan(teacher, replaced, encoder_table, data, overrides, allow_remote=allow_remote)
    settings = plan.config.settings
    hardware = Hardware.select_device(settings.train.device, settings.train.precision)
    accelerator = start_accelerator(plan, directory)
    if hardware.device.type != "cpu":
        teacher = load(run, device=hardware.device.type, allow_remote=allow_remote)
    pages_per_minute = CPU_PAGES_PER_MINUTE if hardware.device.type == "cpu" else GPU_PAGES_PER_MINUTE
    max_page_count = max(MIN_SAMPLE_LIMIT, round(pages_per_minute * minutes))
    samples, selection_notes = select_transfer_samples(plan, paths, max_page_count, reused_run)

    identity = plan.compute_identity()
    identity["config"] |= {"--minutes": minutes, "the teacher": compute_digest(teacher.run.info)}
    identity["data"] = compute_digest(identity["data"], [sample.identity for sample in samples])
    distributed.check_same_job(identity)
    if resume and destination.is_finished(directory):
        _check_finished_run(directory, identity)
        return load(directory, allow_remote=allow_remote)

    logger.info("Distilling %s of %s, on %s.", ", ".join(replaced), run, hardware)
    _log_messages(logging.INFO, plan.notes + selection_notes)
    sources = [*plan.list_data_paths(), *map(Path, paths)]
    sources += list_record_files(sample.record for sample in samples)
    with destination.open_staging_directory(
        directory, identity, accelerator, resume=resume, sources=sources
    ) as staging_directory:
        model = teacher.predictor.model
        branches = [model.branches[name] for name in list_image_branches(model)]
        branches += [] if reused_run else [_create_student_branch(plan, hardware, accelerator)]
        timestamps = [time.perf_counter()]
        features, encoding_notes = encode_transfer_set(plan, samples, branches, max_page_count)
        _log_messages(logging.INFO, encoding_notes)
        timestamps.append(time.perf_counter())
        if reused_run:
            summary = {key: (reused_run.distillation or {})[key] for key in ("pages", "history", "learned")}
        else:
            summary = _fit_student(features, replaced, plan, minutes, accelerator, staging_directory)
        timestamps.append(time.perf_counter())

        plan = replace(plan, notes=plan.notes + selection_notes + encoding_notes)
        for branch in plan.branches:
            branch.is_validated_on_unlabelled = branch.name == STUDENT_BRANCH
        student = fit_plan(plan, accelerator, staging_directory)
        if accelerator.is_main_process:
            max_loss = settings.predict.max_loss
            summary |= restrict_early_exit(teacher.predictor, student.predictor, features, max_loss)
            student.write(staging_directory)
            # The summary is written before the comparison too, so that the measured size includes it.
            write_json(staging_directory / DISTILLATION_FILE, summary, indent=None)
            use_ocr = not any(sample.record.inputs.get(TEXT) for sample in samples)
            student_run = Run(staging_directory)
            summary |= compare_runs(teacher.run, student_run, plan, use_ocr, allow_remote=allow_remote)
            summary["warnings"] += _list_size_warnings(summary["pages"])
            durations = np.diff([*timestamps, time.perf_counter()]).tolist()
            summary["seconds"] = dict(zip(("teacher", "training", "refit"), durations, strict=True))
            write_json(staging_directory / DISTILLATION_FILE, summary | {"identity": identity}, indent=None)
            _log_messages(logging.WARNING, summary["warnings"])
    return load(directory, allow_remote=allow_remote)


def _check_finished_run(directory: Path, identity: dict[str, Any]) -> None:
    if not (summary := Run(directory).distillation):
        raise FusekitError(f"{directory} was not distilled. Use --overwrite or another --out.")
    destination.check_resumable(summary["identity"], identity, directory)
    logger.info("%s is already finished.", directory)


def _get_encoder_table(output_directory: Path, reused_run: Run | None) -> dict[str, Any]:
    """Return the `branches.student.encoder` table of the new run's config."""
    if reused_run is None:
        weights_path = get_staging_path(output_directory) / WEIGHTS_FILE
        return {"kind": DISTILLED_ENCODER_KIND, "weights": str(weights_path)}
    if not reused_run.distillation:
        raise FusekitError(f"--reuse: {reused_run.directory} is not an output of `fusekit distill`.")
    weights_path = reused_run.directory.resolve() / WEIGHTS_FILE
    return reused_run.table["branches"][STUDENT_BRANCH]["encoder"] | {"weights": str(weights_path)}


def _create_student_branch(plan: TrainingPlan, hardware: Hardware, accelerator: Accelerator) -> TorchBranch:
    """Create a trainable student branch, initialized from its backbone's pretrained weights."""
    config = plan.config.branches[STUDENT_BRANCH]
    encoder = replace(config.encoder, options=config.encoder.options | {"weights": None})
    student = TorchBranch(STUDENT_BRANCH, replace(config, encoder=encoder, frozen=False), hardware)
    with accelerator.main_process_first():
        student.setup(student.encoder.fit([]), pretrained=True)
    return student


def _fit_student(
    features: FeatureStore,
    teacher_branches: list[str],
    plan: TrainingPlan,
    minutes: float,
    accelerator: Accelerator,
    directory: Path,
) -> dict[str, Any]:
    """Train the student, save its weights in `directory`, and return its history and training hashes."""
    if (page_count := len(features.get_rows("train"))) < MIN_PAGE_COUNT:
        raise FusekitError(
            f"--unlabelled is too small: it has {page_count} training pages, excluding blank pages, "
            f"unreadable files and test duplicates. Provide {MIN_RECOMMENDED_PAGE_COUNT} or more."
        )
    _log_messages(logging.WARNING, _list_size_warnings(page_count))
    seed, checkpoint_path = plan.config.settings.train.seed, directory / destination.STUDENT_CHECKPOINT_FILE
    history = train_student(features, teacher_branches, seed, 60 * minutes, accelerator, checkpoint_path)
    if accelerator.is_main_process:
        # `fit_plan` loads the student from this file, which the complete run's weights then overwrite.
        weights = get_numpy_weights(features.branch_features[STUDENT_BRANCH].branch.encoder)
        (directory / WEIGHTS_FILE).write_bytes(safetensors.numpy.save(weights))
    accelerator.wait_for_everyone()
    hashes = [serialize_hashes(sample) for sample in features.samples if sample.split == "train"]
    return {"pages": page_count, "history": history, "learned": hashes}


def _log_messages(level: int, messages: list[str]) -> None:
    for message in messages:
        logger.log(level, "%s", message)


def _list_size_warnings(page_count: int) -> list[str]:
    warning = (
        f"--unlabelled is too small to help much: {page_count:,} pages were distilled on, and "
        f"{MIN_RECOMMENDED_PAGE_COUNT} or more are recommended. `fusekit train fast` needs none."
    )
    return [warning] if page_count < MIN_RECOMMENDED_PAGE_COUNT else []
