"""Distillation: its time, and the small run's accuracy, speed and size. About 45 minutes on two cores.

The unlabelled data is rvl5, rvl16 and the letters. `distill` excludes its teacher's test documents.
The rvl16 run is timed: its cache holds only what training its teacher left there.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import fusekit as api
from benchmarks.field import time_plain_pipeline
from benchmarks.harness import (
    SHARED_CACHE,
    copy_pages,
    create_temp_directory,
    link_splits,
    sample_per_class,
    time_cli,
    train_untimed,
)
from fusekit.cli import configure_process

Results = Iterator[tuple[str, object]]


def run_benchmark(data: Path) -> dict[str, object]:
    results, rvl16_student = {}, create_temp_directory() / "small"
    for part in (
        _measure_rvl16(data, rvl16_student),
        _measure_rvl5(data),
        _measure_receipts(data, rvl16_student),
    ):
        for label, result in part:
            print(f"{label}: {result}", file=sys.stderr, flush=True)
            results[label] = result
    return results


def _time_distillation(
    teacher: Path, out: Path, unlabelled_directories: list[Path], *options: object, cache: Path = SHARED_CACHE
) -> float:
    """Return the wall time of `fusekit distill`, in seconds."""
    arguments = [
        word for unlabelled_data in unlabelled_directories for word in ("--unlabelled", unlabelled_data)
    ]
    completed = time_cli("distill", teacher, *arguments, "--out", out, *options, cache=cache)
    print(completed.stdout, file=sys.stderr, flush=True)
    return completed.seconds


def _compare_accuracies(name: str, teacher: Path, student_directory: Path, labelled: Path) -> Results:
    runs = {
        "teacher": api.Run(teacher),
        "distilled": api.Run(student_directory),
        "fast": train_untimed("fast", labelled).run,
    }
    for split in ("test", "cross_validation"):
        scores = (f"{run_name} {run.metrics[split]['accuracy']:.1%}" for run_name, run in runs.items())
        yield f"{name}: accuracy, {split}", ", ".join(scores)


def _summarize_student(name: str, student_directory: Path) -> Results:
    summary = api.Run(student_directory).distillation
    yield f"{name}: pages, epochs", f"{summary['pages']}, {len(summary['history'])}"
    yield f"{name}: agreement on held-out unlabelled pages", summary["agreement"]["as scanned"]
    yield f"{name}: the image alone answers", summary["image_alone"]
    yield f"{name}: the run (MB)", sum(file.stat().st_size for file in student_directory.iterdir()) / 1e6
    yield f"{name}: predicts through", api.load(student_directory, device="cpu").engine


def _list_unlabelled_directories(data: Path) -> list[Path]:
    return [data / name for name in ("rvl5", "rvl16", "letters")]


def _measure_rvl16(data: Path, student_directory: Path) -> Results:
    teacher, cache = create_temp_directory() / "teacher", create_temp_directory()
    time_cli("train", "--data", data / "rvl16", "--out", teacher, cache=cache)
    yield (
        "rvl16: the whole command (minutes)",
        _time_distillation(teacher, student_directory, _list_unlabelled_directories(data), cache=cache) / 60,
    )
    shutil.copytree(cache, SHARED_CACHE, dirs_exist_ok=True)
    yield (
        "rvl16: its steps (s)",
        {step: round(s) for step, s in api.Run(student_directory).distillation["seconds"].items()},
    )
    yield from _compare_accuracies("rvl16", teacher, student_directory, data / "rvl16")
    yield from _summarize_student("rvl16", student_directory)


def _measure_rvl5(data: Path) -> Results:
    root, student_directory = data / "rvl5", create_temp_directory() / "small"
    teacher = train_untimed("recommended", root)
    _time_distillation(teacher.run.directory, student_directory, _list_unlabelled_directories(data))
    yield from _compare_accuracies("rvl5", teacher.run.directory, student_directory, root)
    yield from _summarize_student("rvl5", student_directory)
    pages = sorted(root.glob("test/*/*.png"))[::2]
    scans = sorted(copy_pages(root, pages, texts=False).rglob("*.png"))
    classifiers = {"teacher": teacher, "distilled": api.load(student_directory, cache=True)}
    for run_name, classifier in classifiers.items():
        predictions = classifier.predict(scans)
        accuracy = mean(
            prediction.guess == scan.parent.name for prediction, scan in zip(predictions, scans, strict=True)
        )
        yield f"rvl5: {len(scans)} raw scans right with early exit, {run_name}", accuracy
    letters = classifiers["distilled"].predict(sorted(data.glob("awkward/clean_letter_*")))
    yield "rvl5: clean letters, distilled", ", ".join(prediction.label or "unsure" for prediction in letters)
    peer = time_plain_pipeline(scans[::3], root, pages[::8])
    yield "rvl5: raw scans, pytesseract and the plain model (ms a page)", peer
    os.environ["FUSEKIT_CACHE_DIR"] = str(create_temp_directory())
    for run_name, classifier in classifiers.items():
        # With the command line's allocator settings, which the peer has too.
        with ProcessPoolExecutor(1, get_context("spawn"), configure_process) as executor:
            milliseconds = executor.submit(_time_prediction, classifier.run.directory, scans[::3]).result()
        yield f"rvl5: raw scans, {run_name} (ms a page; x)", f"{milliseconds:.0f}; {peer / milliseconds:.1f}"


def _time_prediction(directory: Path, scans: list[Path]) -> float:
    classifier = api.load(directory)
    classifier.predict(scans[:4], early_exit=False)
    start = time.perf_counter()
    classifier.predict(scans)
    return 1000 * (time.perf_counter() - start) / len(scans)


def _measure_receipts(data: Path, student: Path) -> Results:
    """Reuse the encoder of `student`, which was distilled on office scans, on out-of-domain receipts."""
    train, test = sample_per_class(data.glob("receipts/*/*.pdf"), 8, seed=0)
    labelled, student_directory = (
        link_splits({"train": train, "test": test}),
        create_temp_directory() / "small",
    )
    teacher = train_untimed("recommended", labelled).run.directory
    _time_distillation(teacher, student_directory, [labelled], "--reuse", student)
    yield from _compare_accuracies("Receipts, 8 a class", teacher, student_directory, labelled)
