"""Training, resuming, sweeping, distilling and prediction on CUDA: checked against the CPU, and timed.

Every page has its text, so nothing needs OCR. FUSEKIT_BENCHMARK_SIGLIP names a local copy of SigLIP.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

import fusekit
from benchmarks.harness import (
    EXAMPLES,
    PEERS,
    copy_pages,
    create_temp_directory,
    format_median_range,
    time_command,
)
from fusekit import Classifier
from fusekit.training import trainer

Results = Iterator[tuple[str, object]]
SIGLIP = os.environ.get("FUSEKIT_BENCHMARK_SIGLIP", "google/siglip2-base-patch16-224")
PAPER = EXAMPLES / "tobacco_sidetune.toml"
GPU, DEVICES = "cuda", ("cpu", "cuda")
MIN_AGREEMENT = 0.95
MAX_ACCURACY_DROP = 0.1


def run_benchmark(data: Path) -> dict[str, object]:
    if not torch.cuda.is_available():
        return {"Skipped": "torch finds no CUDA device"}
    steps = check_frozen, check_epochs, check_sweep, check_distillation, time_epoch, time_prediction
    results = {label: result for step in steps for label, result in step(data / "rvl5")}
    return {"GPU": f"{torch.cuda.get_device_name()}, torch {torch.__version__}"} | results


def time_call[T](call: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def train_on_device(
    device: str, config: Any, data: Path, overrides: dict[str, Any], **options: Any
) -> Classifier:
    overrides = {"train.device": device, "train.ocr_sample": 0} | overrides
    return fusekit.train(
        config, data=data, overrides=overrides, **{"out": create_temp_directory() / "run"} | options
    )


@cache
def train_recommended(root: Path, device: str) -> tuple[Classifier, float]:
    os.environ["FUSEKIT_CACHE_DIR"] = str(create_temp_directory())
    return time_call(partial(train_on_device, device, None, root, {"branches.siglip.encoder.model": SIGLIP}))


@cache
def copy_sample(root: Path) -> Path:
    return copy_pages(root, sorted(root.glob("*/*/*.png"))[::7], texts=True)


def compare_answers(name: str, expected: Classifier, actual: Classifier, root: Path) -> Results:
    """Raise `AssertionError` if fewer than `MIN_AGREEMENT` of the test pages get the same class."""
    pairs = list(zip(*(model.predict(root / "test") for model in (expected, actual)), strict=True))
    agreement = np.mean([first.guess == second.guess for first, second in pairs])
    gap = np.median([abs(first.confidence - second.confidence) for first, second in pairs])
    assert agreement >= MIN_AGREEMENT, f"{name}: only {agreement:.1%} of the answers agree"
    yield f"{name}: same class; median difference in confidence", f"{agreement:.1%}; {gap:.1e}"


def compare_engines(name: str, trained: Classifier, root: Path) -> Results:
    on_cpu, on_gpu = (fusekit.load(trained.run.directory, device=device) for device in DEVICES)
    yield from compare_answers(f"{name}, predicting on each device", on_cpu, on_gpu, root)


def compare_accuracies(name: str, on_cpu: float, on_gpu: float) -> Results:
    assert on_gpu >= on_cpu - MAX_ACCURACY_DROP, f"{name}: accuracy is {on_gpu}, and {on_cpu} on the CPU"
    yield f"{name}: test accuracy, CPU; GPU", f"{on_cpu:.1%}; {on_gpu:.1%}"


def check_frozen(root: Path) -> Results:
    (on_cpu, cpu_seconds), (on_gpu, gpu_seconds) = (train_recommended(root, device) for device in DEVICES)
    yield "Recommended: training from a cold cache, CPU; GPU (s)", f"{cpu_seconds:.1f}; {gpu_seconds:.1f}"
    yield from compare_answers("Recommended, trained on each device", on_cpu, on_gpu, root)
    yield from compare_engines("Recommended", on_gpu, root)


def check_epochs(root: Path) -> Results:
    sample, overrides = copy_sample(root), {"train.epochs": 6}
    on_cpu, on_gpu = (train_on_device(device, PAPER, sample, overrides) for device in DEVICES)
    yield from compare_accuracies(
        "Paper", *(classifier.metrics["test"]["accuracy"] for classifier in (on_cpu, on_gpu))
    )
    yield from compare_engines("Paper", on_gpu, sample)

    def interrupt(event: str, values: dict[str, float]) -> None:
        if event == "epoch" and values["epoch"] == 3:
            raise KeyboardInterrupt

    output_directory = create_temp_directory() / "run"
    with patch.object(trainer, "emit_event", interrupt), suppress(KeyboardInterrupt):
        train_on_device(GPU, PAPER, sample, overrides, out=output_directory)
    assert not output_directory.exists(), "training was not interrupted"
    resumed = train_on_device(GPU, PAPER, sample, overrides, out=output_directory, resume=True)
    losses = (f"{classifier.run.history[-1]['loss']:.5f}" for classifier in (on_cpu, on_gpu, resumed))
    yield "Paper: last loss, CPU; GPU; GPU resumed", "; ".join(losses)
    yield from compare_answers("Paper, resumed and uninterrupted", on_gpu, resumed, sample)


def check_sweep(root: Path) -> Results:
    accuracies, vary = [], {"fusion.kind": ["concat", "alpha_sum", "gated", "late"]}
    for device in DEVICES:
        directory, overrides = (
            create_temp_directory() / "sweep",
            {"train.device": device, "train.ocr_sample": 0},
        )
        sweep = partial(
            fusekit.sweep, "fast", data=root, out=directory, vary=vary, seeds=1, overrides=overrides
        )
        yield f"Sweep of four fusions, {device} (s)", time_call(sweep)[1]
        trials = [fusekit.Run(path.parent) for path in directory.rglob("run.json")]
        accuracies.append(statistics.mean(trial.metrics["test"]["accuracy"] for trial in trials))
    yield from compare_accuracies("Sweep", *accuracies)


def check_distillation(root: Path) -> Results:
    teacher, overrides = train_recommended(root, GPU)[0], {"train.device": GPU}
    student = fusekit.distill(
        teacher.run.directory,
        unlabelled=root / "train",
        out=create_temp_directory() / "run",
        minutes=0.25,
        overrides=overrides,
    )
    history = student.run.distillation["history"]
    assert history[-1]["loss"] < history[0]["loss"], f"the student's loss did not fall: {history}"
    yield "Distilling: an epoch (s)", format_median_range(line["seconds"] for line in history[1:])
    accuracies = (f"{classifier.metrics['test']['accuracy']:.1%}" for classifier in (teacher, student))
    yield "Distilling: test accuracy, teacher; student", "; ".join(accuracies)
    yield from compare_engines("Distilled", student, root)


def time_epoch(root: Path) -> Results:
    """Report the median time of the epochs after the first, excluding validation."""
    plain = float(
        time_command(sys.executable, PEERS / "plain_pytorch.py", "epoch", root / "train", GPU).stdout
    )
    seconds = [line["seconds"] for line in train_on_device(GPU, PAPER, root, {"train.epochs": 6}).run.history]
    yield "Paper: an epoch, plain PyTorch with 8 workers (s)", plain
    yield "Paper: the first epoch; later epochs (s)", f"{seconds[0]:.3g}; {format_median_range(seconds[1:])}"
    yield "Paper: speed-up (x)", plain / statistics.median(seconds[1:])


def time_prediction(root: Path) -> Results:
    """Report the median of three passes with a loaded model and no cache."""
    page_count, worker_counts = len(list(root.rglob("*.png"))), (0, 8)
    peer = time_command(sys.executable, PEERS / "plain_siglip.py", SIGLIP, root, GPU, *worker_counts)
    for count, seconds in zip(worker_counts, peer.stdout.split(), strict=True):
        yield f"Prediction: plain SigLIP with {count} workers (pages/s)", page_count / float(seconds)
    directory = train_recommended(root, GPU)[0].run.directory
    os.environ["FUSEKIT_CACHE_DIR"] = str(create_temp_directory())
    classifier = fusekit.load(directory, device=GPU)
    classifier.predict(root / "val", early_exit=False)
    for early_exit in (True, False):
        passes = (time_call(partial(classifier.predict, root, early_exit=early_exit)) for _ in range(3))
        yield (
            f"Prediction: {early_exit=} (pages/s)",
            format_median_range(page_count / seconds for _, seconds in passes),
        )
