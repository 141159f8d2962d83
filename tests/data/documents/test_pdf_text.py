"""Tests for text that a PDF's layer omits (embedded images) or repeats (overprinting)."""

import pytest
from PIL import Image, ImageDraw, ImageFont

import fusekit
from tests.data.documents.factories import (
    make_image_object,
    make_pdf,
    make_pdf_stream,
    make_text_content,
    make_text_lines,
)

BODY_LINES = make_text_lines(30)
IMAGE_LINES = ["Parcel locker number forty", "Collect before Thursday evening"]
FOOTER = "Registered in Utopia"
REPETITIVE_LINES = ["Heading", "a very very long balloon", "Total 100 100 2020", "I I go", "Amount due"]


@pytest.fixture
def read_pdf(tmp_path):
    def read_page(content):
        (tmp_path / "page.pdf").write_bytes(content)
        [page] = fusekit.read(tmp_path / "page.pdf")
        return page

    return read_page


def render_text_image(text_lines, size=(900, 180)):
    image = Image.new("L", size, 255)
    font = ImageFont.load_default(40)
    ImageDraw.Draw(image).multiline_text((20, 20), "\n".join(text_lines), font=font, spacing=24)
    return image


@pytest.mark.parametrize("placement", ["direct", "form", "slices", "rotated page"])
def test_embedded_image_words_are_merged_in_reading_order(read_pdf, placement):
    image = render_text_image(IMAGE_LINES)
    drawing, objects = "q 300 0 0 60 72 120 cm /P0 Do Q ", [make_image_object(image)]
    if placement == "form":
        entries = "/Subtype /Form /BBox [0 0 612 792] /Resources << /XObject << /P1 8 0 R >> >>"
        objects.insert(0, make_pdf_stream("300 0 0 60 0 0 cm /P1 Do", entries))
        drawing = "q 1 0 0 1 72 120 cm /P0 Do Q "
    elif placement == "slices":
        objects = [make_image_object(image.crop((0, top, 900, top + 30))) for top in range(0, 180, 30)]
        drawing = "".join(f"q 300 0 0 10 72 {170 - 10 * index} cm /P{index} Do Q " for index in range(6))
    names = " ".join(f"/P{index} {7 + index} 0 R" for index in range(len(objects)))
    content = make_pdf(
        make_text_content(BODY_LINES) + make_text_content([FOOTER], top=60) + drawing,
        extra=objects,
        resources=f"/XObject << {names} >>",
        page="/Rotate 90" if placement == "rotated page" else "",
    )
    order = sorted if placement == "rotated page" else list  # PDFium reorders a rotated page's lines.
    assert order(read_pdf(content)["text"].split("\n")) == order([*BODY_LINES, *IMAGE_LINES, FOOTER])


def test_logo_is_not_sent_to_ocr(read_pdf):
    logo = render_text_image(["Acme Ltd"], size=(300, 90))
    ImageDraw.Draw(logo).ellipse((215, 10, 285, 80), outline=0, width=8)
    drawing = "q 120 0 0 36 400 730 cm /P Do Q "
    page = read_pdf(
        make_pdf(
            make_text_content(BODY_LINES) + drawing,
            extra=[make_image_object(logo)],
            resources="/XObject << /P 7 0 R >>",
        )
    )
    assert (page["source"], page["text"].split("\n")) == ("text layer", BODY_LINES)


def draw_page_copies(offsets):
    return "".join(make_text_content(REPETITIVE_LINES * 2, left=72 + x, top=700 + y) for x, y in offsets)


def draw_inline_copies(split_line):
    """Draw each piece of a line, move back to 1 point after its start, and draw it again."""
    rows = []
    for line in REPETITIVE_LINES * 2:
        pieces = (f"({piece}) {600 * len(piece) - 83} ({piece}) 83" for piece in split_line(line))
        rows.append(f"[{' '.join(pieces)}] TJ T*")
    return f"BT /C 12 Tf 16 TL 72 700 Td {' '.join(rows)} ET"


@pytest.mark.parametrize(
    "content",
    [
        draw_page_copies([(0, 0)]),
        draw_page_copies([(0, 0), (0, 0)]),
        draw_page_copies([(0, 0), (0.4, 0), (0, 0.4), (1, -1)]),
        draw_inline_copies(lambda line: [line]),
        draw_inline_copies(list),
    ],
    ids=["once", "exact copy", "four copies", "each line", "each glyph"],
)
def test_overprinted_text_is_read_once_and_real_repetitions_are_kept(read_pdf, content):
    page = read_pdf(make_pdf(content, fonts="/C << /Type /Font /Subtype /Type1 /BaseFont /Courier >>"))
    assert (page["source"], page["text"].split("\n")) == ("text layer", REPETITIVE_LINES * 2)
