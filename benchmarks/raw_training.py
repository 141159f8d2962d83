"""From raw scans to a trained model, against pytesseract and then AutoGluon (see field.py)."""

import json
import time
from pathlib import Path

from benchmarks.field import train_autogluon
from benchmarks.harness import copy_pages, create_temp_directory, time_cli
from benchmarks.ocr import run_pytesseract


def run_benchmark(data: Path) -> dict[str, object]:
    root = data / "rvl5"
    scans, out, cache = (
        copy_pages(root, root.glob("*/*/*.png"), texts=False),
        create_temp_directory() / "run",
        create_temp_directory(),
    )
    seconds = time_cli("train", "--data", scans, "--out", out, cache=cache).seconds
    scores = json.loads(time_cli("evaluate", out, "--data", scans, "--json", cache=cache).stdout)
    results = {"Train, cold (s)": seconds, "Accuracy": scores["accuracy"], "Early exit": scores["early_exit"]}
    if "seconds_to_best" in (peer := train_autogluon(root)):
        # The peer needs OCR only for the pages that it trains on, timed here on a tenth of them.
        sample = sorted([*root.glob("train/*/*.png"), *root.glob("val/*/*.png")])[::10]
        start = time.perf_counter()
        run_pytesseract(sample)
        ocr = 10 * (time.perf_counter() - start)
        results["Against OCR and the peer (x)"] = (ocr + peer["seconds_to_best"]) / seconds
    return results
