"""Accuracy by the number of labelled examples, with and without unlabelled data."""

from pathlib import Path
from statistics import mean

from benchmarks.harness import format_median_range, link_splits, sample_per_class, train_untimed

DRAWS = 3


def run_benchmark(data: Path) -> dict[str, object]:
    pages, test = sorted(data.glob("rvl16/train/*/*")), sorted(data.glob("rvl16/test/*/*"))
    receipts = sorted(data.glob("receipts/*/*.pdf"))
    results: dict[str, object] = {}
    for config_name in ("recommended", "fast"):
        results[f"rvl16, 40 a class, {config_name}"] = _measure_accuracy(config_name, pages, test)
        draws = (sample_per_class(receipts, 8, seed) for seed in range(DRAWS))
        results[f"Receipts, 8 a class, {config_name}"] = format_median_range(
            _measure_accuracy(config_name, *draw) for draw in draws
        )
    for count in (1, 5):
        draws = [sample_per_class(pages, count, seed) for seed in range(DRAWS)]
        results[f"rvl16, {count} a class"] = format_median_range(
            _measure_accuracy("recommended", labelled, test) for labelled, _ in draws
        )
        with_unlabelled = (
            _measure_accuracy("recommended", labelled, test, remaining) for labelled, remaining in draws
        )
        results[f"rvl16, {count} a class, and unlabelled data"] = format_median_range(with_unlabelled)
    results["rvl16, 5 a class, fast"] = format_median_range(
        _measure_accuracy("fast", labelled, test) for labelled, _ in draws
    )

    names = sorted({page.parent.name for page in pages})
    predictions = train_untimed("recommended", None, classes=names, unlabelled=data / "rvl16/train").predict(
        test
    )
    accuracy = (
        prediction.guess == page.parent.name for prediction, page in zip(predictions, test, strict=True)
    )
    results["rvl16, class names and unlabelled data"] = 100 * mean(accuracy)
    return results


def _measure_accuracy(
    config_name: str, train: list[Path], test: list[Path], unlabelled_data: list[Path] | None = None
) -> float:
    unlabelled = [link_splits({"unlabelled": unlabelled_data})] if unlabelled_data else []
    classifier = train_untimed(
        config_name, link_splits({"train": train, "test": test}), unlabelled=unlabelled
    )
    return 100 * classifier.metrics["test"]["accuracy"]
