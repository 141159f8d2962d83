"""Helpers that time commands, build data directories, and cache the runs that benchmarks share."""

import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pikepdf
import psutil

from fusekit import Classifier, load, train

EXAMPLES = Path(__file__).parents[1] / "examples"
PEERS = Path(__file__).parent / "peers"
_temp_root = tempfile.TemporaryDirectory(prefix="fusekit-benchmarks-")
SHARED_CACHE = Path(os.environ.get("FUSEKIT_CACHE_DIR") or Path(_temp_root.name, "cache"))


class CommandResult(NamedTuple):
    seconds: float
    peak_mb: float
    stdout: str


def create_temp_directory() -> Path:
    return Path(tempfile.mkdtemp(dir=_temp_root.name))


def time_command(*command: object, cache: Path | None = None) -> CommandResult:
    """Time `command` including start-up, with the cache directory `cache` or else an empty one."""
    environment = os.environ | {"FUSEKIT_CACHE_DIR": str(cache or create_temp_directory())}
    start, peak = time.perf_counter(), 0
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = psutil.Popen(list(map(str, command)), env=environment, **pipe_options)
    # Sampled, because the kernel's own high-water mark for a child starts at this process's size.
    while True:
        try:
            stdout, errors = process.communicate(timeout=0.05)
            break
        except subprocess.TimeoutExpired:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
    if process.returncode:
        raise RuntimeError(f"{command} failed:\n{errors}")
    return CommandResult(time.perf_counter() - start, peak / 2**20, stdout)


def time_cli(*arguments: object, cache: Path | None = None) -> CommandResult:
    return time_command(sys.executable, "-m", "fusekit", *arguments, cache=cache)


def format_median_range(values: Iterable[float]) -> str:
    """Format the median and the range of `values`."""
    ordered = sorted(values)
    return f"{statistics.median(ordered):.3g} ({ordered[0]:.3g} to {ordered[-1]:.3g})"


def copy_pages(root: Path, pages: Iterable[Path], *, texts: bool) -> Path:
    """Copy `pages` from `root` to a new directory, with their text files if `texts` is true."""
    directory = create_temp_directory()
    for page in pages:
        (target := directory / page.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        for suffix in (".png", ".txt") if texts else (".png",):
            shutil.copyfile(page.with_suffix(suffix), target.with_suffix(suffix))
    return directory


def link_splits(splits: Mapping[str, Iterable[Path]]) -> Path:
    """Create a directory of symlinks to the documents in `splits`, laid out as split/class/file."""
    directory = create_temp_directory()
    for split, documents in splits.items():
        for document in documents:
            (target := directory / split / document.parent.name).mkdir(parents=True, exist_ok=True)
            for file in filter(Path.exists, (document, document.with_suffix(".txt"))):
                (target / file.name).symlink_to(file)
    return directory


def join_pdfs(documents: Iterable[Path]) -> tuple[Path, list[tuple[int, int]]]:
    """Concatenate `documents`. Return the PDF's path and each document's first and last page in it."""
    stack, ranges = create_temp_directory() / "stack.pdf", []
    with pikepdf.new() as pdf:
        for document in documents:
            first = len(pdf.pages) + 1
            pdf.add_pages_from(pikepdf.open(document))
            ranges.append((first, len(pdf.pages)))
        pdf.save(stack)
    return stack, ranges


def sample_per_class(documents: Iterable[Path], count: int, seed: int) -> tuple[list[Path], list[Path]]:
    """Return `count` random documents per class, and the remaining documents."""
    shuffled, seen = sorted(documents), Counter[str]()
    random.Random(seed).shuffle(shuffled)
    sampled, remaining = [], []
    for document in shuffled:
        seen[document.parent.name] += 1
        (sampled if seen[document.parent.name] <= count else remaining).append(document)
    return sampled, remaining


@cache
def train_timed(data: Path, config_name: str = "recommended") -> tuple[Path, CommandResult]:
    """Train `config_name` on rvl5 from a cold cache, then merge that cache into `SHARED_CACHE`."""
    out, cold_cache = create_temp_directory() / "run", create_temp_directory()
    completed = time_cli("train", config_name, "--data", data / "rvl5", "--out", out, cache=cold_cache)
    shutil.copytree(cold_cache, SHARED_CACHE, dirs_exist_ok=True)
    return out, completed


def train_untimed(config_name: str, data: object, **options: object) -> Classifier:
    """Train with `SHARED_CACHE`, for benchmarks that measure only accuracy."""
    os.environ["FUSEKIT_CACHE_DIR"] = str(SHARED_CACHE)
    overrides = {"train.ocr_sample": 0} | options.pop("overrides", {})
    out = create_temp_directory() / "run"
    return load(
        train(config_name, data=data, out=out, overrides=overrides, **options).run.directory, cache=True
    )
