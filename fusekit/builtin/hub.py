"""Files of a pretrained model, from a local directory or one commit of a Hugging Face Hub repository."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from types import ModuleType

from rich.filesize import decimal

from fusekit import FusekitError, summarize_error

logger = logging.getLogger(__name__)

# A socket timeout overflows at 2**31 milliseconds.
MAX_TIMEOUT_SECONDS = 3600
MIN_ANNOUNCED_BYTES = 5_000_000


def configure_hub() -> ModuleType:
    """Return `huggingface_hub`, with telemetry off and valid timeouts for the rest of the process."""
    import huggingface_hub
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_SECONDS)
    return huggingface_hub


class ModelFiles:
    """The files of a model in the local directory `name`."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = str(name)

    @property
    def directory(self) -> Path:
        """The directory that holds every file that `fetch_file` has returned."""
        return Path(self.name)

    @property
    def origin(self) -> str:
        """The value of `Component.origin` for this model."""
        return ""

    def fetch_file(self, *filenames: str) -> Path | None:
        """Return the path of the first of `filenames` that the model has, or `None` if it has none."""
        return next((self.directory / name for name in filenames if (self.directory / name).is_file()), None)


class HubFiles(ModelFiles):
    """The files of the Hub repository `name` at `revision`, a branch, tag or commit.

    Cached files are used with no network request, so a branch stays at the commit that was first downloaded.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name)
        self.revision = revision

    @cached_property
    def directory(self) -> Path:
        with self._connect() as hub:
            with suppress(hub.errors.LocalEntryNotFoundError):
                return self._resolve_snapshot(hub, self.revision, local_files_only=True)
            return self._resolve_snapshot(hub, self.revision)

    @property
    def commit(self) -> str:
        return self.directory.name

    @property
    def origin(self) -> str:
        return f"{self.name}@{self.commit}"

    def find_cached_file(self, filename: str) -> Path | None:
        """Return the path of `filename` if it is cached. Makes no network request."""
        with self._connect() as hub:
            path = hub.try_to_load_from_cache(self.name, filename, revision=self.revision)
        return Path(path) if isinstance(path, str) else None

    def find_filename(self, *filenames: str) -> str | None:
        """Return one of `filenames` that the repository has, preferring a cached one. Downloads no file.

        A file counts as absent only if the Hub has said so. A failed request raises `FusekitError`.
        """
        with self._connect() as hub:
            entries = {
                name: hub.try_to_load_from_cache(self.name, name, revision=self.commit) for name in filenames
            }
        if cached := [name for name, entry in entries.items() if isinstance(entry, str)]:
            return cached[0]
        # Any entry other than `None` is a cached 404 response.
        return next(
            (name for name, entry in entries.items() if entry is None and name in self._file_sizes), None
        )

    def fetch_file(self, *filenames: str) -> Path | None:
        if (filename := self.find_filename(*filenames)) is None:
            return None
        if not (self.directory / filename).is_file():
            with self._connect() as hub:
                if (size := self._file_sizes[filename]) >= MIN_ANNOUNCED_BYTES:
                    cache = hub.constants.HF_HUB_CACHE
                    logger.info(
                        "Downloading %s (%s) to %s. This is done once.", self.name, decimal(size), cache
                    )
                hub.hf_hub_download(self.name, filename, revision=self.commit)
        return self.directory / filename

    @cached_property
    def _file_sizes(self) -> dict[str, int]:
        """The size in bytes of each file in the repository."""
        with self._connect() as hub:
            try:
                files = hub.get_cached_repo_tree(self.name, revision=self.commit)
            except hub.errors.CachedRepoTreeNotFoundError:
                self._resolve_snapshot(hub, self.commit)
                files = hub.get_cached_repo_tree(self.name, revision=self.commit)
        return {file.path: file.size for file in files}

    def _resolve_snapshot(
        self, hub: ModuleType, revision: str | None, local_files_only: bool = False
    ) -> Path:
        """Return the snapshot directory of `revision`. Online, this also caches its file list."""
        if not local_files_only:
            # `snapshot_download` has no timeout, and hides a failed request if any file is cached.
            hub.model_info(self.name, revision=revision, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
        directory = hub.snapshot_download(
            self.name, revision=revision, allow_patterns=[], local_files_only=local_files_only
        )
        return Path(directory)

    @contextmanager
    def _connect(self) -> Iterator[ModuleType]:
        hub = configure_hub()
        try:
            with silence_hub():
                yield hub
        except FusekitError:
            raise
        except Exception as error:  # The Hub and HTTP clients' errors have no narrower common base.
            cause = summarize_error(error.__cause__ or error)
            revision = f' at revision "{self.revision}"' if self.revision else ""
            raise FusekitError(
                f'the model "{self.name}"{revision} cannot be fetched from huggingface.co: {cause}. '
                "Check the name and the connection, or copy HF_HOME from a machine that has it."
            ) from error


@contextmanager
def silence_logger(name: str) -> Iterator[None]:
    """Suppress the messages of the logger `name` within the block."""
    library_logger = logging.getLogger(name)
    level = library_logger.level
    library_logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        library_logger.setLevel(level)


@contextmanager
def silence_hub() -> Iterator[None]:
    """Disable the Hub client's logging and progress bars within the block."""
    from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

    was_disabled = are_progress_bars_disabled()
    disable_progress_bars()
    try:
        with silence_logger("huggingface_hub"):
            yield
    finally:
        if not was_disabled:
            enable_progress_bars()
