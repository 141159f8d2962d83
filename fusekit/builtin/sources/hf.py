"""The source for datasets on the Hugging Face Hub."""

import re
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import ZipFile

import fusekit
from fusekit import SPLIT_NAMES, Dataset, File, FusekitError, Source
from fusekit.builtin.hub import configure_hub, silence_logger

if TYPE_CHECKING:
    import pandas as pd

Frames = dict[str, "pd.DataFrame"]

SCHEME = "hf://"
# The path format that `datasets` uses for a file inside a downloaded archive.
ZIP_PATH_PATTERN = re.compile(r"zip://(?P<filename>.+)::(?P<archive>.+)")


class HubSource(Source):
    """A dataset on the Hugging Face Hub, read as a table. Its images are loaded lazily from disk.

    Args:
        repo: `owner/name`, or a local directory that `datasets` can load.
        revision: A branch, tag or commit.
        subset: The configuration name, if the repository has several.
        columns: Maps inputs to columns. If set, only these columns are used. A path template adds an input.
        exclude: The columns to ignore.
        label: The label column.
        labelled: If false, the rows are for prediction only, and every split is read.
        training: If false, the rows evaluate a trained run, and the excluded columns may be missing.
    """

    def __init__(
        self,
        *,
        repo: str,
        revision: str | None = None,
        subset: str | None = None,
        columns: dict[str, str] | None = None,
        exclude: tuple[str, ...] = (),
        label: str = "label",
        labelled: bool = True,
        training: bool = True,
    ) -> None:
        self.repo, self.revision, self.subset = repo, revision, subset
        self.columns, self.exclude, self.label = columns, exclude, label
        self.labelled, self.training = labelled, training

    @classmethod
    def locate(cls, location: str, labelled: bool) -> Mapping[str, Any] | None:
        if not location.startswith(SCHEME):
            return None
        repo, _, revision = location.removeprefix(SCHEME).removeprefix("datasets/").partition("@")
        options: dict[str, Any] = {"repo": repo.rstrip("/")} | ({"revision": revision} if revision else {})
        return options if labelled else options | {"labelled": False}

    def load(self) -> Dataset:
        import pandas as pd

        frames = {name: _convert_split(split) for name, split in self._fetch_splits().items()}
        frames, notes = self._select_splits(frames) if self.labelled and len(frames) > 1 else (frames, [])
        dataset = fusekit.read_frame(
            pd.concat(frames.values(), ignore_index=True),
            name=self.repo,
            base=Path(self.repo),
            columns=self.columns,
            exclude=self.exclude,
            label=self.label,
            labelled=self.labelled,
            training=self.training,
        )
        dataset.notes[:0] = notes
        return dataset

    def _select_splits(self, frames: Frames) -> tuple[Frames, list[str]]:
        """Return the `frames` to train on, with a `split` column if they have standard names, and notes."""
        label = (self.columns or {}).get("label", self.label).strip().lower()
        # Many test splits are published with their labels withheld.
        labelled = [name for name, rows in frames.items() if label in rows and rows[label].notna().any()]
        selected = [name for name in labelled if name.lower() in SPLIT_NAMES] or labelled or list(frames)
        notes = []
        for name in frames:
            if name not in selected:
                reason = "is not train, validation or test" if name in labelled else "has no labels"
                notes.append(f'The split "{name}" was left out, as it {reason}.')
        if len(selected) > 1 and selected[0].lower() in SPLIT_NAMES:
            return {name: frames[name].assign(split=name) for name in selected}, notes
        return {name: frames[name] for name in selected}, notes

    def _fetch_splits(self) -> Any:
        try:
            import datasets
        except ImportError:
            raise FusekitError(f"{SCHEME} needs datasets. Install it with: pip install datasets") from None
        configure_hub()
        # Disable download counting, and the logging that would duplicate the error below.
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            with silence_logger("datasets"):
                return datasets.load_dataset(self.repo, self.subset, revision=self.revision)
        except Exception as error:  # The Hub client, fsspec and Arrow raise unrelated types.
            raise FusekitError(
                f"{SCHEME}{self.repo} cannot be loaded: {str(error).rstrip('.')}. Check the name and the "
                "connection. A private or gated data set needs HF_TOKEN."
            ) from None


def _convert_split(split: Any) -> "pd.DataFrame":
    """Convert `split` to a DataFrame, with class names for class ids and a lazy `File` per binary cell."""
    import pandas as pd
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = []
    cells: Any
    for name, feature in split.features.items():
        column, bytes_mask = split.data.column(name), []
        if pa.types.is_struct(column.type) and {field.name for field in column.type} == {"bytes", "path"}:
            # If "bytes" is null, "path" names a file that `datasets` downloaded.
            cells = [_resolve_downloaded_path(path) for path in pc.struct_field(column, "path").to_pylist()]
            bytes_mask = pc.struct_field(column, "bytes").is_valid().to_pylist()
        elif pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
            cells, bytes_mask = [None] * len(column), column.is_valid().to_pylist()
        elif names := getattr(feature, "names", None):
            cells = [None if index is None or index < 0 else names[index] for index in column.to_pylist()]
        elif names := getattr(getattr(feature, "feature", None), "names", None):
            cells = [[names[index] for index in row or () if index >= 0] for row in column.to_pylist()]
        else:
            cells = column.to_pandas(integer_object_nulls=True)
        for row, has_bytes in enumerate(bytes_mask):
            if has_bytes:
                cells[row] = File(partial(_read_binary_cell, split.data, name, row))
        columns.append(pd.Series(cells, name=name.strip().lower()))
    return pd.concat(columns, axis=1)


def _read_binary_cell(table: Any, column: str, row: int) -> bytes:
    cell = table.fast_slice(row, 1).column(column)[0].as_py()
    return cell["bytes"] if isinstance(cell, dict) else cell


def _resolve_downloaded_path(path: str | None) -> File | str | None:
    if (match := ZIP_PATH_PATTERN.fullmatch(path or "")) and Path(match["archive"]).is_file():
        return File(partial(_read_from_archive, **match.groupdict()))
    return path


_open_archive = lru_cache(maxsize=64)(ZipFile)


def _read_from_archive(archive: str, filename: str) -> bytes:
    return _open_archive(archive).read(filename)
