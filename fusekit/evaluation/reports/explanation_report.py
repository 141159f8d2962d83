"""Render an `Explanation` as an HTML file."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fusekit.core.storage.permissions import SourcePaths
from fusekit.evaluation.explanation.occlusion import TOKEN_PATTERN, normalize_token
from fusekit.evaluation.explanation.results import Evidence, Explanation
from fusekit.evaluation.reports.rendering import check_output_file, write_html

POSITIVE_COLOR, NEGATIVE_COLOR = (31, 95, 168), (200, 96, 26)
MIN_OPACITY, MAX_OPACITY = 0.04, 0.6
MIN_WEIGHT_SCALE = 0.1
"""Lower bound of the divisor that normalizes weights, so that negligible weights keep a low opacity."""


def write_explanation(
    explanation: Explanation,
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    sources: SourcePaths = (),
) -> Path:
    """Write `explanation` to `path` as a single HTML file that embeds the page's image and text.

    The file's read permissions are limited to those of the document and of `sources`, such as its table.
    """
    check_output_file(Path(path), overwrite=overwrite)

    def select_evidence(input_name: str, kind: str) -> list[Evidence]:
        return [item for item in explanation.evidence if (item.input, item.kind) == (input_name, kind)]

    words = {name: select_evidence(name, "word") for name in explanation.pictures | explanation.texts}
    return write_html(
        "explanation.html.jinja",
        Path(path),
        sources=[explanation.path, *sources],
        name=Path(explanation.path).name,
        explanation=explanation,
        images=[
            (name, image, _render_heatmap(select_evidence(name, "region")), _compute_opacities(words[name]))
            for name, image in explanation.pictures.items()
        ],
        texts=[
            (name, words[name], list(_split_spans(text, words[name])))
            for name, text in explanation.texts.items()
        ],
        cells=[item for item in explanation.evidence if item.kind == "cell"],
    )


def _compute_opacities(evidence: Sequence[Evidence]) -> list[tuple[Evidence, float]]:
    """Pair every item of `evidence` with an opacity that has the sign of its weight."""
    scale = max([MIN_WEIGHT_SCALE, *(abs(item.weight) for item in evidence)])
    return [(item, MAX_OPACITY * item.weight / scale) for item in evidence]


def _render_heatmap(regions: Sequence[Evidence]) -> Image.Image | None:
    """Render the weights of the grid `regions` as an RGBA overlay, or return `None` if there are none."""
    if not regions:
        return None
    row_major = sorted(regions, key=lambda region: region.boxes[0][1::-1])
    column_count = len({region.boxes[0][0] for region in regions})
    weights = [value for _, value in _compute_opacities(row_major)]
    grid = np.array(weights, np.float32).reshape(-1, column_count)
    size = 16 * column_count, 16 * len(grid)
    opacities = np.asarray(Image.fromarray(grid).resize(size, Image.Resampling.BICUBIC))
    colors = np.where(opacities[..., None] > 0, POSITIVE_COLOR, NEGATIVE_COLOR)
    return Image.fromarray(np.dstack([colors, 255 * np.abs(opacities).clip(0, 1)]).astype(np.uint8))


def _split_spans(text: str, words: Sequence[Evidence]) -> Iterator[tuple[str, float]]:
    """Split `text` into (span, signed opacity) pairs. Spans with no highlight have opacity 0."""
    opacities = {word.text: opacity for word, opacity in _compute_opacities(words)}
    offset = 0
    for match in TOKEN_PATTERN.finditer(text):
        if abs(opacity := opacities.get(normalize_token(match[0]), 0)) >= MIN_OPACITY:
            yield from ((text[offset : match.start()], 0), (match[0], opacity))
            offset = match.end()
    yield text[offset:], 0
