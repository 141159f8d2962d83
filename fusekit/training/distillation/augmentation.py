"""Augmentations that simulate other printers and scanners, for images of any size."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageChops, ImageFilter

BILINEAR = Image.Resampling.BILINEAR
MAX_SHIFT_FRACTION = 0.03


def clean_background(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Whiten the background and the margins of `page`, and lighten its strokes."""
    blurred = page.convert("L").filter(ImageFilter.BoxBlur(max(page.size) / 150))
    is_background = np.array(blurred) > rng.uniform(232, 246)
    rows, columns = (np.array(is_background.shape) * rng.uniform(0.02, 0.06)).astype(int) + 1
    is_background[:rows] = is_background[-rows:] = True
    is_background[:, :columns] = is_background[:, -columns:] = True
    cleaned = _apply_gamma(page, rng.uniform(0.5, 1))
    cleaned.paste("white", mask=Image.fromarray(is_background))
    return cleaned


def add_photocopy_noise(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Add speckle noise, a gray background and a dark edge to `page`, and darken its strokes."""
    size = int(rng.integers(200, 300))
    noise = np.full((size, size), rng.uniform(225, 255))
    is_speckle = rng.random(noise.shape) < rng.uniform(0.002, 0.015)
    noise[is_speckle] = rng.uniform(60, 220, is_speckle.sum())
    noise[:, : rng.integers(4)] = 40
    noise = np.rot90(noise, int(rng.integers(4)))
    layer = Image.fromarray(noise.astype(np.uint8)).resize(page.size, BILINEAR)
    return ImageChops.multiply(_apply_gamma(page, rng.uniform(1, 1.6)), layer.convert(page.mode))


def reduce_resolution(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Downsample `page` to 150-220 pixels per side, below the network's input size, and upsample it."""
    width, height = rng.integers(150, 220, 2).tolist()
    return page.resize((width, height), BILINEAR).resize(page.size, Image.Resampling.BICUBIC)


def sharpen_strokes(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    return page.filter(ImageFilter.UnsharpMask(max(page.size) / 224, int(rng.integers(50, 150))))


def crop_to_body(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Paste the cleaned body of `page`, without its header and footer, on a white canvas."""
    fractions = np.array([rng.uniform(0.15, 0.3), rng.uniform(0.55, 0.7), 0.08])
    top, bottom, margin = (fractions * page.height).astype(int).tolist()
    canvas = Image.new(page.mode, page.size, "white")
    canvas.paste(clean_background(page, rng).crop((0, top, page.width, bottom)), (0, margin))
    return canvas


# The keys are saved in distillation.json.
TRAINING_AUGMENTATIONS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "cleaner": clean_background,
    "noisier": add_photocopy_noise,
    "coarser": reduce_resolution,
    "sharper": sharpen_strokes,
}
VALIDATION_AUGMENTATIONS = TRAINING_AUGMENTATIONS | {"plainer": crop_to_body}
"""`crop_to_body` is excluded from training, so it simulates out-of-distribution pages."""


def augment_page(page: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Translate `page` randomly and, with probability 0.5, apply one of `TRAINING_AUGMENTATIONS`."""
    left, top = (rng.uniform(-MAX_SHIFT_FRACTION, MAX_SHIFT_FRACTION, 2) * page.size).astype(int).tolist()
    shifted = Image.new(page.mode, page.size, "white")
    shifted.paste(page, (left, top))
    if rng.random() >= 0.5:
        return shifted
    return TRAINING_AUGMENTATIONS[rng.choice(list(TRAINING_AUGMENTATIONS))](shifted, rng)


def _apply_gamma(page: Image.Image, gamma: float) -> Image.Image:
    return page.point(lambda level: round(255 * (level / 255) ** gamma))
