"""Assigns samples to splits: given splits are kept, and others are seeded, stratified and group-aware."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import mode

from fusekit.core.config.schema import DataSection
from fusekit.core.console import first_few
from fusekit.core.errors import ConfigError, FusekitError
from fusekit.core.interfaces.tasks import Task
from fusekit.core.records import Record
from fusekit.core.storage.cache import compute_digest
from fusekit.data.deduplication.duplicates import Sample, assign_groups, drop_duplicates, find_split_overlaps

SampleGroup = list[Sample]
StrataFunction = Callable[[Sequence[str]], Sequence[Sequence[str]]]
"""The signature of `Task.strata`."""


def assign_splits(
    samples: Sequence[Sample], settings: DataSection, task: Task
) -> tuple[list[Sample], list[str]]:
    """Return the included `samples` with their `split` set, and notes about the excluded ones."""
    notes = []
    if unlabelled := [sample for sample in samples if not sample.label]:
        if len(unlabelled) == len(samples):
            raise FusekitError("the data has no labels. Use a directory per class, or a column named label.")
        notes.append(f"No label, so left out: {_summarize_samples(unlabelled)}.")
    included = [
        replace(sample, split=None if settings.folds else sample.split) for sample in samples if sample.label
    ]
    given_splits = {sample.split for sample in included}
    keep_overlaps = settings.keep_overlaps and given_splits != {None}
    # Groups are assigned first, since a duplicate that will be dropped may link two of them.
    assign_groups(included)
    if not keep_overlaps:
        included, duplicate_notes = drop_duplicates(included, task)
        notes += duplicate_notes
    if given_splits == {None}:
        _draw_splits(included, settings, task.strata)
    else:
        notes += _complete_given_splits(included, settings, task.strata, keep_overlaps)
        included = [sample for sample in included if sample.split]
    _check_training_groups(included, notes)
    return included, notes


def _summarize_samples(samples: Sequence[Sample]) -> str:
    return f"{len(samples)} ({first_few(sample.record.id for sample in samples)})"


def check_split_sizes(settings: DataSection, records: Sequence[Record]) -> None:
    """Raise `ConfigError` if `data.train` and `data.val` exceed the number of `records`."""
    if not (settings.folds or any(record.split for record in records)):
        _compute_split_sizes(settings, len(records))


def _compute_split_sizes(settings: DataSection, total: int) -> tuple[int, int]:
    train, val = _resolve_count(settings.train, total), _resolve_count(settings.val, total)
    if train + val > total + (isinstance(settings.train, float) and isinstance(settings.val, float)):
        raise ConfigError(
            f"data.train and data.val ask for {train} + {val} records, and there are {total}. "
            "Lower them, or give fractions such as 0.7 and 0.15."
        )
    return train, val


def _draw_splits(samples: list[Sample], settings: DataSection, get_strata: StrataFunction) -> None:
    if settings.folds:
        folds = assign_folds(samples, settings.folds, settings.split_seed, get_strata)
        for sample, fold in zip(samples, folds, strict=True):
            sample.split = "test" if fold == settings.fold and not sample.record.train_only else "train"
        _split_off_validation([sample for sample in samples if sample.split == "train"], settings, get_strata)
        return
    train, val = _compute_split_sizes(settings, len(samples))
    sizes = {"train": train, "val": val, "test": len(samples)}
    _allocate_groups(samples, settings.split_seed, get_strata, sizes)


def _complete_given_splits(
    samples: list[Sample], settings: DataSection, get_strata: StrataFunction, keep_overlaps: bool
) -> list[str]:
    """Remove overlaps between the given splits, add a missing validation split, and return notes."""
    notes = []
    if unassigned := [sample for sample in samples if sample.split is None]:
        notes.append(f"No split given, so used for training: {_summarize_samples(unassigned)}.")
    for sample in samples:
        if sample.split is None or sample.record.train_only:
            sample.split = "train"
    if overlaps := find_split_overlaps(samples):
        action = "kept as asked" if keep_overlaps else "so left out"
        notes.append(
            f"Same file or group as a record in a later split, {action}: {_summarize_samples(overlaps)}."
        )
        for sample in () if keep_overlaps else overlaps:
            sample.split = None
    if not any(sample.split == "val" for sample in samples):
        _split_off_validation([sample for sample in samples if sample.split == "train"], settings, get_strata)
    return notes


def _split_off_validation(samples: list[Sample], settings: DataSection, get_strata: StrataFunction) -> None:
    val = _resolve_count(settings.val, len(samples))
    if samples and val >= len(samples):
        raise ConfigError(f"data.val asks for {val} of {len(samples)} training records. Lower it.")
    sizes = {"train": len(samples) - val, "val": len(samples)}
    _allocate_groups(samples, settings.split_seed, get_strata, sizes)


def _resolve_count(amount: float, total: int) -> int:
    return amount if isinstance(amount, int) else round(amount * total)


def _group_by_stratum(
    samples: Sequence[Sample], seed: int, get_strata: StrataFunction
) -> dict[str, list[SampleGroup]]:
    """Return the groups per stratum, in an order that depends only on `seed` and their content."""
    sample_strata = get_strata([sample.label for sample in samples])
    sizes = Counter(name for names in sample_strata for name in names)
    groups, votes = defaultdict(list), defaultdict(list)
    for sample, names in zip(samples, sample_strata, strict=True):
        groups[sample.group].append(sample)
        # A sample in several strata counts in its rarest, since frequent strata balance without help.
        votes[sample.group].append(min(sorted(names), key=sizes.__getitem__))
    groups_by_stratum = defaultdict(list)
    for name in sorted(groups, key=lambda name: compute_digest(seed, name)):
        groups_by_stratum[mode(sorted(votes[name]))].append(groups[name])
    return dict(sorted(groups_by_stratum.items()))


def _allocate_groups(
    samples: Sequence[Sample], seed: int, get_strata: StrataFunction, sizes: dict[str, int]
) -> None:
    """Fill the splits in `sizes` from evenly interleaved strata, so that every split is stratified."""
    ordered_groups: list[tuple[float, SampleGroup]] = []
    for groups in _group_by_stratum(samples, seed, get_strata).values():
        groups.sort(key=lambda group: not any(sample.record.train_only for sample in group))
        total, offset = sum(map(len, groups)), 0
        for group in groups:
            must_train = not offset or any(sample.record.train_only for sample in group)
            ordered_groups.append((-1 if must_train else (offset + len(group) / 2) / total, group))
            offset += len(group)
    ordered_groups.sort(key=lambda entry: entry[0])
    counts: Counter[str] = Counter()
    for position, group in ordered_groups:
        name = "train" if position < 0 else next(name for name, size in sizes.items() if counts[name] < size)
        counts[name] += len(group)
        for sample in group:
            sample.split = name


def assign_folds(
    samples: Sequence[Sample], fold_count: int, seed: int, get_strata: StrataFunction
) -> list[int]:
    """Return a stratified fold index per sample, equal within a group."""
    groups = (group for groups in _group_by_stratum(samples, seed, get_strata).values() for group in groups)
    fold = {group[0].group: index % fold_count for index, group in enumerate(groups)}
    return [fold[sample.group] for sample in samples]


def _check_training_groups(samples: Sequence[Sample], notes: list[str]) -> None:
    if not any(sample.split == "train" for sample in samples):
        raise FusekitError(" ".join(["no record is left to train on.", *notes]))
    if len({sample.group for sample in samples if sample.split != "test"}) < 2:
        raise FusekitError(
            "all training records are in one group, linked by the group column or a common file, so "
            "none can be held out. Correct the groups, or empty the cells that name a placeholder file."
        )
