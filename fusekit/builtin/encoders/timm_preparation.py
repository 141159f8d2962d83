"""Image preprocessing and augmentation for the `timm` encoder."""

import numpy as np
from PIL import Image, ImageEnhance

from fusekit import Preparation, State


class TimmPreparation(Preparation):
    """Resizes the whole page to a square, without cropping."""

    cache_version = 1
    takes = "image"

    def __init__(self, *, size: int = 0, augment: bool) -> None:
        self.size, self.should_augment = size, augment

    def setup(self, state: State) -> None:
        self.size = self.size or state["size"]

    def prepare(self, value: Image.Image) -> np.ndarray:
        """Resize the image `value` to a uint8 array of shape [size, size, 1 or 3]."""
        return np.atleast_3d(np.array(value.resize((self.size, self.size), Image.Resampling.BILINEAR)))

    def augment(self, prepared: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return _augment_pixels(prepared, rng) if self.should_augment else prepared

    def collate(self, prepared: list[np.ndarray]) -> np.ndarray:
        """Stack the `prepared` images into a uint8 array of shape [batch, size, size, 3]."""
        batch = np.empty((len(prepared), self.size, self.size, 3), np.uint8)
        # Copying per channel is faster than broadcasting a greyscale image.
        for row, pixels in zip(batch, prepared, strict=True):
            for channel in range(3):
                row[..., channel] = pixels[..., channel % pixels.shape[2]]
        return batch


def _augment_pixels(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Apply a random affine transform and contrast change to uint8 `pixels` [height, width, channels]."""
    image = Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
    angle, scale = np.radians(rng.uniform(-2, 2)), rng.uniform(0.94, 1.06)
    rotation = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    centre = np.array(image.size) / 2
    translation = centre - rotation @ centre + rng.uniform(-0.03, 0.03, 2) * image.size
    matrix = np.column_stack([rotation, translation]).flatten().tolist()
    image = image.transform(
        image.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR, fillcolor="white"
    )
    return np.atleast_3d(np.array(ImageEnhance.Contrast(image).enhance(rng.uniform(0.8, 1.2))))
