"""Synthetic inputs for tracing and verifying graphs, so that a run contains no user data."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fusekit.core.records import Word
from fusekit.data.reader import InputSpec
from fusekit.inference.backends.interface import Arrays
from fusekit.inference.backends.onnx_graph import build_head_feed

SAMPLE_LINE = "Dear reader, invoice 42 of 3 March is due. Thank you for the letter and the report.\n"
SAMPLE_TEXTS = (SAMPLE_LINE * 3, "", SAMPLE_LINE * 60)


def make_encoder_probes(input_spec: InputSpec) -> list[Any]:
    """Return inputs of different sizes in the form `input_spec.takes`. The first has a typical size."""
    if input_spec.takes == "text":
        return list(SAMPLE_TEXTS)
    if input_spec.takes == "words":
        return [_make_words(text) for text in SAMPLE_TEXTS]
    if input_spec.takes == "values":
        # Zero is valid in a column of any unit, and in a date column.
        return [dict.fromkeys(input_spec.inputs, cell) for cell in ("0", None)]
    pages = [_draw_page("L", (600, 800), "white"), _draw_page("RGB", (500, 300), "wheat")]
    return pages if input_spec.takes == "image" else [_encode_png(page) for page in pages]


def make_head_probes(widths: Mapping[str, int]) -> list[Arrays]:
    """Return one-row feeds of random encodings, with no branch, each branch, and every branch absent."""
    rng = np.random.default_rng(0)
    feeds: list[Arrays] = []
    for absent in [[], *([name] for name in widths), list(widths)]:
        encodings = {name: rng.standard_normal((1, width), np.float32) for name, width in widths.items()}
        feeds.append(build_head_feed(encodings, {name: np.array([name not in absent]) for name in widths}))
    return feeds


def _draw_page(mode: str, size: tuple[int, int], background_color: str) -> Image.Image:
    page = Image.new(mode, size, background_color)
    draw = ImageDraw.Draw(page)
    draw.rectangle((40, 30, 240, 70), "navy")
    draw.text((40, 100), SAMPLE_LINE * 10, "black", ImageFont.load_default(14))
    return page


def _encode_png(page: Image.Image) -> bytes:
    buffer = io.BytesIO()
    page.save(buffer, "PNG")
    return buffer.getvalue()


def _make_words(text: str) -> list[Word]:
    return [
        Word(word, (column / 20, row / 64, (column + 0.8) / 20, (row + 0.8) / 64), line=row)
        for row, line in enumerate(text.splitlines())
        for column, word in enumerate(line.split())
    ]
