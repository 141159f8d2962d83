"""Calibration, out-of-distribution rejection and rare-class recall of the recommended config."""

from pathlib import Path
from statistics import mean

import numpy as np

import fusekit
from benchmarks.harness import copy_pages, link_splits, sample_per_class, train_untimed


def run_benchmark(data: Path) -> dict[str, object]:
    root = data / "rvl5"
    classifier = train_untimed("recommended", root)
    scores = classifier.evaluate(root)
    # The other third of the photos was used to design the out-of-distribution check.
    photos = classifier.predict(sorted((data / "products/photos").iterdir())[::9])
    results: dict[str, object] = {
        **{name: scores[name] for name in ("accuracy", "calibration_error", "thresholds")},
        "Own test pages answered as unsure": sum(scores["unsure"].values()) / scores["count"],
        f"Product photos answered as unsure, of {len(photos)}": mean(photo.label is None for photo in photos),
    }
    return results | _measure_unknown_types(data, classifier) | _measure_rare_class(root)


def _measure_unknown_types(data: Path, recommended: fusekit.Classifier) -> dict[str, object]:
    """Predict raw scans of the five known classes and of rvl16's other eleven, at `sort`'s threshold."""
    root = data / "rvl5"
    known = sorted(copy_pages(root, sorted(root.glob("test/*/*.png"))[::2], texts=False).rglob("*.png"))
    others = [
        page for page in sorted(data.glob("rvl16/test/*/*")) if page.parent.name not in recommended.labels
    ]
    runs = {
        "recommended": recommended,
        "with unlabelled data": train_untimed("recommended", root, unlabelled=data / "rvl16/train"),
        "fast": train_untimed("fast", root),
    }
    results: dict[str, object] = {}
    for name, classifier in runs.items():
        known_predictions, unknown_predictions = (
            classifier.predict(pages, min_confidence=classifier.threshold) for pages in (known, others)
        )
        results[f"{name}: filed, of known and of unknown types"] = _format_filed_fractions(
            known_predictions, unknown_predictions, 0
        )
        min_confidence = float(
            np.quantile(
                [prediction.confidence if prediction.label else 0 for prediction in known_predictions], 0.2
            )
        )
        results[f"{name}: the same, raising the threshold to file 80% at most"] = _format_filed_fractions(
            known_predictions, unknown_predictions, min_confidence
        )
        for early_exit in (False, True):
            predictions = classifier.predict(known, early_exit=early_exit)
            accuracy = mean(
                prediction.guess == page.parent.name
                for prediction, page in zip(predictions, known, strict=True)
            )
            early_exit_rate = mean(prediction["early_exit"] for prediction in predictions)
            results[f"{name}: raw scans right, with {early_exit_rate:.0%} stopping early"] = accuracy
        letters = classifier.predict(sorted(data.glob("awkward/clean_letter_*")))
        results[f"{name}: clean letters"] = ", ".join(prediction.label or "unsure" for prediction in letters)
    return results


def _format_filed_fractions(
    known: list[fusekit.Prediction], others: list[fusekit.Prediction], min_confidence: float
) -> str:
    fractions = (
        mean(bool(a.label) and a.confidence >= min_confidence for a in predictions)
        for predictions in (known, others)
    )
    return "; ".join(f"{fraction:.1%}" for fraction in fractions)


def _measure_rare_class(root: Path) -> dict[str, str]:
    """Train on 4 letters and 160 pages of every other class, and report recall on letters."""
    pages, recalls = sorted(root.glob("train/*/*.png")), []
    others = [page for page in pages if page.parent.name != "letter"]
    for seed in range(3):
        letters, _ = sample_per_class(set(pages) - set(others), 4, seed)
        data = link_splits({"train": letters + others, "test": root.glob("test/*/*.png")})
        scores = train_untimed("recommended", data).metrics["test"]
        recalls.append(f"{scores['per_class']['letter']['accuracy']:.0%} ({scores['accuracy']:.1%})")
    return {"From 4 letters: test letters found (accuracy), in three draws": ", ".join(recalls)}
