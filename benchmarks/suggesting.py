"""Active learning on rvl16: accuracy from suggested against random labels, with an oracle labeller."""

import random
from pathlib import Path
from statistics import mean

from benchmarks.harness import link_splits, train_untimed
from fusekit import Classifier, suggest

DRAWS = 3
POOL_FRACTION = 0.9
ROUNDS = (40, 80, 160, 240)
SCORED = (40, 160, 240)


def run_benchmark(data: Path) -> dict[str, object]:
    pages, test = sorted(data.glob("rvl16/train/*/*")), sorted(data.glob("rvl16/test/*/*"))
    scores: dict[str, list[float]] = {}
    for seed in range(DRAWS):
        # `suggest` has no randomness of its own, so each draw gets another 90% of the pool.
        pool = random.Random(seed).sample(pages, round(POOL_FRACTION * len(pages)))
        labelled: list[Path] = []
        classifier = None
        for count in ROUNDS:
            labelled += [Path(pick.path) for pick in suggest(pool, classifier, count=count - len(labelled))]
            classifier = _train_on_pages(labelled)
            if count not in SCORED:
                continue
            for strategy, model in (("suggested", classifier), ("random", _train_on_pages(pool[:count]))):
                predictions = model.predict(test, early_exit=False)
                accuracy = (
                    prediction.guess == page.parent.name
                    for prediction, page in zip(predictions, test, strict=True)
                )
                scores.setdefault(f"rvl16, {count} {strategy} labels", []).append(100 * mean(accuracy))
    return {name: f"{mean(runs):.1f} ({min(runs):.1f} to {max(runs):.1f})" for name, runs in scores.items()}


def _train_on_pages(pages: list[Path]) -> Classifier:
    return train_untimed("recommended", link_splits({"": pages}), overrides={"data.few": len(pages)})
