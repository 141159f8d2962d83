"""`fusekit read` of a directory of scans, start-up included, against parallel pytesseract."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytesseract

from benchmarks.harness import copy_pages, time_cli
from fusekit import cores

PAGES = 50
ROUNDS = 2
# One thread, and the allocator settings that fusekit's command line has.
ENVIRONMENT = {"OMP_THREAD_LIMIT": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}


def run_pytesseract(paths: list[Path]) -> list[str]:
    """Run one single-threaded Tesseract process per core, directly on the files at `paths`."""

    def read_pages(path: Path) -> str:
        return pytesseract.image_to_string(str(path), config="--oem 1 --psm 3")

    with patch.dict(os.environ, ENVIRONMENT), ThreadPoolExecutor(cores()) as pool:
        return list(pool.map(read_pages, paths))


def run_fusekit_read(directory: Path) -> list[str]:
    return [
        json.loads(line)["text"]
        for line in time_cli("read", directory, "--format", "jsonl").stdout.splitlines()
    ]


def run_benchmark(data: Path) -> dict[str, float]:
    root = data / "rvl5" / "val"
    all_paths = sorted(root.rglob("*.png"))
    paths = all_paths[:: max(1, len(all_paths) // (PAGES * ROUNDS))][: PAGES * ROUNDS]
    readers = {
        "fusekit": run_fusekit_read,
        "pytesseract": lambda directory: run_pytesseract(sorted(directory.rglob("*.png"))),
    }
    seconds, words = dict.fromkeys(readers, 0.0), dict.fromkeys(readers, 0)
    # The readers alternate, so that a change in machine load affects both.
    for index in range(ROUNDS):
        directory = copy_pages(root, paths[index::ROUNDS], texts=False)
        for name, read_pages in readers.items():
            start = time.perf_counter()
            texts = read_pages(directory)
            seconds[name] += time.perf_counter() - start
            words[name] += sum(len(text.split()) for text in texts)
    return {
        **{f"OCR, {name} (ms a page)": 1000 * seconds[name] / len(paths) for name in readers},
        "OCR, speed-up (x)": seconds["pytesseract"] / seconds["fusekit"],
        **{f"OCR, {name} (words found)": words[name] for name in readers},
    }
