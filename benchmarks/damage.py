"""Accuracy of the recommended config on rotated and photocopied pages."""

from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.harness import train_untimed


def simulate_photocopy(page: Image.Image) -> Image.Image:
    """Skew, blur, add noise to and binarise `page`."""
    rng = np.random.default_rng(0)
    blurred = page.rotate(1, Image.Resampling.BILINEAR, fillcolor=255).filter(ImageFilter.GaussianBlur(0.6))
    noisy = np.asarray(blurred) + rng.normal(0, 22, (page.height, page.width))
    return Image.fromarray(np.where(noisy > 180, 255, 0).astype(np.uint8))


TRANSFORMS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "upright": lambda page: page,
    "turned by 90 degrees": lambda page: page.rotate(90, expand=True),
    "turned by 180 degrees": lambda page: page.rotate(180),
    "photocopied": simulate_photocopy,
}


def run_benchmark(data: Path) -> dict[str, object]:
    classifier, results = train_untimed("recommended", data / "rvl5"), {}
    pages = sorted(data.glob("rvl5/test/*/*.png"))[::2]
    for name, transform in TRANSFORMS.items():
        predictions = classifier.predict([transform(Image.open(page)) for page in pages])
        accuracy = mean(
            prediction.guess == page.parent.name for prediction, page in zip(predictions, pages, strict=True)
        )
        results[f"Accuracy on {len(pages)} raw scans, {name}, with early exit"] = accuracy
    return results
