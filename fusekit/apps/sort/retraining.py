"""Build a training set from sorted directories and from the runs that sorted them."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fusekit.apps.sort.inbox import list_record_paths, resolve_parent
from fusekit.apps.sort.journal import SORT_LOG, Journal, SortEntry
from fusekit.apps.sort.provenance import read_provenance
from fusekit.apps.sort.store import DocumentStore
from fusekit.core.errors import FusekitError
from fusekit.core.records import Dataset, Record, Split
from fusekit.data.deduplication.duplicates import Sample, assign_groups, identify_samples
from fusekit.inference.run.directory import Run

HELD_OUT_SPLITS = ("val", "test")


def read_sort_history(directories: Iterable[str | os.PathLike[str]]) -> "SortHistory | None":
    """Return the history of the sorted ones among `directories` and their children, or `None` if none is."""
    history = SortHistory(directories)
    return history if history.journals else None


class SortHistory:
    """The label history of the sorted directories among `directories` and their direct children.

    Attributes:
        journals: By sorted directory, its log, in the order of `directories`.
    """

    def __init__(self, directories: Iterable[str | os.PathLike[str]]) -> None:
        roots = [Path(directory).expanduser().resolve() for directory in directories]
        logs = [log for root in roots for prefix in ("", "*/") for log in root.glob(prefix + SORT_LOG)]
        self._indexes = {log.parent: read_provenance(log.parent) for log in logs}
        self.journals = {
            directory: index.journal
            for directory, index in self._indexes.items()
            if index.journal.entries or index.describe_damage()
        }
        actions = (action for journal in self.journals.values() for action in journal.actions.values())
        self._random_sample = {sha256 for action in actions for sha256 in action.sample}

    def list_runs(self) -> list[Run]:
        """Return, per directory, the most recent run that sorted into it and still exists."""
        runs = filter(None, map(_find_last_run, self.journals.values()))
        return list({run.directory: run for run in runs}.values())

    def rename_labels(self, labels: Iterable[str], after: Path | None = None) -> list[str]:
        """Apply to `labels` the class renames of all directories, or of those that follow `after`."""
        labels, directories = list(labels), list(self.journals)
        for directory in directories[directories.index(after) + 1 if after else 0 :]:
            labels = list(map(self.journals[directory].resolve_labels(labels).__getitem__, labels))
        return labels

    def relabel_dataset(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with the names that later sorted directories gave to its classes."""
        records, indices_by_directory = list(dataset.records), defaultdict(list)
        for index, record in enumerate(records):
            if record.label:
                indices_by_directory[self._find_directory(record)].append(index)
        for directory, indices in indices_by_directory.items():
            labels = self.rename_labels((str(records[index].label) for index in indices), directory)
            for index, label in zip(indices, labels, strict=True):
                records[index] = replace(records[index], label=label)
        return replace(dataset, records=records)

    def assign_splits(self, dataset: Dataset, runs: Sequence[Run]) -> Dataset:
        """Restore the splits that `runs` gave to their examples, and assign splits to the sorted files.

        Model labels may be wrong and manual moves are biased towards errors, so both are training-only.
        Review labels include correct predictions, so they also calibrate. Its groups are biased towards
        easy documents, so only its random sample is scored.
        """
        self._log_class_renames()
        samples, unreadable = identify_samples(dataset)
        assign_groups(samples)
        guesses = [sample for sample in samples if sample.record.train_only]
        examples: list[Sample] = []
        corrections: list[Sample] = []
        entries = {}
        for sample in samples:
            if not sample.record.train_only:
                if entry := self._find_entry(sample.record):
                    entries[id(sample)] = entry
                (corrections if entry else examples).append(sample)
        _restore_splits(examples, runs)
        notes = _release_held_out(examples, guesses, corrections)
        renames = {
            old: new for journal in self.journals.values() for old, new in journal.class_renames.items()
        }
        notes += [f'The class "{old}" has been renamed to "{new}".' for old, new in renames.items()]
        corrected_ids = {sample.identity for sample in corrections}
        examples = [sample for sample in examples if sample.identity not in corrected_ids]
        # A guess adds nothing to a group that a person labelled, and would leak a held-out group.
        labelled_groups = {sample.group for sample in examples + corrections}
        guesses = [sample for sample in guesses if sample.group not in labelled_groups]

        reviewed = [sample for sample in corrections if entries[id(sample)].by == "person"]
        checked_directories = {
            self._find_directory(sample.record)
            for sample in corrections
            if entries[id(sample)].by == "model" and entries[id(sample)].label is not None
        }
        # Unchecked guesses would reinforce the model's errors, but are retained for a class with no example.
        known_labels = {sample.label for sample in examples + reviewed}
        unchecked_ids = {
            sample.identity
            for sample in guesses
            if sample.label in known_labels and self._find_directory(sample.record) not in checked_directories
        }
        if unchecked_ids:
            guesses = [sample for sample in guesses if sample.identity not in unchecked_ids]
            notes.append(
                f"Left out, as the model's own guesses: {len(unchecked_ids)}. They are learned once a file "
                "that was moved from one class directory to another shows that they were checked."
            )

        reviewed_ids = {sample.identity for sample in reviewed}
        random_ids = {
            sample.identity for sample in corrections if entries[id(sample)].sha256 in self._random_sample
        }
        picked_ids = reviewed_ids - random_ids
        # Without any fixed split, all splits are drawn at random, unless few samples could be scored.
        has_fixed_splits = picked_ids or any(sample.record.split for sample in examples)
        split: Split | None = "train" if has_fixed_splits else None
        records = [replace(sample.record, split=sample.record.split or split) for sample in examples]
        for sample in corrections + guesses:
            train_only, picked = sample.identity not in reviewed_ids, sample.identity in picked_ids
            records.append(replace(sample.record, split=split, train_only=train_only, picked=picked))
        records += [record for record in dataset.records if record.id in unreadable]
        if not runs and (guesses or len(reviewed_ids) < len(corrections)):
            notes.append(self._describe_missing_run())
        notes.append(
            f"Learned from the sorted files: {len(corrections)} that a person placed, and {len(guesses)} "
            "that are where the model put them."
        )
        has_test_split = any(sample.record.split == "test" for sample in examples)
        scored_count = 0 if has_test_split else len(reviewed_ids & random_ids)
        notes.append(_describe_scoring(len(examples), scored_count))
        return replace(dataset, records=records, notes=dataset.notes + notes)

    def _log_class_renames(self) -> None:
        """Log the directory renames that the new run's labels depend on, so that a later rename chains."""
        for directory, index in self._indexes.items():
            if index.has_unlogged_renames:
                store = DocumentStore(directory, None)
                with suppress(OSError), store.acquire_lock():  # Training data may be read-only.
                    store.refresh()

    def _find_directory(self, record: Record) -> Path | None:
        """Return the sorted directory that contains the file of `record`, if any."""
        path = next(iter(list_record_paths(record)), None)
        return path and next(
            (parent for parent in path.parent.resolve().parents if parent in self.journals), None
        )

    def _find_entry(self, record: Record) -> SortEntry | None:
        """Return the log entry of the file of `record`, unless it was an example before any sort."""
        if not (directory := self._find_directory(record)):
            return None
        path = resolve_parent(next(iter(list_record_paths(record)))).relative_to(directory)
        entry = self._indexes[directory].get_provenance(path.as_posix()).entry
        return entry if entry and (entry.source or not entry.action) else None

    def _describe_missing_run(self) -> str:
        runs = [entry.run for journal in self.journals.values() for entry in journal.entries if entry.run]
        cause = f"{runs[-1]}, which sorted these files, is gone" if runs else "The sort log names no run"
        return (
            f"{cause}, so that run's examples and settings are not carried over. "
            "To use them, name its config and add its data with another --data."
        )


def _find_last_run(journal: Journal) -> Run | None:
    renames = journal.class_renames
    for directory in dict.fromkeys(entry.run for entry in reversed(journal.entries) if entry.run):
        with suppress(FusekitError):
            run = Run(directory)
            predicted = {
                label
                for entry in journal.entries
                if entry.run == directory
                if (label := entry.label or entry.guess)
            }
            labels = {*run.labels, *journal.resolve_labels(run.labels).values()}
            # The run may since have been overwritten by a model with other classes.
            if not predicted or any(renames.get(label, label) in labels for label in predicted):
                return run
    return None


def _restore_splits(examples: Sequence[Sample], runs: Sequence[Run]) -> None:
    splits = {key: row["split"] for run in runs for row in run.split for key in row["marks"]}
    for sample in examples:
        if matches := [splits[key] for key in sample.content_hashes if key in splits]:
            sample.record = replace(sample.record, split=matches[0])


def _release_held_out(
    examples: Sequence[Sample], guesses: Sequence[Sample], corrections: Sequence[Sample]
) -> list[str]:
    """If a held-out example was corrected, move all sorted held-out examples to `train`. Return notes.

    Moving only the corrected ones would remove only the errors from the score.
    """
    held_out = [sample for sample in examples if sample.record.split in HELD_OUT_SPLITS]
    corrected_groups = {sample.group for sample in corrections}
    if corrected_groups.isdisjoint(sample.group for sample in held_out):
        return []
    sorted_groups = corrected_groups | {sample.group for sample in guesses}
    released = [sample for sample in held_out if sample.group in sorted_groups]
    for sample in released:
        sample.record = replace(sample.record, split="train")
    return [f"Held out before, but since sorted and reviewed, so now learned: {len(released)}."]


def _describe_scoring(example_count: int, random_sample_count: int) -> str:
    if random_sample_count:
        suffix = f", and on the {example_count} examples labelled before sorting" if example_count else ""
        return f"The scores rest on the {random_sample_count} files of a review's random sample{suffix}."
    if example_count:
        return (
            f"The scores rest on held-out examples, of the {example_count} labelled before sorting, "
            "and on no sorted file."
        )
    return (
        "There is no score, since guesses, earlier mistakes and a review's groups would give a false one. "
        "For a score, do a review's random check, or add labelled examples with another --data."
    )
