"""`fusekit sort --watch --move` with a tiny model: a soak test with SIGKILL, latency, and idle CPU use."""

import hashlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.harness import create_temp_directory
from fusekit import train
from tests.factories import WORDS, frozen_config, make_page, make_scans

FILES, KILLS = 2000, 10
WAVES, SINGLES, IDLE_SECONDS = 5, 3, 10
TIMEOUT_SECONDS = 300


def _write_document(directory: Path, index: int) -> list[str]:
    """Write a unique page and its text to `directory`, and return their hashes."""
    page, text = make_page(list(WORDS)[index % len(WORDS)], index)
    paths = [directory / f"scan{index}.txt", directory / f"scan{index}.png"]
    paths[0].write_text(f"{text} {index}")
    page.paste(Image.frombytes("L", (4, 1), index.to_bytes(4)))
    page.save(paths[1])
    return [_hash_file(path) for path in paths]


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def _start_watcher(run_directory: Path, inbox: Path, out: Path) -> Iterator[psutil.Popen]:
    """Start the watcher, and kill it on exit from the context."""
    command = [
        sys.executable,
        "-m",
        "fusekit",
        "sort",
        run_directory,
        inbox,
        "--to",
        out,
        "--watch",
        "--move",
    ]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def _wait_until(process: psutil.Popen, is_done: Callable[[], bool], interval: float = 0.02) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not is_done():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"the watcher ended or got stuck, with exit code {process.poll()}")
        time.sleep(interval)


def run_soak_test(run_directory: Path, temp_directory: Path, files: int, kills: int) -> dict:
    """Kill the watcher `kills` times during the first half of `files`, then add the rest in batches."""
    inbox, out = temp_directory / "inbox", temp_directory / "sorted"
    inbox.mkdir()

    def count_inbox_files() -> int:
        return len(os.listdir(inbox))  # noqa: PTH208 (making a Path of each would take a core)

    half, rng = files // 2, random.Random(0)
    expected_hashes = [digest for index in range(half) for digest in _write_document(inbox, index)]
    for _ in range(kills):
        target_count = count_inbox_files() - rng.randint(1, max(1, files // (kills + 1)))
        with _start_watcher(run_directory, inbox, out) as process:
            _wait_until(
                process, lambda target_count=target_count: count_inbox_files() <= max(target_count, 0), 0.1
            )
    memory, wave = [], max(half // WAVES, 15)
    with _start_watcher(run_directory, inbox, out) as process:
        for start in range(half, files, wave):
            expected_hashes += [
                digest
                for index in range(start, min(start + wave, files))
                for digest in _write_document(inbox, index)
            ]
            _wait_until(process, lambda: not count_inbox_files(), 0.2)
            memory.append(process.memory_info().rss / 2**20)
        process.terminate()
        exit_code = process.wait()
    filed_hashes = Counter(_hash_file(path) for path in out.glob("[!.]*/*"))
    return {
        "files": files,
        "kills": kills,
        "lost": (Counter(expected_hashes) - filed_hashes).total(),
        "doubled": (filed_hashes - Counter(expected_hashes)).total(),
        "left in the inbox": count_inbox_files(),
        "MB after the first wave": memory[0],
        "MB after the last wave": memory[-1],
        "exit code at SIGTERM": int(exit_code),
    }


def _measure_latency(run_directory: Path, temp_directory: Path) -> dict:
    inbox, latencies = temp_directory / "inbox", []
    inbox.mkdir()
    with _start_watcher(run_directory, inbox, temp_directory / "sorted") as process:
        for index in range(SINGLES + 1):
            _write_document(inbox, index)
            start = time.perf_counter()
            _wait_until(process, lambda: not any(inbox.iterdir()))
            latencies.append(time.perf_counter() - start)
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        idle = (sum(process.cpu_times()[:2]) - before) / IDLE_SECONDS
    return {
        "seconds from written to filed, median": statistics.median(latencies[1:]),
        "% of a core, idle": 100 * idle,
    }


def run_benchmark(data: Path) -> dict:
    temp_directory = create_temp_directory()
    tiny = train(
        frozen_config(), data=make_scans(temp_directory / "scans", 12), out=temp_directory / "run"
    ).run.directory
    return run_soak_test(tiny, temp_directory, FILES, KILLS) | _measure_latency(tiny, create_temp_directory())
