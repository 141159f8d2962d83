"""Base class of vectors that are read from a file, which a run references by its SHA-256."""

import re
import shutil
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusekit import FusekitError, State, Vectors
from fusekit.builtin.vectors.store import CorruptTableError, get_checksum, open_table
from fusekit.builtin.vectors.table import VectorTable


class FileVectors(Vectors):
    """Vectors from the file at `path`."""

    table: VectorTable

    def __init__(self, *, path: Path | None) -> None:
        self.path = path
        self._rebuild_lock = threading.Lock()

    def get_path(self) -> Path:
        """Return the local path of the vectors file. Raise `FusekitError` if it does not exist."""
        if self.path is None or not self.path.is_file():
            raise FusekitError(
                f"there is no file of word vectors at {self.path}. "
                "Restore it, or correct vectors.path in the config."
            )
        return self.path

    def check(self) -> None:
        self.get_path()

    def version(self) -> str:
        return f"sha256 {self._get_checksum()}"

    def fit(self, sentences: Iterable[list[str]]) -> State:
        return {"sha256": self._get_checksum()}

    def setup(self, state: State) -> None:
        self.digest = self._get_checksum()
        if self.digest != state.get("sha256"):
            raise FusekitError(
                f"{self.get_path()} is not the file of word vectors that the run was trained with: its "
                f"SHA-256 is {self.digest}, not {state.get('sha256')}. Restore the original, or retrain."
            )
        self.table = open_table(self.get_path(), self.digest)
        self.dim = self.table.dim

    def lookup(self, words: Sequence[str]) -> np.ndarray:
        table = self.table
        try:
            return table.lookup(words)
        except CorruptTableError:
            with self._rebuild_lock:
                if self.table is table:
                    self.table = open_table(self.get_path(), self.digest, rebuild=True)
            return self.table.lookup(words)

    def bundle(self, folder: Path) -> Mapping[str, Any]:
        # The checksum prefix separates different files that have the same name.
        name = re.sub("^[0-9a-f]{12}-", "", self.get_path().name)
        destination = folder / f"{self._get_checksum()[:12]}-{name}"
        folder.mkdir(parents=True, exist_ok=True)
        if not (destination.exists() and destination.samefile(self.get_path())):
            shutil.copyfile(self.get_path(), destination)
        return {"path": destination}

    def _get_checksum(self) -> str:
        try:
            return get_checksum(self.get_path())
        except OSError as error:
            raise FusekitError(f"word vectors: cannot use {error.filename}: {error.strerror}.") from None
