"""A training epoch of the paper's composition, against the same model in plain PyTorch."""

import sys
from pathlib import Path

from benchmarks.harness import EXAMPLES, PEERS, copy_pages, create_temp_directory, time_cli, time_command
from fusekit import Run


def run_benchmark(data: Path) -> dict[str, float]:
    # A fifth of the training split, for both sides: ten steps an epoch.
    root = data / "rvl5"
    pages = sorted(root.glob("train/*/*.png"))[::5] + sorted(root.glob("val/*/*.png"))[::40]
    subset, cache = copy_pages(root, pages, texts=True), create_temp_directory()
    plain = time_command(sys.executable, PEERS / "plain_pytorch.py", "epoch", subset / "train")
    results = {
        "Plain PyTorch, an epoch of 160 pages (s)": float(plain.stdout),
        "Plain PyTorch, peak (MB)": plain.peak_mb,
    }
    for precision in ("auto", "float32"):
        out = create_temp_directory() / "run"
        settings = f"train.precision={precision}", "train.epochs=2", "train.ocr_sample=0"
        options = [argument for setting in settings for argument in ("--set", setting)]
        completed = time_cli(
            "train", EXAMPLES / "tobacco_sidetune.toml", "--data", subset, "--out", out, *options, cache=cache
        )
        name, seconds = f"fusekit on {Run(out).info['hardware']}", Run(out).history[-1]["seconds"]
        results[f"{name}, the same epoch (s)"] = seconds
        results[f"{name}, speed-up (x)"] = float(plain.stdout) / seconds
        results[f"{name}, peak (MB)"] = completed.peak_mb
    return results
