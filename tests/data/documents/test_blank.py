import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont, ImageOps

from tests.data.documents.factories import decode_view, encode_image, make_pdf, make_printed_page

SIZE = (760, 1000)


def draw_speckle(page, draw):
    for x, y, side in np.random.default_rng(0).integers((0, 0, 0), (*SIZE, 3), (1500, 3)):
        draw.rectangle((x, y, x + side, y + side), fill=0)


def draw_punch_holes(page, draw):
    draw.circle((40, 350), 13, fill=0)
    draw.circle((40, 650), 13, outline=0, width=2)
    draw.line((30, 60, 62, 30), fill=0, width=2)


def draw_shadows(page, draw):
    draw.polygon([(0, 0), (35, 0), (12, 1000), (0, 1000)], fill=0)
    draw.rectangle((0, 975, 760, 1000), fill=20)


def draw_streaks(page, draw):
    draw.line((400, 0, 400, 1000), fill=60, width=2)
    draw.line((0, 333, 760, 336), fill=120)


def draw_show_through(page, draw):
    back = ImageOps.mirror(make_printed_page()).filter(ImageFilter.GaussianBlur(0.7))
    page.paste(ImageChops.multiply(page, back.point(lambda level: 205 + level * 50 // 255)))


def make_word_drawer(text, position, fill=0):
    return lambda page, draw: draw.text(position, text, fill, ImageFont.load_default(14))


def draw_index_tab(page, draw):
    draw.line([(700, 0), (700, 300), (650, 330), (650, 620), (700, 650), (700, 1000)], fill=0, width=2)


def draw_pale_object(page, draw):
    draw.ellipse((200, 300, 560, 700), fill=215)


def is_blank(*drawers):
    page = Image.new("L", SIZE, 245)
    for draw_mark in drawers:
        draw_mark(page, ImageDraw.Draw(page))
    return decode_view(encode_image(page, "BMP")).is_blank


@pytest.mark.parametrize(
    "draw_mark", [draw_speckle, draw_punch_holes, draw_shadows, draw_streaks, draw_show_through]
)
def test_scanning_artefacts_are_blank(draw_mark):
    assert is_blank(draw_mark)


@pytest.mark.parametrize(
    "draw_mark",
    [
        make_word_drawer("Paid", (350, 500)),
        make_word_drawer("No", (350, 500)),
        make_word_drawer("Memo", (20, 20)),
        make_word_drawer("2041", (680, 950)),
        make_word_drawer("in pencil", (300, 200), fill=160),
        draw_index_tab,
        draw_pale_object,
    ],
)
def test_sparse_content_is_not_blank(draw_mark):
    assert not is_blank(draw_mark)
    assert not is_blank(draw_punch_holes, draw_mark)


def test_uniform_pages_are_blank():
    assert decode_view(make_pdf()).is_blank
    assert decode_view(encode_image(Image.new("RGB", SIZE, "pink"), "BMP")).is_blank
    assert decode_view(encode_image(Image.new("L", (1, 1)), "BMP")).is_blank


def test_thumbnail_with_thin_stroke_is_not_blank():
    digit = Image.new("L", (28, 28))
    ImageDraw.Draw(digit).line((14, 4, 14, 24), fill=255)
    assert not decode_view(encode_image(digit, "PNG")).is_blank
