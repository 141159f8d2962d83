"""Contract check for sources."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from fusekit.core.records import SPLITS, Dataset, File, InputKind, Record
from fusekit.core.registry import get_plugin_registry
from fusekit.testing.under_test import ComponentUnderTest

UNSUPPORTED_LOCATION = "missing-directory/data.unsupported"


def check_source(component: str | type, location: str | Path | None = None, /, **options: Any) -> None:
    """Check a source on a small dataset, reading all of its files.

    Args:
        component: A registered name, or the class.
        location: A value of `--data`, which `locate` must accept.
        **options: The source's options, which override those that `locate` returns.
    """
    source_class: Any = component
    if isinstance(component, str):
        source_class = get_plugin_registry().get_registration("sources", component).load_class()
    located = {} if location is None else source_class.locate(str(location), True)
    if located is None:
        raise AssertionError(f"{source_class.__name__}: `locate` rejected {location}.")
    subject = ComponentUnderTest("sources", component, {**located, **options})
    assert_true = subject.assert_true
    with subject.report_errors("`locate` of an unsupported location"):
        is_rejected = source_class.fallback or source_class.locate(UNSUPPORTED_LOCATION, True) is None
    assert_true(is_rejected, f"`locate` accepts {UNSUPPORTED_LOCATION}. It must return `None`.")
    with subject.report_errors("`load`"):
        source = subject.spec.build()
        source.check()
        dataset, reloaded = source.load(), subject.saved.build().load()
    subject.check_version(source)
    assert_true(isinstance(dataset, Dataset), "`load` must return a fusekit.Dataset.")
    assert_true(dataset.records, "`load` returned no records.")
    for name, kind in dataset.inputs.items():
        assert_true(kind in get_args(InputKind), f'the input "{name}" must be one of {get_args(InputKind)}.')
    for record in dataset.records:
        _check_record(subject, record, dataset)
    [(record_id, count)] = Counter(record.id for record in dataset.records).most_common(1)
    assert_true(count == 1, f'{count} records have the id "{record_id}".')
    with subject.report_errors("reading its files"):
        first, second = (list(map(_digest_files, listing.records)) for listing in (dataset, reloaded))
    assert_true(first == second, "two listings differ, so splits are not reproducible. Sort the records.")


def _check_record(subject: ComponentUnderTest, record: Record, dataset: Dataset) -> None:
    assert_true = subject.assert_true
    assert_true(isinstance(record, Record), f"a record must be a fusekit.Record, not {record!r}.")
    assert_true(isinstance(record.id, str) and record.id, f"`id` must be a string, not {record.id!r}.")
    assert_true(
        record.split in (*SPLITS, None), f'{record.id}: the split "{record.split}" is not in {SPLITS}.'
    )
    for name, value in record.inputs.items():
        assert_true(
            name in dataset.inputs or value is None, f'the input "{name}" is not in `Dataset.inputs`.'
        )
        expected_type = File if dataset.inputs.get(name) in ("image", "file") else File | str
        message = f'{record.id}: the input "{name}" is {value!r}. Files are fusekit.File, cells are strings.'
        assert_true(value is None or isinstance(value, expected_type), message)


def _digest_files(record: Record) -> Record:
    """Return a copy of `record` in which each `File` input is replaced by its digest."""
    inputs = {} if record.error else record.inputs
    digests = {name: value.digest if isinstance(value, File) else value for name, value in inputs.items()}
    return replace(record, inputs=digests)
