"""The two built-in configs against AutoGluon, and against pytesseract with the paper's plain model.

AutoGluon takes part if AUTOGLUON_PYTHON names the Python of an environment that has it. It is trained once,
into the directory AUTOGLUON_MODEL, which also stores the training metrics. Where that would take hours,
AUTOGLUON_SECONDS cuts it short: its pace and its prediction times still hold, but not its accuracy.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from PIL import Image

import fusekit as api
from benchmarks.harness import (
    PEERS,
    copy_pages,
    create_temp_directory,
    format_median_range,
    time_cli,
    time_command,
    train_timed,
)
from benchmarks.ocr import run_pytesseract
from fusekit.cli import configure_process

ROUNDS = 3


def run_benchmark(data: Path) -> dict[str, object]:
    root = data / "rvl5"
    pages = sorted(root.glob("test/*/*.png"))[::2]
    raw = {
        "Raw scans": sorted(copy_pages(root, pages[::3], texts=False).rglob("*.png")),
        "Scans at 200 to 300 dpi": _extract_first_pages(sorted(data.glob("letters/*.tif"))[::10]),
    }
    peer = train_autogluon(root)
    results: dict[str, object] = {f"AutoGluon, {name}": value for name, value in peer.items()}
    runs = {name: train_timed(data, name) for name in ("recommended", "fast")}
    os.environ["FUSEKIT_CACHE_DIR"] = str(create_temp_directory())
    # The contenders alternate, so that the machine's drift cancels.
    rounds = [
        {"peer": _time_peers(root, pages, raw)}
        | {name: _time_in_subprocess(directory, pages, raw) for name, (directory, _) in runs.items()}
        for _ in range(ROUNDS)
    ]
    for side, jobs in rounds[0].items():
        for job in jobs:
            results[f"{side}: {job} (ms a page)"] = format_median_range(
                timings[side][job] for timings in rounds
            )
            if side != "peer" and job in rounds[0]["peer"]:
                results[f"{side}: {job} (x)"] = format_median_range(
                    timings["peer"][job] / timings[side][job] for timings in rounds
                )
    for config_name, (directory, training) in runs.items():
        measured: dict[str, object] = {
            "Train, text supplied, cold (s)": training.seconds,
            "Test accuracy, text supplied": api.Run(directory).metrics["test"]["accuracy"],
            "The run (MB)": sum(file.stat().st_size for file in directory.iterdir()) / 1e6,
            "Predict, peak (MB)": time_cli("predict", directory, *raw["Raw scans"][::4]).peak_mb,
            **_time_cold_start(directory, pages[0]),
        }
        if "seconds_to_best" in peer:
            measured["Train, against the peer's best (x)"] = peer["seconds_to_best"] / training.seconds
        results |= {f"{config_name}: {name}": result for name, result in measured.items()}
    return results


def _time_peers(root: Path, pages: list[Path], raw: dict[str, list[Path]]) -> dict[str, float]:
    times = {name: time_plain_pipeline(scans, root, pages[::8]) for name, scans in raw.items()}
    if train_autogluon(root):
        peer = _run_autogluon("predict", root)
        times |= {"Bulk": peer["bulk_ms"], "One page": peer["single_ms"]}
    return times


def _time_in_subprocess(directory: Path, pages: list[Path], raw: dict[str, list[Path]]) -> dict[str, float]:
    """Time prediction in a new process with the CLI's allocator settings, which the peers also use."""
    with ProcessPoolExecutor(1, get_context("spawn"), configure_process) as executor:
        return executor.submit(_time_prediction, directory, pages, raw).result()


def _extract_first_pages(documents: list[Path]) -> list[Path]:
    directory = create_temp_directory()
    for document in documents:
        with Image.open(document) as page:
            page.save(directory / f"{document.stem}.png", dpi=page.info.get("dpi"))
    return sorted(directory.iterdir())


def _time_per_page(classifier: api.Classifier, pages: list[Path], **options: bool) -> float:
    start = time.perf_counter()
    classifier.predict(pages, **options)
    return 1000 * (time.perf_counter() - start) / len(pages)


def _time_prediction(directory: Path, pages: list[Path], raw: dict[str, list[Path]]) -> dict[str, float]:
    classifier = api.load(directory)
    classifier.predict(pages[:4], early_exit=False)
    return {
        "Bulk": _time_per_page(classifier, pages),
        "One page": statistics.median(_time_per_page(classifier, [page]) for page in pages[::8]),
        **{name: _time_per_page(classifier, scans) for name, scans in raw.items()},
    }


@cache
def _get_autogluon_directory() -> Path:
    return Path(os.environ.get("AUTOGLUON_MODEL") or create_temp_directory() / "model")


def _run_autogluon(command: str, root: Path, *arguments: str) -> dict[str, Any]:
    python, script = os.environ["AUTOGLUON_PYTHON"], PEERS / "autogluon_peer.py"
    return json.loads(
        time_command(
            python, script, command, root, _get_autogluon_directory(), *arguments
        ).stdout.splitlines()[-1]
    )


@cache
def train_autogluon(root: Path) -> dict[str, float]:
    """Train AutoGluon on `root` unless a saved model exists, and return its training metrics."""
    if not os.environ.get("AUTOGLUON_PYTHON"):
        return {}
    if not (record := _get_autogluon_directory() / "training.json").exists():
        limit = os.environ.get("AUTOGLUON_SECONDS", "")
        record.write_text(json.dumps(_run_autogluon("train", root, limit) | {"limit": limit}))
    training = json.loads(record.read_text())
    times, accuracies = zip(*training.pop("curve"), strict=True)
    if training.pop("limit"):
        # The last check comes when the time is up, and not after a whole half epoch.
        return {"seconds_a_half_epoch": _compute_min_interval(times[:-1])}
    return training | {
        "seconds_to_best": _compute_min_interval(times) * (accuracies.index(max(accuracies)) + 1)
    }


def _compute_min_interval(check_times: Sequence[float]) -> float:
    """Return the shortest interval between `check_times`, which excludes pauses from the peer's time."""
    return min(later - earlier for earlier, later in pairwise(check_times))


def time_plain_pipeline(scans: list[Path], root: Path, sample: list[Path]) -> float:
    """Return ms per page for pytesseract on `scans` plus the paper's plain PyTorch model on `sample`."""
    start = time.perf_counter()
    run_pytesseract(scans)
    ocr = time.perf_counter() - start
    with_texts = copy_pages(root / "test", sample, texts=True)
    network = float(time_command(sys.executable, PEERS / "plain_pytorch.py", "predict", with_texts).stdout)
    return 1000 * (ocr / len(scans) + network / len(sample))


def _time_cold_start(directory: Path, page: Path) -> dict[str, str]:
    pairs = [
        (
            time_cli("predict", directory, page).seconds,
            time_command(sys.executable, "-c", "import torch, timm").seconds,
        )
        for _ in range(ROUNDS)
    ]
    return {
        "Cold predict of one page (s)": format_median_range(measured for measured, _ in pairs),
        "Cold predict, over importing torch and timm (x)": format_median_range(
            measured / import_seconds for measured, import_seconds in pairs
        ),
    }
