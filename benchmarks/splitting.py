"""How well and how quickly stacks of held-out documents are cut."""

import json
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from PIL import Image, ImageSequence

from benchmarks.harness import (
    create_temp_directory,
    format_median_range,
    join_pdfs,
    link_splits,
    sample_per_class,
    time_cli,
    train_untimed,
)
from fusekit import load

HEIGHT = 1600
DRAWS = 3
TIMED_DOCUMENTS = 12
TITLES = {
    "f1": "F1 on first pages",
    "cut_right": "cut right",
    "cut_and_labelled_right": "cut and labelled right",
    "doubtful": "parts with a doubtful cut",
    "wrongly_cut": "multi-page documents cut when alone",
}


def run_benchmark(data: Path) -> dict[str, object]:
    return measure_letters(data) | measure_receipts(data)


def measure_letters(data: Path) -> dict[str, object]:
    """Cross-validate segmentation on the letters in `DRAWS` folds, reading every page."""
    (directory := create_temp_directory() / "letters").mkdir()
    files = [_normalize_height(file, directory) for file in sorted(data.glob("letters/*.tif"))]
    random.Random(0).shuffle(files)
    results: dict[str, object] = {}
    for count in (200, 60):
        draw_metrics = []
        for draw in range(DRAWS):
            test = files[draw::DRAWS]
            train = [file for file in files if file not in test][-count:]
            trained = train_untimed(
                "recommended", link_splits({"all": train}), overrides={"task.kind": "split"}
            )
            classifier = load(trained.run.directory, cache=True)
            draw_metrics.append(classifier.evaluate(link_splits({"all": test}))["stacks"])
        results |= _format_metrics(f"Letters, from {count}", draw_metrics)
    return results


def measure_receipts(data: Path) -> dict[str, object]:
    files, draw_metrics = sorted(data.glob("receipts/*/*.pdf")), []
    for seed in range(DRAWS):
        train, test = sample_per_class(files, 15, seed)
        classifier = train_untimed("recommended", link_splits({"train": train, "test": test}))
        draw_metrics.append(
            classifier.metrics["test"]["stacks"] | {"accuracy": classifier.metrics["test"]["accuracy"]}
        )
    results = _format_metrics("Receipts, 15 a class", draw_metrics)
    results["Receipts, 15 a class: labelled right when alone"] = format_median_range(
        metrics["accuracy"] for metrics in draw_metrics
    )
    return results | _time_commands(classifier.run.directory, test[:TIMED_DOCUMENTS])


def _time_commands(run_directory: Path, documents: Sequence[Path]) -> dict[str, object]:
    """Time `split` and `predict` on the concatenation of `documents`, from a cold cache."""
    stack, expected_ranges = join_pdfs(documents)
    splits, predictions = [], []
    for _ in range(2):
        predictions.append(time_cli("predict", run_directory, stack, "--per-page", "--no-early-exit").seconds)
        splits.append(
            time_cli("split", run_directory, stack, "--to", create_temp_directory(), "--format", "jsonl")
        )
    parts = {
        (line["first_page"], line["last_page"]) for line in map(json.loads, splits[0].stdout.splitlines())
    }
    return {
        f"A PDF of {len(expected_ranges)} receipts: cut right": len(parts & set(expected_ranges)),
        "Time of split --to, over predict --per-page --no-early-exit": (
            median(completed.seconds for completed in splits) / median(predictions)
        ),
    }


def _format_metrics(title: str, draw_metrics: list[dict]) -> dict[str, object]:
    keys = [key for key in TITLES if draw_metrics[0][key] is not None]
    return {
        f"{title}: {TITLES[key]}": format_median_range(metrics[key] for metrics in draw_metrics)
        for key in keys
    }


def _normalize_height(file: Path, directory: Path) -> Path:
    """Resize every page of `file` to `HEIGHT`, so that resolution does not reveal document boundaries."""
    with Image.open(file) as scan:
        pages = [
            page.convert("L")
            .resize((round(page.width * HEIGHT / page.height), HEIGHT), Image.Resampling.LANCZOS)
            .convert("1", dither=Image.Dither.NONE)
            for page in ImageSequence.Iterator(scan)
        ]
    pages[0].save(directory / file.name, save_all=True, append_images=pages[1:], compression="group4")
    return directory / file.name
