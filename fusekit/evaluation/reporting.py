"""Implement `fusekit.report`, which regenerates the HTML report of a run or a sweep."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from fusekit.core.errors import FusekitError
from fusekit.data.sources import DataLike
from fusekit.evaluation.comparison import compare
from fusekit.evaluation.excerpts import find_excerpts
from fusekit.evaluation.held_out import list_mispredictions
from fusekit.evaluation.reports.rendering import check_output_file
from fusekit.evaluation.reports.run_report import MAX_MISPREDICTIONS, write_run_report
from fusekit.evaluation.reports.sweep_report import write_sweep_report
from fusekit.evaluation.variants import SWEEP_FILENAME, TRIALS_DIRECTORY
from fusekit.inference.run.directory import REPORT_FILE, Run

if TYPE_CHECKING:
    from fusekit.inference.classifier import Classifier

logger = logging.getLogger(__name__)


def report(
    run: "str | os.PathLike[str] | Run | Classifier",
    *,
    with_pages: bool = False,
    data: DataLike = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    allow_remote: bool = False,
) -> Path:
    """Write the HTML report of a run or a sweep, and return its path.

    Args:
        run: A run or sweep directory, a `Run`, or a saved `Classifier`.
        with_pages: Embed a thumbnail and a text excerpt of every listed misprediction.
        data: The data that contains those records, if it has moved. They are matched by content hash.
        out: The output file. Defaults to `report.html` in the run or sweep directory.
        overwrite: Replace an existing file at `out`.
        allow_remote: Allow an OCR engine to send pages to another machine for the excerpts.
    """
    if not isinstance(run, str | os.PathLike | Run):
        run = run.run
    directory = run.directory if isinstance(run, Run) else Path(run)
    if data is not None and not with_pages:
        raise FusekitError("--data has no effect without --with-pages. Add --with-pages, or omit --data.")
    path = directory / REPORT_FILE if out is None else Path(out)
    if out is not None:
        check_output_file(path, overwrite=overwrite)
    elif path.is_symlink():
        path.unlink()  # A symlink in an untrusted run directory must not redirect the write.
    if (directory / SWEEP_FILENAME).is_file():
        if with_pages:
            raise FusekitError(f"--with-pages: pass one of the runs in {directory / TRIALS_DIRECTORY}.")
        return write_sweep_report(compare(directory), path)
    run = Run(directory)
    if not with_pages:
        return write_run_report(run, path)
    run.require_records("show its mispredictions")
    if not (mispredictions := list_mispredictions(run)):
        logger.info("The run has no mispredictions, so the report contains no pages.")
        return write_run_report(run, path)
    identities = {row.identity for row in mispredictions[:MAX_MISPREDICTIONS]}
    excerpts = find_excerpts(run, identities, data, allow_remote=allow_remote)
    write_run_report(run, path, excerpts)
    logger.info(
        "%s now contains the pages and text of %d of the run's %d mispredictions. "
        "It is as confidential as those documents.",
        path,
        len(excerpts),
        len(mispredictions),
    )
    return path
