"""Builds a run in a staging directory and then commits it, replacing only files that belong to a run."""

import json
import shutil
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import count
from pathlib import Path
from typing import Any

from accelerate import Accelerator, PartialState

from fusekit.core.errors import FusekitError
from fusekit.core.storage.atomic import STAGING_PREFIX, sync_to_disk, write_atomically
from fusekit.core.storage.locks import hold_exclusive_lock
from fusekit.core.storage.permissions import create_directory, restrict_permissions
from fusekit.inference.run import directory as run_files
from fusekit.inference.run.directory import CONFIG_FILE, MANIFEST_FILE, get_staging_path
from fusekit.training.distributed import check_shared_directory

CHECKPOINT_FILE = "checkpoint.safetensors"
STUDENT_CHECKPOINT_FILE = "student-checkpoint.safetensors"
CHECKPOINT_FILES = (CHECKPOINT_FILE, STUDENT_CHECKPOINT_FILE)
IDENTITY_FILE = "started.json"
REPLACEMENT_JOURNAL = ".replacing.json"
LOCK_FILE = ".lock"
LOGS_DIRECTORY = "logs"
EVENT_FILE_PATTERN = "events.out.tfevents.*"
BUNDLED_DIRECTORY = "files"
RUN_FILES = frozenset(
    {
        MANIFEST_FILE,
        CONFIG_FILE,
        run_files.WEIGHTS_FILE,
        run_files.GRAPHS_FILE,
        run_files.FITTED_FILE,
        run_files.SPLIT_FILE,
        run_files.METRICS_FILE,
        run_files.HISTORY_FILE,
        run_files.PREDICTIONS_FILE,
        run_files.REPORT_FILE,
        run_files.DISTILLATION_FILE,
    }
)
"""The files that replacing a run may delete, besides its temporary files, logs and bundled files."""


def get_default_output_directory(name: str, *, resume: bool) -> Path:
    """Return the first unused of `runs/NAME`, `runs/NAME-2`, ..., or with `resume` the last used one."""
    last_used = Path("runs", name)
    for number in count(1):
        directory = Path("runs", name if number == 1 else f"{name}-{number}")
        if not directory.exists() and not get_staging_path(directory).exists():
            break
        last_used = directory
    return last_used if resume else directory


def is_finished(directory: Path) -> bool:
    """Return whether `directory` contains a run, and no replacement for it is being staged."""
    return (directory / MANIFEST_FILE).exists() and not (get_staging_path(directory) / IDENTITY_FILE).exists()


def check_destination(directory: Path, *, resume: bool, overwrite: bool) -> None:
    """Raise `FusekitError` if writing to `directory` would destroy anything that the flags do not permit."""
    staging = get_staging_path(directory)
    is_replacing = (staging / REPLACEMENT_JOURNAL).exists()
    if (directory / MANIFEST_FILE).exists():
        if not (resume or overwrite):
            raise FusekitError(f"{directory} already holds a run. Choose another --out, or pass --overwrite.")
    elif directory.is_file() or (directory.exists() and any(directory.iterdir()) and not is_replacing):
        raise FusekitError(f"{directory} exists and is not a run directory. Choose another --out.")
    if directory.resolve() in (Path.cwd(), *Path.cwd().parents):
        raise FusekitError(f"{directory} contains the working directory. Choose another --out.")
    if (is_replacing or _has_checkpoint(staging)) and not (resume or overwrite):
        raise FusekitError(
            f"{directory} was interrupted. Pass --resume to continue, or --overwrite to restart."
        )
    if staging.exists() and not (staging / IDENTITY_FILE).exists():
        # User files may remain from an earlier staging. They are kept unless their names conflict.
        names = (
            _list_run_files(staging)
            if overwrite and (directory / MANIFEST_FILE).exists()
            else _list_all_files(staging)
        )
        if staging.is_file() or any(not name.startswith(".") for name in names):
            raise FusekitError(
                f"{staging} is in the way, and is not an unfinished run. Choose another --out."
            )


def check_resumable(expected: dict[str, Any], actual: dict[str, Any], directory: Path) -> None:
    """Raise `FusekitError` if the identities `expected` and `actual` differ in their config or data."""
    changed = list(_iter_changed_keys(expected["config"], actual["config"]))
    changed += ["the data"] if expected["data"] != actual["data"] else []
    if changed:
        raise FusekitError(
            f"cannot resume {directory}: {', '.join(changed)} changed. Use --overwrite or another --out."
        )


def _iter_changed_keys(before: Any, after: Any, key: str = "") -> Iterator[str]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _iter_changed_keys(before.get(name), after.get(name), f"{key}.{name}".lstrip("."))
    elif before != after:
        yield key


@contextmanager
def open_staging_directory(
    directory: Path,
    identity: dict[str, Any],
    processes: Accelerator | PartialState,
    *,
    resume: bool,
    sources: Sequence[Path],
) -> Iterator[Path]:
    """Yield the staging directory in all `processes`. Only the main process runs `stage_run`."""
    processes.wait_for_everyone()
    with (
        stage_run(directory, identity, sources, resume=resume)
        if processes.is_main_process
        else nullcontext(get_staging_path(directory))
    ) as staging:
        processes.wait_for_everyone()
        check_shared_directory(staging)
        yield staging
    processes.wait_for_everyone()


@contextmanager
def stage_run(
    directory: Path, identity: dict[str, Any], sources: Sequence[Path], *, resume: bool
) -> Iterator[Path]:
    """Lock and yield the staging directory. If the block succeeds, commit its files to `directory`.

    The run's permissions are limited to those of `sources`.
    """
    staging = get_staging_path(directory)
    # The parent may hold other runs, so only the run's own directory is restricted.
    create_directory(staging.parent)
    (restrict_permissions if staging.is_dir() else create_directory)(staging, sources=sources)
    with hold_exclusive_lock(
        staging / LOCK_FILE, f"another process is training {directory}. Choose another --out."
    ):
        if (staging / REPLACEMENT_JOURNAL).exists():
            _replace_files(directory, staging)
        if resume and (staging / IDENTITY_FILE).exists():
            check_resumable(json.loads((staging / IDENTITY_FILE).read_bytes()), identity, directory)
        else:
            _remove_files(staging, _list_run_files(staging) - {LOCK_FILE, IDENTITY_FILE})
            _write_durable_json(staging / IDENTITY_FILE, identity)
        user_files = _list_all_files(staging) - _list_run_files(staging)
        try:
            yield staging
        except FusekitError:
            if not _has_checkpoint(staging) and not user_files:
                _remove_staging_directory(staging)
            raise
        new_files = {name for name in _list_all_files(staging) - user_files if not _is_temporary_file(name)}
        for name in new_files:
            restrict_permissions(staging / name, sources=[staging])
            sync_to_disk(staging / name)
        in_place = directory.exists() or bool(user_files)
        if in_place:
            old_files = _list_run_files(directory) | (
                _list_bundled_files(directory) - _list_referenced_files(staging, directory)
            )
            _write_durable_json(
                staging / REPLACEMENT_JOURNAL,
                {"new": sorted(new_files), "old": sorted(old_files - new_files)},
            )
            _replace_files(directory, staging)
            _remove_files(staging, new_files)
            _remove_staging_directory(staging)
    if in_place:
        with suppress(OSError):
            staging.rmdir()
    else:
        staging.rename(directory.resolve())
        _remove_files(directory, set(filter(_is_temporary_file, _list_run_files(directory))))


def _replace_files(directory: Path, staging: Path) -> None:
    """Copy the journalled files from `staging` to `directory`. It is repeated after a crash."""
    names = json.loads((staging / REPLACEMENT_JOURNAL).read_bytes())
    directory.mkdir(exist_ok=True)
    # With no run.json, nothing can load a mixture of the two runs.
    (directory / MANIFEST_FILE).unlink(missing_ok=True)
    sync_to_disk(directory)
    _remove_files(directory, {*names["old"], *filter(_is_temporary_file, _list_run_files(directory))})
    for name in sorted(names["new"], key=lambda name: name == MANIFEST_FILE):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory / name, durable=True, sources=[staging]) as copy:
            shutil.copyfile(staging / name, copy)
    (staging / REPLACEMENT_JOURNAL).unlink()


def _write_durable_json(path: Path, value: Any) -> None:
    with write_atomically(path, durable=True) as staging:
        staging.write_text(json.dumps(value), encoding="utf-8")


def _has_checkpoint(staging: Path) -> bool:
    return any((staging / name).exists() for name in CHECKPOINT_FILES)


def _is_temporary_file(name: str) -> bool:
    return name in (*CHECKPOINT_FILES, IDENTITY_FILE, REPLACEMENT_JOURNAL, LOCK_FILE) or name.startswith(
        STAGING_PREFIX
    )


def _list_all_files(directory: Path) -> set[str]:
    paths = (path for path in directory.rglob("*") if path.is_symlink() or not path.is_dir())
    return {path.relative_to(directory).as_posix() for path in paths}


def _list_run_files(directory: Path) -> set[str]:
    """Return the relative paths of the files in `directory` that training wrote."""
    paths = [path for path in directory.glob("*") if path.name in RUN_FILES or _is_temporary_file(path.name)]
    if not (directory / LOGS_DIRECTORY).is_symlink():
        paths += (directory / LOGS_DIRECTORY).rglob(EVENT_FILE_PATTERN)
    return {path.relative_to(directory).as_posix() for path in paths if not path.is_dir()}


def _iter_option_strings(directory: Path) -> Iterator[str]:
    """Yield every string value in the branch options of the run in `directory`."""
    pending: list[Any] = []
    with suppress(OSError, ValueError):  # A damaged run can be replaced too.
        pending = [tomllib.loads((directory / CONFIG_FILE).read_text(encoding="utf-8-sig")).get("branches")]
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, str):
            yield value


def _list_bundled_files(directory: Path) -> set[str]:
    """Return the files that `export --bundle` copied, which alone have relative paths in the config."""
    relative_paths = (
        name for name in _iter_option_strings(directory) if name.startswith(f"{BUNDLED_DIRECTORY}/")
    )
    resolved = directory.resolve()
    return {
        name
        for name in relative_paths
        if (resolved / name).is_file() and (resolved / name).resolve() == resolved / name
    }


def _list_referenced_files(staging: Path, directory: Path) -> set[str]:
    """Return the files in `directory` that the config in `staging` refers to."""
    paths = (path.resolve() for path in map(Path, _iter_option_strings(staging)) if path.is_absolute())
    resolved = directory.resolve()
    return {path.relative_to(resolved).as_posix() for path in paths if path.is_relative_to(resolved)}


def _remove_files(directory: Path, names: set[str]) -> None:
    """Delete `names` and any directories left empty. `IDENTITY_FILE` marks an unfinished run, so is last."""
    for name in sorted(names, key=lambda name: (name == IDENTITY_FILE, name)):
        (directory / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (directory / parent).rmdir()


def _remove_staging_directory(staging: Path) -> None:
    """Delete the run files in `staging`, and the directory itself if no user files remain."""
    _remove_files(staging, _list_run_files(staging) - {LOCK_FILE})
    with suppress(OSError):  # Windows removes the lock when it is released.
        (staging / LOCK_FILE).unlink()
        staging.rmdir()
