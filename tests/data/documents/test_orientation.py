import numpy as np
import pytest
from PIL import Image, ImageChops, ImageDraw, ImageFilter, ImageFont

from fusekit import File
from fusekit.data.documents import Document
from tests.data.documents.factories import (
    PROSE,
    compute_mean_difference,
    decode_view,
    encode_image,
    make_printed_page,
    make_text_lines,
)


def make_photocopy():
    levels = np.asarray(
        make_printed_page().rotate(2, Image.Resampling.BILINEAR, fillcolor=255).filter(ImageFilter.SMOOTH)
    )
    return Image.fromarray(levels + np.random.default_rng(0).normal(0, 18, levels.shape) > 185).convert("L")


def make_headline_page():
    page = Image.new("L", (760, 1000), 255)
    ImageDraw.Draw(page).multiline_text(
        (40, 150), "\n".join(make_text_lines(7, width=3)), font=ImageFont.load_default(64)
    )
    return page


PAGE_FACTORIES = {
    "letter": make_printed_page,
    "three lines": lambda: make_printed_page(count=3),
    "capitals": lambda: make_printed_page(PROSE.upper()),
    "negative": lambda: ImageChops.invert(make_printed_page()),
    "photocopy": make_photocopy,
    "headlines": make_headline_page,
}
SCRIPTS = {
    "Russian": "направляем вам отчёт за прошлый месяц и просим подтвердить получение этого письма до пятницы",
    "Greek": "σας στέλνουμε την έκθεση του περασμένου μήνα και παρακαλούμε να απαντήσετε μέχρι αύριο",
    "Hebrew": "אנו שולחים לכם את הדוח של החודש שעבר ומבקשים לאשר קבלת מכתב זה עד יום שישי",
    "Arabic": "نرسل لكم تقرير الشهر الماضي ونرجو تأكيد استلام هذه الرسالة قبل يوم الجمعة",
    "Armenian": "ուղարկում ենք ձեզ անցած ամսվա հաշվետվությունը և խնդրում ենք հաստատել այս նամակի ստացումը",
    "Georgian": "გიგზავნით გასული თვის ანგარიშს და გთხოვთ დაადასტუროთ წერილის მიღება",
}


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("kind", PAGE_FACTORIES)
def test_page_is_rotated_upright(kind, rotation):
    page = PAGE_FACTORIES[kind]()
    with Document(File(encode_image(page.rotate(-rotation, expand=True), "BMP"))) as document:
        view = document.render_view(0)
        assert view.rotation == rotation
        assert compute_mean_difference(view.image, page) == 0
        assert compute_mean_difference(document.render_for_ocr(0, view.rotation), page) == 0


@pytest.mark.parametrize("script", SCRIPTS)
def test_upright_non_latin_page_is_not_rotated(script):
    try:
        page = make_printed_page(SCRIPTS[script], "DejaVuSans.ttf")
    except OSError:
        pytest.skip("needs the DejaVu fonts")
    assert decode_view(encode_image(page, "BMP")).rotation == 0


def test_sideways_margin_note_does_not_rotate_page():
    page = make_printed_page()
    page.paste(make_printed_page(count=2).crop((90, 100, 700, 160)).rotate(90, expand=True), (10, 200))
    assert decode_view(encode_image(page, "BMP")).rotation == 0


@pytest.mark.parametrize("grain", [8, 40, 200])
def test_image_without_print_is_not_rotated(grain):
    colours = np.random.default_rng(grain).integers(0, 256, (grain, grain, 3), np.uint8)
    view = decode_view(encode_image(Image.fromarray(colours).resize((900, 700)), "BMP"))
    assert (view.rotation, view.is_blank) == (0, False)
