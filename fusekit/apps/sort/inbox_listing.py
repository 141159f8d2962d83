"""List the documents of an inbox. A run's inputs determine whether an unpaired `.txt` file is one."""

from pathlib import Path

from fusekit.core.options import create
from fusekit.core.records import Dataset
from fusekit.inference.run.manifest import RunManifest

MAX_STRAY_SCAN_FRACTION = 0.2


def load_inbox(directory: Path, manifest: RunManifest | None) -> Dataset:
    """Return the documents in `directory` for the run of `manifest`, or for no run."""

    def load_records(lone_texts: bool | None) -> Dataset:
        source = create("sources", "folder", path=directory, labelled=False, lone_texts=lone_texts)
        dataset: Dataset = source.load()
        return dataset

    if manifest and manifest.inputs == ["text"] and set(manifest.text_sources) <= {"supplied"}:
        return load_records(True)
    dataset = load_records(None)
    scan_count = sum("image" in record.inputs for record in dataset.records)
    max_stray_count = max(1, MAX_STRAY_SCAN_FRACTION * len(dataset.records))
    if manifest and "text" not in manifest.inputs:
        max_stray_count = 0
    # With more scans than that, an unpaired text is a sidecar whose scan is deleted or not yet written.
    return load_records(False) if max_stray_count < scan_count < len(dataset.records) else dataset
