"""Sort the current contents of an inbox once."""

import os
from collections.abc import Callable, Collection
from contextlib import nullcontext
from pathlib import Path

from fusekit.apps.sort.filing import Filing
from fusekit.apps.sort.predictor import SortPredictor
from fusekit.apps.sort.sorter import Sorter
from fusekit.apps.sort.store import lock_directory
from fusekit.core.records import Dataset
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.segmentation.separators import SeparatorPaths


def sort(
    run: Classifier | str | os.PathLike[str],
    inbox: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    move: bool = False,
    dry_run: bool = False,
    min_confidence: float | None = None,
    early_exit: bool = True,
    split: bool = False,
    separators: SeparatorPaths = (),
    on_filing: Callable[[Filing], None] = lambda filing: None,
) -> list[Filing]:
    """File documents and their sidecar texts into one directory per class, or into `unsure` on abstention.

    A file that is open for writing is skipped. A file with appended pages replaces its filed copy. Nothing
    else is overwritten, and an interrupted sort resumes when it is repeated.

    Args:
        run: A run directory, or the result of `fusekit.load`.
        inbox: The directory of documents, which is searched recursively.
        to: The output directory, for the class directories and the log.
        move: Remove every filed document from `inbox`. Link targets outside `inbox` are not removed.
        dry_run: Return the filings without changing any file.
        min_confidence: The confidence below which the model abstains. The default is the run's `threshold`.
        early_exit: If false, read all inputs, even when an early cascade stage is confident.
        split: Segment every file into documents and file those. The original file is retained.
        separators: With `split`, scans of separator sheets that have no patch code.
        on_filing: Called with every `Filing` as soon as it is complete.
    """
    sorter = Sorter(inbox, to, move=move, dry_run=dry_run)
    classifier = run if isinstance(run, Classifier) else load(run)
    predictor = SortPredictor(classifier, min_confidence, early_exit, split, separators)
    if not dry_run:
        sorter.store.create_root()
    filings = []
    with nullcontext() if dry_run else lock_directory(sorter.store.root):
        for filing in sorter.file_records(classifier.admit(sorter.list_pending(predictor)), predictor):
            filings.append(filing)
            on_filing(filing)
    return filings


def move_documents(
    classifier: Classifier, inbox: Path, output_directory: Path, record_ids: Collection[str]
) -> list[Filing]:
    """Sort only the `record_ids` of `inbox`, with `move=True`, concurrently with any other sort."""
    sorter, predictor = Sorter(inbox, output_directory, move=True), SortPredictor(classifier)
    records = [record for record in sorter.list_pending(predictor).records if record.id in record_ids]
    return list(sorter.file_records(classifier.admit(Dataset(records, {})), predictor))
