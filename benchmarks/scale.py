"""Start-up at RVL-CDIP's size: listing, hashing and splitting generated files, up to the first page read."""

import shutil
import sys
from pathlib import Path

from benchmarks.harness import create_temp_directory, time_command

START_UP = """
import sys, time, timm
from fusekit.training.plan import create_plan
start = time.perf_counter()
create_plan(None, sys.argv[1]).compute_identity()
print(time.perf_counter() - start)
"""


def run_benchmark(data: Path) -> dict[str, str]:
    results = {}
    for count, size in ((40_000, 100), (40_000, 40_000), (400_000, 100)):
        directory = create_temp_directory()
        for label in range(16):
            (directory / str(label)).mkdir()
        for index in range(count):
            (directory / f"{index % 16}/{index}.tif").write_bytes(str(index).encode().ljust(size))
        completed = time_command(sys.executable, "-c", START_UP, directory)
        results[f"{count:,} files of {size:,} bytes (s, peak MB)"] = (
            f"{float(completed.stdout):.1f}, {completed.peak_mb:.0f}"
        )
        shutil.rmtree(directory)
    return results
