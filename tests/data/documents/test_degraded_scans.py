import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont, ImageOps

from fusekit import File
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.data.documents import Document
from tests.data.documents.factories import decode_view, encode_image, make_printed_page, make_text_lines

ROWS = make_text_lines(10, width=6)
WORDS = " ".join(ROWS).split()
PAGE = Image.new("L", (900, 700), 255)
ImageDraw.Draw(PAGE).multiline_text((80, 120), "\n".join(ROWS), font=ImageFont.load_default(24), spacing=18)
INK = 1 - np.asarray(PAGE) / 255
Y_GRID, X_GRID = np.mgrid[:700, :900]


def add_scan_noise(levels, grain=2):
    levels = levels + np.random.default_rng(0).normal(0, grain, levels.shape)
    return Image.fromarray(levels.clip(0, 255).astype(np.uint8))


def make_highlighted_page():
    marker = Image.new("RGB", PAGE.size, "white")
    marker.paste("yellow", (60, 190, 860, 400))
    return ImageChops.multiply(marker, PAGE.convert("RGB"))


PAGE_FACTORIES = {
    "shadow": lambda: add_scan_noise(np.interp(X_GRID, (300, 450), (235, 100)) * (1 - 0.8 * INK)),
    "black backing": lambda: ImageOps.expand(add_scan_noise(240 - 90 * INK), 120, 15),
    "highlighter": make_highlighted_page,
    "faded": lambda: add_scan_noise(240 - 30 * INK),
    "faded on rough paper": lambda: add_scan_noise(230 - 40 * INK, grain=4),
    "half faded": lambda: add_scan_noise(245 - np.where(Y_GRID > 320, 45, 230) * INK),
}


@pytest.mark.parametrize("kind", PAGE_FACTORIES)
def test_ocr_reads_print_that_global_threshold_would_erase(kind):
    with Document(File(encode_image(PAGE_FACTORIES[kind](), "BMP"))) as document:
        view = document.render_view(0)
        actual = [word.text for word in Tesseract().read(document.render_for_ocr(0, view.rotation))]
    assert not view.is_blank
    assert sum(min(actual.count(word), WORDS.count(word)) for word in set(WORDS)) >= 0.95 * len(WORDS)


def test_show_through_is_not_amplified():
    back = (
        ImageOps.mirror(make_printed_page())
        .filter(ImageFilter.GaussianBlur(0.7))
        .point(lambda level: 204 + level // 5)
    )
    page = ImageChops.multiply(make_printed_page(count=6), back)
    with Document(File(encode_image(page, "BMP"))) as document:
        assert document.render_for_ocr(0, 0).tobytes() == page.tobytes()


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_faint_print_is_detected_and_rotated_upright(rotation):
    page = make_printed_page().point(lambda level: 215 + level // 10).rotate(-rotation, expand=True)
    assert decode_view(encode_image(page, "BMP"))[1:] == (rotation, False)


def test_paper_noise_is_blank():
    assert decode_view(encode_image(add_scan_noise(np.full((1000, 760), 235), grain=5), "BMP")).is_blank


@pytest.mark.parametrize("rotation", [0, 90, 180])
def test_long_receipt_is_detected_and_rotated_upright(rotation):
    receipt = Image.new("L", (620, 8000), 240)
    text = "\n".join(f"{row}   {number}.99" for number, row in enumerate(make_text_lines(180, width=2)))
    ImageDraw.Draw(receipt).multiline_text((40, 80), text, 120, ImageFont.load_default(24), spacing=18)
    assert decode_view(encode_image(receipt.rotate(-rotation, expand=True), "BMP"))[1:] == (rotation, False)


@pytest.mark.parametrize("top", range(320, 352, 4))
def test_single_faded_line_is_detected_at_any_tile_offset(top):
    page = Image.new("L", (760, 1000), 240)
    ImageDraw.Draw(page).text((90, top), make_text_lines(1, width=12)[0], 210, ImageFont.load_default(13))
    assert not decode_view(encode_image(page, "BMP")).is_blank
