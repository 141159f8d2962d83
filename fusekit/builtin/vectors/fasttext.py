"""fastText vectors from a file, from the Hub, or trained on the training split."""

import logging
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from fusekit import FusekitError, State
from fusekit.builtin.hub import HubFiles
from fusekit.builtin.vectors.corpus import fit_table, load_table
from fusekit.builtin.vectors.files import FileVectors
from fusekit.builtin.vectors.skip_gram import find_library, require_library, train_skip_gram

logger = logging.getLogger(__name__)


class FastText(FileVectors):
    """Word vectors that compose unseen words from character n-grams, which makes them robust to OCR noise.

    If neither `path` nor `repo` is set, they are trained on the training split's text and stored in the run.

    Args:
        path: A fastText model (`.bin`) or word list (`.vec`, without subwords), optionally gzipped.
        repo: A Hugging Face repository to download the file from, such as `facebook/fasttext-en-vectors`.
        filename: The file in `repo`.
        revision: A branch, tag or commit of `repo`.
        dim: The dimension of trained vectors. A file determines its own.
        epochs: The number of training epochs. It is reduced for a large corpus.
    """

    cache_version = 1

    def __init__(
        self,
        *,
        path: Path | None = None,
        repo: Annotated[str, Field(pattern=r"^[\w.-]+/[\w.-]+$")] | None = None,
        filename: str = "model.bin",
        revision: str | None = None,
        dim: Annotated[int, Field(ge=1, le=1024)] = 300,
        epochs: PositiveInt = 10,
    ) -> None:
        if path and repo:
            raise ValueError(f'path="{path}" and repo="{repo}" are mutually exclusive. Remove one of them.')
        super().__init__(path=path)
        self.repo, self.filename, self.dim, self.epochs = repo, filename, dim, epochs
        self.revision = revision

    def get_path(self) -> Path:
        if not self.repo:
            return super().get_path()
        if path := self._find_cached_file():
            return path
        revision = f" --revision {self.revision}" if self.revision else ""
        raise FusekitError(
            f"the word vectors {self.repo} are not on this machine. "
            f"Fetch them with: hf download {self.repo} {self.filename}{revision}"
        )

    def check(self) -> None:
        if self.path:
            super().check()
        elif not self.repo:
            require_library()
        elif not HubFiles(self.repo, self.revision).find_filename(self.filename):
            raise FusekitError(f'the repository {self.repo} has no file "{self.filename}". Correct filename.')

    def download(self) -> None:
        if self.repo:
            HubFiles(self.repo, self.revision).fetch_file(self.filename)

    def version(self) -> str:
        if self.path or self._find_cached_file():
            return super().version()
        return find_library() or ""

    def fit(self, sentences: Iterable[list[str]]) -> State:
        if self.path:
            return super().fit(sentences)
        train = partial(train_skip_gram, dim=self.dim, epochs=self.epochs)
        if not self.repo:
            return fit_table(sentences, self.dim, train) | {"library": find_library()}
        if not self._find_cached_file() and next(iter(sentences), None) is None:
            # `fusekit check` needs only the shapes, so avoid a download of several gigabytes.
            logger.info("%s is not downloaded yet. Its dimension is assumed to be %d.", self.repo, self.dim)
            return fit_table([], self.dim, train)
        self.download()
        return super().fit(sentences) | {"revision": self.get_path().parents[self.filename.count("/")].name}

    def setup(self, state: State) -> None:
        if "matrix" in state:
            self.table = load_table(state)
            self.origin = f"skip-gram, trained with {state['library']}" if state.get("library") else ""
        else:
            self.revision = state.get("revision")
            self.origin = f"{self.repo}@{self.revision}" if self.repo else ""
            super().setup(state)

    def bundle(self, folder: Path) -> Mapping[str, Any]:
        return {**super().bundle(folder), "repo": None, "revision": None} if self.path or self.repo else {}

    def _find_cached_file(self) -> Path | None:
        if not self.repo:
            return None
        # Another commit's file is accepted if its checksum matches, which `setup` verifies.
        revisions = (self.revision, None) if self.origin else (self.revision,)
        paths = (HubFiles(self.repo, revision).find_cached_file(self.filename) for revision in revisions)
        return next(filter(None, paths), None)
