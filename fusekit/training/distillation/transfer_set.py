"""Select the unlabelled pages for distillation, and encode them with the teacher, without OCR."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import cast

import numpy as np
from accelerate import PartialState

from fusekit.core.console import first_few, progress
from fusekit.core.errors import FusekitError
from fusekit.core.parallel import map_parallel
from fusekit.core.records import SPLITS, Record
from fusekit.core.storage.cache import compute_digest
from fusekit.data.deduplication.duplicates import Sample, filter_unseen, serialize_hashes
from fusekit.data.deduplication.image_similarity import compute_sketch
from fusekit.data.deduplication.near_duplicates import Sketch, match_sketches
from fusekit.data.pages import Page
from fusekit.data.reader import PAGE_IMAGE, InputReader
from fusekit.inference.backends.interface import BaseBranch
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.encoding import EncodedDocument, batch_records, encode_documents, open_documents
from fusekit.inference.run.directory import Run
from fusekit.training.feature_store import BranchFeatures, FeatureStore
from fusekit.training.plan import TrainingPlan
from fusekit.training.unlabelled import load_unlabelled_data, select_unlabelled_samples

VALIDATION_FRACTION, MAX_VALIDATION_SIZE = 1 / 8, 300
PROGRESS_TITLES = {"val": "Encoding validation pages", "train": "Encoding training pages"}


def select_transfer_samples(
    plan: TrainingPlan, paths: list[str], max_count: int, reused_run: Run | None
) -> tuple[list[Sample], list[str]]:
    """Split up to `max_count` documents at `paths` into `train` and `val`, and return them with notes.

    The order depends only on content. Test documents are excluded, and `val` contains no labelled document.
    With `reused_run`, the result is only `val`, and excludes the documents that its student was trained on.
    """
    settings = plan.config.settings
    settings = settings.model_copy(update={"data": settings.data.model_copy(update={"unlabelled": paths})})
    dataset = load_unlabelled_data(replace(plan.config, settings=settings), max_count)
    held_out = _get_held_out(plan)
    samples, notes = select_unlabelled_samples(dataset, held_out, "excluded, as the run is scored on them")
    samples.sort(key=lambda sample: compute_digest(sample.group))
    labelled_hashes = [serialize_hashes(sample) for sample in plan.samples if sample.split in SPLITS]
    if reused_run:
        trained_hashes = (reused_run.distillation or {})["learned"]
        _check_no_leakage(held_out, trained_hashes, reused_run)
        samples = _exclude_hashes(samples, trained_hashes + labelled_hashes)
        return [replace(sample, split="val") for sample in samples], []
    val_count = min(MAX_VALIDATION_SIZE, math.ceil(VALIDATION_FRACTION * len(samples)))
    val_groups = {sample.group for sample in _exclude_hashes(samples, labelled_hashes)[:val_count]}
    samples = [replace(sample, split="val" if sample.group in val_groups else "train") for sample in samples]
    return samples, [f"Distillation: {note}" for note in notes]


def _get_held_out(plan: TrainingPlan) -> list[Sample]:
    """Return the samples that the run is scored on: the test split, or else all labelled samples."""
    labelled = [sample for sample in plan.samples if sample.split in SPLITS]
    return [sample for sample in labelled if sample.split == "test"] or labelled


def _exclude_hashes(samples: list[Sample], hashes: list[list[str]]) -> list[Sample]:
    return filter_unseen([{"split": "train", "marks": row} for row in hashes], samples)[0]


def _check_no_leakage(held_out: list[Sample], trained_hashes: list[list[str]], reused_run: Run) -> None:
    unseen = {sample.identity for sample in _exclude_hashes(held_out, trained_hashes)}
    if leaked_ids := [sample.record.id for sample in held_out if sample.identity not in unseen]:
        raise FusekitError(
            f"--reuse: {reused_run.directory} was distilled on {len(leaked_ids):,} of this run's held-out "
            f"documents ({first_few(leaked_ids)}), which would inflate its scores. Distil without --reuse."
        )


def encode_transfer_set(
    plan: TrainingPlan, samples: Sequence[Sample], branches: Sequence[BaseBranch], max_page_count: int
) -> tuple[FeatureStore, list[str]]:
    """Encode the non-blank pages of `samples`, up to about `max_page_count` in `train`, and return notes."""
    reader = InputReader([PAGE_IMAGE], plan.config.ocr, plan.config.settings.documents, cache=True)
    batch_size = plan.branches[0].hardware.batch_size
    held_out_sketches = [sketch for sample in _get_held_out(plan) for sketch in sample.sketches]

    def encode_records(records: list[Record]) -> list[EncodedDocument]:
        with open_documents(reader, records) as documents:
            for document in documents:
                with document.capture_input_error():
                    document.pages = [page for page in document.pages if _is_usable(page, held_out_sketches)]
                document.preprocess_pages(branches)
        encode_documents(reader, documents, [branch for branch in branches if branch.frozen])
        return documents

    def iter_documents(shard: Sequence[Sample], train_limit: int) -> Iterator[tuple[Sample, EncodedDocument]]:
        for split, remaining in (("val", MAX_VALIDATION_SIZE), ("train", train_limit)):
            selected = [sample for sample in shard if sample.split == split]
            batches = batch_records([sample.record for sample in selected], batch_size)
            stream = chain.from_iterable(map_parallel(encode_records, batches))
            documents = progress(stream, PROGRESS_TITLES[split], len(selected))
            for document, sample in zip(documents, selected, strict=True):
                yield sample, document
                if (remaining := remaining - len(document.pages)) <= 0:
                    break

    state = PartialState()
    if (process_count := state.num_processes) > 1:
        # Every process caches the encodings of its shard, and then reads all shards from the cache.
        shard = samples[state.process_index :: process_count]
        for _ in iter_documents(shard, max_page_count // process_count):
            pass
        state.wait_for_everyone()
    features = {branch.name: BranchFeatures(cast(TorchBranch, branch)) for branch in branches}
    usable_samples: list[Sample] = []
    sample_indices, page_indices, unreadable_ids = [], [], []
    for sample, document in iter_documents(samples, max_page_count):
        if document.error:
            unreadable_ids.append(sample.record.id)
        elif document.pages:
            sample_indices += [len(usable_samples)] * len(document.pages)
            page_indices += [page.index for page in document.pages]
            usable_samples.append(sample)
            for name, branch_features in features.items():
                branch_features.extend(document.items[name])
    for branch_features in features.values() if usable_samples else ():
        branch_features.finalize()
    indices = np.array([sample_indices, page_indices], int)
    store = FeatureStore(reader, usable_samples, indices[0], indices[1], features)
    note = f"Distillation: skipped as unreadable: {len(unreadable_ids):,} ({first_few(unreadable_ids)})."
    return store, [note] if unreadable_ids else []


def _is_usable(page: Page, held_out_sketches: Sequence[Sketch]) -> bool:
    """Reject a blank page, and a held-out page inside a multi-page file, which file deduplication misses."""
    if page.is_blank or not page.get_input_key(PAGE_IMAGE):
        return False
    values = compute_sketch(page.get_input(PAGE_IMAGE)) if page.page_count > 1 else None
    return values is None or not match_sketches(held_out_sketches, {"page": Sketch(values)})
