"""AutoGluon MultiModal as a peer. Runs in an environment of its own, and imports no fusekit.

    python autogluon_peer.py train DATA MODEL [SECONDS]   until validation accuracy stops improving
    python autogluon_peer.py predict DATA MODEL   times bulk and single-page prediction
    python autogluon_peer.py prices TABLE MODEL SECONDS   regression, within a time limit

Each prints one line of JSON last.
"""

import ctypes
import json
import statistics
import sys
import time
from pathlib import Path

STARTED = time.time()

if sys.platform == "linux":
    # The allocator settings that fusekit's command line uses. Without them page faults dominate a step.
    ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
    ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD

import pandas as pd  # noqa: E402 (the imports are part of the whole command's time)
import torch  # noqa: E402
from autogluon.multimodal import MultiModalPredictor  # noqa: E402
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator  # noqa: E402

# AutoGluon forces float32 on a CPU. This lets its matrix products use bfloat16 where the hardware has it.
torch.set_float32_matmul_precision("medium")

HYPERPARAMETERS = {
    "model.names": ["timm_image", "hf_text", "fusion_mlp"],
    "model.timm_image.checkpoint_name": "mobilenetv3_large_100",
    "model.hf_text.checkpoint_name": "sentence-transformers/all-MiniLM-L6-v2",
    # The default centre crop cuts off a page's letterhead and signature.
    "model.timm_image.train_transforms": ["resize_to_square"],
    "model.timm_image.val_transforms": ["resize_to_square"],
    # The length that this MiniLM is published for, and much faster than the default of 512.
    "model.hf_text.max_text_len": 256,
    # Synonym augmentation fetches NLTK corpora in the middle of training.
    "model.hf_text.text_trivial_aug_maxscale": 0.0,
    # The default of 128 leaves six updates an epoch on 800 pages.
    "env.batch_size": 16,
    "env.per_gpu_batch_size": 16,
    # Loader processes only take cores from the network on a small machine.
    "env.num_workers": 0,
    "env.num_workers_inference": 0,
}


def load_table(split: Path) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "image": str(page),
            "text": page.with_suffix(".txt").read_text(encoding="utf-8"),
            "label": page.parent.name,
        }
        for page in sorted(split.glob("*/*.png"))
    )


def train(data: Path, model: Path, seconds: str = "") -> dict[str, object]:
    predictor = MultiModalPredictor(label="label", path=str(model), presets="medium_quality")
    predictor.fit(
        load_table(data / "train"),
        tuning_data=load_table(data / "val"),
        hyperparameters=HYPERPARAMETERS,
        column_types={"image": "image_path", "text": "text"},
        time_limit=int(seconds) if seconds else None,
        seed=0,
    )
    checks = EventAccumulator(str(model)).Reload().Scalars("val_accuracy")
    return {
        "val_accuracy": max(check.value for check in checks),
        "test_accuracy": predictor.evaluate(load_table(data / "test"), metrics=["accuracy"])["accuracy"],
        "curve": [[round(check.wall_time - STARTED), round(check.value, 3)] for check in checks],
    }


def predict(data: Path, model: Path) -> dict[str, object]:
    predictor = MultiModalPredictor.load(str(model))
    pages = load_table(data / "test").drop(columns="label")[::2]

    def time_prediction(rows: pd.DataFrame, *, realtime: bool) -> float:
        start = time.perf_counter()
        predictor.predict_proba(rows, realtime=realtime)
        return time.perf_counter() - start

    time_prediction(pages[:16], realtime=False)
    return {
        "bulk_ms": 1000 * time_prediction(pages, realtime=False) / len(pages),
        "single_ms": 1000
        * statistics.median(
            time_prediction(pages[i : i + 1], realtime=True) for i in range(0, len(pages), 8)
        ),
    }


def fit_prices(path: Path, model: Path, seconds: str) -> dict[str, object]:
    rows = pd.read_csv(path).fillna({"image": "", "text": ""})
    train, val, test = (
        rows[rows["split"] == name].drop(columns="split") for name in ("train", "val", "test")
    )
    predictor = MultiModalPredictor(
        label="label", problem_type="regression", eval_metric="mae", path=str(model), presets="medium_quality"
    )
    predictor.fit(
        train,
        tuning_data=val,
        hyperparameters=HYPERPARAMETERS,
        column_types={"image": "image_path", "text": "text"},
        time_limit=round(float(seconds)),
        seed=0,
    )
    return {"mae": float((predictor.predict(test) - test["label"]).abs().mean()), "count": len(test)}


if __name__ == "__main__":
    command = {"train": train, "predict": predict, "prices": fit_prices}[sys.argv[1]]
    print(json.dumps(command(Path(sys.argv[2]).resolve(), Path(sys.argv[3]).resolve(), *sys.argv[4:])))
