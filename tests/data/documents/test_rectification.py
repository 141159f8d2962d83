import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

import fusekit
from fusekit import File
from fusekit.data.documents import Document
from tests.data.documents.factories import (
    decode_view,
    encode_image,
    make_image_object,
    make_pdf,
    make_printed_page,
    make_text_content,
    make_text_lines,
)

TEXT_LINES = make_text_lines(12, width=6)
EXPECTED_WORDS = " ".join(TEXT_LINES).lower().split()
KEYSTONE = [(260, 90), (860, 110), (1060, 1180), (70, 1150)]
SIDE_VIEW = [(90, 60), (1000, 250), (980, 1020), (110, 1220)]
CLIPPED_CORNER = [(250, -40), (1040, 130), (880, 1200), (40, 1050)]


def render_letter():
    page = Image.new("L", (850, 1100), 240)
    font = ImageFont.load_default(22)
    ImageDraw.Draw(page).multiline_text((70, 130), "\n".join(TEXT_LINES), font=font, spacing=40, fill=20)
    return page


def rotate_page(page, degrees, background=240):
    return page.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=background)


def photograph_page(page, corners, background):
    """Project `page` onto `corners` of a 1100 by 1280 photo, with sensor noise."""
    rows, targets = [], [(0, 0), (page.width, 0), page.size, (0, page.height)]
    for (x, y), (u, v) in zip(corners, targets, strict=True):
        rows += [(x, y, 1, 0, 0, 0, -x * u, -y * u), (0, 0, 0, x, y, 1, -x * v, -y * v)]
    coefficients = np.linalg.solve(rows, np.ravel(targets)).tolist()
    photo = page.transform(
        (1100, 1280),
        Image.Transform.PERSPECTIVE,
        coefficients,
        Image.Resampling.BICUBIC,
        fillcolor=background,
    )
    noise = np.random.default_rng(0).normal(0, 3, (1280, 1100))
    return Image.fromarray((photo + noise).clip(0, 255).astype(np.uint8))


def assert_reads_in_order(path, content):
    path.write_bytes(content)
    [page] = fusekit.read(path)
    assert page["text"].lower().split() == EXPECTED_WORDS


@pytest.mark.parametrize("degrees", [9, -45, 102, 205])
def test_skewed_page_is_read_at_any_angle(tmp_path, degrees):
    assert_reads_in_order(tmp_path / "page.png", encode_image(rotate_page(render_letter(), degrees), "PNG"))


def test_skewed_scan_in_pdf_is_read(tmp_path):
    scan = rotate_page(render_letter(), -12, background=0)
    assert_reads_in_order(tmp_path / "page.pdf", make_pdf(scan=make_image_object(scan), size=scan.size))


@pytest.mark.parametrize(
    ("corners", "background", "degrees"),
    [(KEYSTONE, 80, 0), (SIDE_VIEW, 150, 90), (CLIPPED_CORNER, 60, 180), (SIDE_VIEW, 240, 0)],
    ids=["keystone", "side view", "clipped corner", "white table"],
)
def test_photographed_sheet_is_read(tmp_path, corners, background, degrees):
    photo = photograph_page(render_letter(), corners, background).rotate(degrees, expand=True)
    assert_reads_in_order(tmp_path / "photo.jpg", encode_image(photo, "JPEG", quality=90))


def test_photographed_sheet_is_cropped_and_word_boxes_match_the_view():
    with Document(File(encode_image(photograph_page(render_letter(), KEYSTONE, 80), "PNG"))) as document:
        page = document.render_view(0)
        words = fusekit.create("ocr", "tesseract").read(document.render_for_ocr(0, page.rotation))
    dark_pixels = np.asarray(page.image) < 130
    dark_count = dark_pixels.sum()
    for word in words:
        left, top, right, bottom = np.multiply(word.box, page.image.size * 2).round().astype(int)
        dark_pixels[top - 2 : bottom + 2, left - 2 : right + 2] = False
    assert dark_pixels.sum() < 0.01 * dark_count


def test_print_beside_the_largest_sheet_is_not_cropped(tmp_path):
    photo = Image.new("L", (1500, 1250), 70)
    photo.paste(rotate_page(render_letter(), 8, background=70))
    note = Image.new("L", (400, 300), 240)
    font = ImageFont.load_default(24)
    ImageDraw.Draw(note).multiline_text((20, 30), "Second receipt attached\n" * 5, font=font, spacing=20)
    photo.paste(rotate_page(note, 8, background=70), (1040, 300))
    photo.save(tmp_path / "photo.png")
    [page] = fusekit.read(tmp_path / "photo.png")
    assert {"receipt", *EXPECTED_WORDS[:6]} <= set(page["text"].lower().split())


def render_product_photo():
    photo = Image.new("L", (800, 800), 50)
    draw = ImageDraw.Draw(photo)
    draw.rectangle((150, 120, 650, 680), fill=235)
    for top in range(300, 660, 16):
        draw.line((170, top, 630, top), fill=60, width=3)
    draw.text((220, 160), "TEA", font=ImageFont.load_default(110))
    return photo.rotate(14, Image.Resampling.BICUBIC, fillcolor=50)


def render_stamped_page():
    page = make_printed_page()
    page.paste(rotate_page(make_printed_page().crop((80, 100, 400, 180)), 25, background=255), (300, 720))
    return page


@pytest.mark.parametrize(
    "render_page",
    [
        lambda: make_printed_page().rotate(2, Image.Resampling.BICUBIC, fillcolor=255),
        lambda: ImageOps.expand(make_printed_page(), 40).rotate(-1.5, Image.Resampling.BICUBIC),
        render_stamped_page,
        render_product_photo,
        lambda: ImageOps.colorize(make_printed_page().rotate(15, fillcolor=255), "black", "orangered"),
        lambda: ImageOps.colorize(make_printed_page().rotate(15, fillcolor=255), "white", "navy"),
    ],
    ids=["slight skew", "black backing", "tilted stamp", "product photo", "red poster", "dark poster"],
)
def test_ordinary_scans_photos_and_posters_keep_their_pixels(render_page):
    content = encode_image(render_page(), "PNG")
    assert decode_view(content).image.tobytes() == Image.open(io.BytesIO(content)).tobytes()


def test_page_with_a_tilted_text_layer_is_not_warped():
    with Document(
        File(make_pdf(f"0.985 0.174 -0.174 0.985 120 -60 cm {make_text_content(make_text_lines(20))}"))
    ) as document:
        assert document.render_view(0).image == document.render_uncorrected(0)
        assert [word.text for word in document.read_text_layer(0, 0)] == " ".join(make_text_lines(20)).split()
