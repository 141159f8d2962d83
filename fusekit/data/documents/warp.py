"""A projective transform of a page that does not depend on the resolution at which it is rendered."""

from typing import NamedTuple

import numpy as np
from PIL import Image

UNIT_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)], float)


class Warp(NamedTuple):
    """Maps a quadrilateral of the stored page onto a rectangle.

    Attributes:
        corners: [4, 2] of x and y as fractions of the page's width and height, clockwise from the top left.
    """

    corners: np.ndarray

    def apply(self, page: Image.Image) -> Image.Image:
        """Resample the quadrilateral at the resolution of `page`. Pixels outside `page` get its median."""
        corners = self.corners * page.size
        top, right, bottom, left = np.linalg.norm(np.roll(corners, -1, axis=0) - corners, axis=1)
        size = max(1, round((top + bottom) / 2)), max(1, round((left + right) / 2))
        rows = []
        for (u, v), (x, y) in zip(UNIT_SQUARE * size, corners, strict=True):
            rows += [(u, v, 1, 0, 0, 0, -u * x, -v * x), (0, 0, 0, u, v, 1, -u * y, -v * y)]
        coefficients = np.linalg.solve(rows, corners.ravel()).tolist()
        sample = np.asarray(page.resize((32, 32), Image.Resampling.NEAREST)).reshape(32 * 32, -1)
        fill = tuple(np.median(sample, axis=0).astype(int).tolist())
        method, resampling = Image.Transform.PERSPECTIVE, Image.Resampling.BICUBIC
        return page.transform(size, method, coefficients, resampling, fillcolor=fill)
