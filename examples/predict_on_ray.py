"""Predict an archive on a Ray cluster, and write the output of `fusekit predict --format jsonl`.

    python examples/predict_on_ray.py runs/mine archive/ --out answers.jsonl

Every node needs fusekit and Tesseract, and must see the run and the documents under the same paths.
"""

import json
import math
import os
import pickle
from pathlib import Path
from typing import TextIO

import click
import numpy as np
import ray

import fusekit

BATCH_SIZE = 16


class PredictionWorker:
    """Loads the run once, and predicts batches of records on one core."""

    def __init__(self, run: Path, min_confidence: float) -> None:
        os.environ["FUSEKIT_CORES"] = "1"  # Ray starts a worker for each core.
        self.classifier = fusekit.load(run, device="cpu")
        self.min_confidence = min_confidence

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, list]:
        records = [pickle.loads(record) for record in batch["record"]]
        predictions = list(self.classifier.stream(records, min_confidence=self.min_confidence))
        # As JSON, because an error has other keys than an answer, and a table's rows must be alike.
        return {
            "line": [json.dumps(prediction) for prediction in predictions],
            "failed": [bool(prediction.error) for prediction in predictions],
        }


@click.command()
@click.argument("run", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", type=click.File("x", encoding="utf-8"), required=True, help="A new JSON Lines file.")
@click.option(
    "--workers", type=click.IntRange(1), help="[default: up to one for each of the cluster's cores]"
)
@click.option("--min-confidence", type=click.FloatRange(0, 1), default=0.0, help="Unsure below this.")
def main(run: Path, paths: tuple[str, ...], out: TextIO, workers: int | None, min_confidence: float) -> None:
    """Predict files, directories or a table with RUN."""
    try:
        # A record names a document and its text or cells. Only the workers read the files.
        records = fusekit.load(run, device="cpu").records(paths)
    except fusekit.FusekitError as error:
        raise click.UsageError(str(error)) from None
    if not records:
        raise click.UsageError(f"there is nothing to predict in {', '.join(paths)}.")
    out.flush()  # click opens the file at its first use, and a bad --out should stop us before the work.

    ray.data.DataContext.get_current().execution_options.preserve_order = True
    dataset = ray.data.from_items(
        [{"record": pickle.dumps(record)} for record in records],
        override_num_blocks=math.ceil(len(records) / BATCH_SIZE),
    )
    predictions = dataset.map_batches(
        PredictionWorker,
        fn_constructor_args=(run, min_confidence),
        batch_size=None,  # a block at a time
        compute=ray.data.ActorPoolStrategy(size=workers),
        num_cpus=1,
    )
    failed = False
    for prediction in predictions.iter_rows():
        print(prediction["line"], file=out)
        failed |= bool(prediction["failed"])
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
