"""Film genres from poster and plot, and prices from photo and text.

AutoGluon takes part in the second if AUTOGLUON_PYTHON names the Python of an environment that has it.
"""

import json
import os
from pathlib import Path

import pandas as pd

from benchmarks.harness import PEERS, create_temp_directory, time_cli, time_command, train_untimed
from fusekit import Run

PEER_TIME_FACTOR = 10


def run_benchmark(data: Path) -> dict[str, object]:
    return measure_prices(data) | measure_genres(data)


def measure_genres(data: Path) -> dict[str, object]:
    films = train_untimed("recommended", data / "movies/movies.csv", overrides={"task.kind": "multilabel"})
    return {
        f"Genres, {split}: micro and macro F1": f"{scores['micro_f1']:.3f}, {scores['macro_f1']:.3f}"
        for split, scores in films.metrics.items()
    }


def measure_prices(data: Path) -> dict[str, object]:
    items = pd.read_csv(data / "products/products.csv").dropna(subset="price")
    items = items.assign(image=str(data / "products") + os.sep + items["image"], label=items["price"])
    directory = create_temp_directory()
    items[["image", "text", "label"]].assign(id=items.index).to_csv(
        table := directory / "prices.csv", index=False
    )
    completed = time_cli(
        "train", "fast", "--data", table, "--set", "task.kind=regression", "--out", directory / "run"
    )
    scores = (saved := Run(directory / "run")).metrics["test"]
    results = {f"Prices, fast: {name}": scores[name] for name in ("mae", "r2", "coverage", "count")}
    results["Prices, fast: training from cold (s)"] = completed.seconds
    if python := os.environ.get("AUTOGLUON_PYTHON"):
        splits = pd.Series({int(row["id"]): row["split"] for row in saved.split})
        items[["image", "text", "label"]].assign(split=splits).to_csv(table, index=False)
        peer = time_command(
            python,
            PEERS / "autogluon_peer.py",
            "prices",
            table,
            directory / "peer",
            PEER_TIME_FACTOR * completed.seconds,
        )
        results |= {f"Prices, AutoGluon: {k}": v for k, v in json.loads(peer.stdout.splitlines()[-1]).items()}
        results["Prices, AutoGluon: whole command (s)"] = peer.seconds
    return results
