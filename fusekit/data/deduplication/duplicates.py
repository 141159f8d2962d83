"""Identifies records by content hash, to drop duplicates and keep related records in one split."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from fusekit.core.console import first_few
from fusekit.core.errors import InputError
from fusekit.core.interfaces.tasks import Task
from fusekit.core.parallel import map_chunked
from fusekit.core.records import SPLITS, Dataset, File, Record, TextFile
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.data.deduplication.near_duplicates import Sketch, find_near_duplicates, match_sketches
from fusekit.data.documents.limits import as_input_error
from fusekit.data.inputs import get_file_digest, normalize_text
from fusekit.data.reader import IMAGE

HASH_LENGTH = 32
TEXT_HASH_PREFIX = "text "
MIN_LINKING_TEXT_LENGTH = 30
"""Shorter texts may be equal by chance, so they do not link rows."""


@dataclass(slots=True)
class Sample:
    """A record with its content hashes, group and split.

    Attributes:
        identity: A hash that is equal for exact duplicates.
        content_hashes: `identity`, then the hashes of its files and texts. A shared hash links two samples.
        group: The id of its connected component under shared hashes, near duplicates and given groups.
        sketches: The sketches of its files, which a run saves to recognise near duplicates.
        is_near_duplicate: Whether another file shows the same document. It is false for one file per set.
    """

    record: Record
    identity: str
    content_hashes: tuple[str, ...]
    split: str | None = None
    group: str = ""
    sketches: tuple[Sketch, ...] = ()
    is_near_duplicate: bool = False

    @property
    def label(self) -> str:
        return self.record.label or ""


def identify_samples(dataset: Dataset) -> tuple[list[Sample], dict[str, str]]:
    """Hash the records of `dataset`. Return the samples, and error messages by id for unreadable ones."""

    def try_identify(record: Record) -> Sample | tuple[str, str]:
        try:
            return _identify_record(record, dataset)
        except InputError as error:
            return record.id, str(error)

    results = map_chunked(try_identify, dataset.records, 64, "Hashing")
    samples = [result for result in results if isinstance(result, Sample)]
    _disambiguate_trivial_samples(samples)
    _drop_boilerplate_hashes(samples)
    return samples, dict(result for result in results if isinstance(result, tuple))


def _identify_record(record: Record, dataset: Dataset) -> Sample:
    if record.error:
        raise InputError(record.error)
    # In a directory, sidecar text is derived from the document, so it does not affect the identity.
    is_image_only = not dataset.is_table and IMAGE in record.inputs
    content: dict[str, str] = {}
    hashes, has_text = [], False
    for name, value in record.inputs.items():
        if value is None or (is_image_only and name != IMAGE):
            continue
        if isinstance(value, File) and not isinstance(value, TextFile):
            content[name] = get_file_digest(value)[:HASH_LENGTH]
            hashes.append(content[name])
            continue
        with as_input_error():
            raw_text = value if isinstance(value, str) else value.text()
        text = content[name] = " ".join(normalize_text(raw_text).split())
        if dataset.inputs.get(name) == "value":
            with suppress(ArithmeticError):  # One program writes 3.0 where another writes 3.
                content[name] = str(Decimal(text).normalize())
        elif text:
            has_text = True
            if len(text) >= MIN_LINKING_TEXT_LENGTH:
                hashes.append(TEXT_HASH_PREFIX + compute_digest(text)[:HASH_LENGTH])
    if not hashes and not has_text:
        return Sample(record, compute_digest(record.label, content), (), record.split)
    identity = hashes[0] if len(content) == len(hashes) == 1 else compute_digest(content)[:HASH_LENGTH]
    return Sample(record, identity, tuple(dict.fromkeys([identity, *hashes])), record.split)


def _disambiguate_trivial_samples(samples: Sequence[Sample]) -> None:
    """Give unique identities to samples without files or text, whose values may be equal by chance."""
    occurrences: Counter[str] = Counter()
    for sample in (sample for sample in samples if not sample.content_hashes):
        occurrences[sample.identity] += 1
        sample.identity = compute_digest(sample.identity, occurrences[sample.identity])[:HASH_LENGTH]
        sample.content_hashes = (sample.identity,)


def _drop_boilerplate_hashes(samples: Sequence[Sample]) -> None:
    """Remove the hashes of texts that many samples share, such as a disclaimer, so that they link none."""
    counts = Counter(key for sample in samples for key in sample.content_hashes[1:])
    max_count = max(5, len(samples) / 50)
    boilerplate = {key for key in counts if counts[key] > max_count and key.startswith(TEXT_HASH_PREFIX)}
    for sample in samples if boilerplate else ():
        identity, *hashes = sample.content_hashes
        sample.content_hashes = (identity, *(key for key in hashes if key not in boilerplate))


def _get_split_rank(sample: Sample) -> int:
    return SPLITS.index(sample.split) if sample.split in SPLITS else -1


def drop_duplicates(samples: Sequence[Sample], task: Task | None = None) -> tuple[list[Sample], list[str]]:
    """Keep one sample per identity, or none if `task` cannot join conflicting labels. Also return notes."""
    samples_by_identity = defaultdict(list)
    for sample in samples:
        samples_by_identity[sample.identity].append(sample)
    kept, duplicate_ids, conflicts = [], [], []
    for duplicates in samples_by_identity.values():
        # A human label takes precedence over a pseudo-label.
        trusted = [sample for sample in duplicates if not sample.record.train_only] or duplicates
        # The duplicate in the later split is kept, so that a given test split keeps its size.
        representative = max(trusted, key=_get_split_rank)
        if len(labels := sorted({sample.label for sample in trusted})) == 1:
            kept.append(representative)
        elif task and (joined := task.join(labels)):
            kept.append(replace(representative, record=replace(representative.record, label=joined)))
        else:
            conflicts.append(" = ".join(f"{sample.record.id} ({sample.label})" for sample in duplicates))
            continue
        duplicate_ids += [sample.record.id for sample in duplicates if sample is not representative]
    notes = []
    if duplicate_ids:
        notes.append(f"Duplicates counted once: {len(duplicate_ids)} ({first_few(duplicate_ids)}).")
    if near_duplicate_ids := [sample.record.id for sample in kept if sample.is_near_duplicate]:
        notes.append(
            "Near duplicates (the same page in another size, format or scan), kept in the split of their "
            f"original: {len(near_duplicate_ids)} ({first_few(near_duplicate_ids)})."
        )
    if conflicts:
        notes.append(f"Identical but with different labels, so left out: {first_few(conflicts, 20)}.")
    return kept, notes


def assign_groups(samples: Sequence[Sample]) -> None:
    """Set a common `group` on `samples` that a shared hash, a near duplicate or a given group connects."""
    links, sketches = find_near_duplicates(_collect_files(samples), Cache())
    originals = _find_components(links)
    for sample in samples:
        links += [(sample.identity, key) for key in sample.content_hashes]
        if sample.record.group is not None:
            links.append((sample.identity, f"group {sample.record.group}"))
    groups = _find_components(links)
    for sample in samples:
        sample.group = groups[sample.identity]
        sample.sketches = tuple(sketches[key] for key in sample.content_hashes if key in sketches)
        sample.is_near_duplicate = any(originals.get(key, key) != key for key in sample.content_hashes)


def _collect_files(samples: Sequence[Sample]) -> dict[str, File]:
    """Return the non-text files of `samples` by content hash, sorted so that file names have no effect."""
    inputs = (value for sample in samples for value in sample.record.inputs.values())
    files = (value for value in inputs if isinstance(value, File) and not isinstance(value, TextFile))
    return dict(sorted({file.digest[:HASH_LENGTH]: file for file in files}.items()))


def _find_components(links: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Map every node in `links` to the smallest node name in its connected component."""
    names = sorted({name for link in links for name in link})
    node_indices = {name: index for index, name in enumerate(names)}
    edges = np.array([node_indices[name] for link in links for name in link], int).reshape(-1, 2)
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(len(names), len(names)))
    _, components = connected_components(graph, directed=False)
    _, first_indices = np.unique(components, return_index=True)
    return {name: names[index] for name, index in zip(names, first_indices[components], strict=True)}


def find_split_overlaps(samples: Sequence[Sample]) -> list[Sample]:
    """Return the `samples` whose group also occurs in a later split (train < val < test)."""
    last_ranks: dict[str, int] = defaultdict(int)
    for sample in samples:
        last_ranks[sample.group] = max(last_ranks[sample.group], _get_split_rank(sample))
    return [sample for sample in samples if 0 <= _get_split_rank(sample) < last_ranks[sample.group]]


def get_group_hashes(record: Record) -> list[str]:
    """Return the hash of `record.group` in a list, which is empty if it has no group."""
    return [] if record.group is None else [compute_digest("group", record.group)[:HASH_LENGTH]]


def filter_unseen(split: list[dict], samples: list[Sample]) -> tuple[list[Sample], dict[str, int]]:
    """Return the `samples` unrelated to the training rows of `split`, and the excluded counts by reason."""
    trained_hashes = {key for row in split if row["split"] != "test" for key in row["marks"]}
    if references := [Sketch.parse(key) for key in sorted(trained_hashes) if key.startswith(Sketch.PREFIX)]:
        _, sketches = find_near_duplicates(_collect_files(samples), Cache(writable=False), with_rescans=False)
        trained_hashes |= match_sketches(references, sketches)
    # Test rows overlap the training rows only in a run with `data.keep_overlaps`.
    test_identities = {row["marks"][0] for row in split if row["split"] == "test"}
    unseen, excluded_counts = [], {"learned": 0, "of a learned group": 0}
    for sample in samples:
        is_test = sample.identity in test_identities
        if not is_test and trained_hashes.intersection(sample.content_hashes):
            excluded_counts["learned"] += 1
        elif not is_test and trained_hashes.intersection(get_group_hashes(sample.record)):
            excluded_counts["of a learned group"] += 1
        else:
            unseen.append(sample)
    return unseen, excluded_counts


def serialize_hashes(sample: Sample) -> list[str]:
    """Return the hashes and sketches that a run saves for `sample`, under `marks` in `split.json`."""
    return [*sample.content_hashes, *get_group_hashes(sample.record), *map(Sketch.serialize, sample.sketches)]
