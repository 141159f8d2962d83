"""Factories for test pages, image files and PDFs."""

import io
import random
import zlib
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fusekit import File
from fusekit.data.documents import Document

PROSE = (
    "Please find enclosed the quarterly report which your office requested during our meeting last Tuesday "
    "and let us know whether these figures agree with the budget before shipping begins"
)


def make_text_lines(count, words=PROSE, width=9):
    rng = random.Random(0)
    return [" ".join(rng.choices(words.split(), k=width)) for _ in range(count)]


@cache
def _render_page(words, font, count):
    page = Image.new("L", (760, 1000), 255)
    typeface = ImageFont.truetype(font, 15) if font else ImageFont.load_default(15)
    ImageDraw.Draw(page).multiline_text(
        (90, 110), "\n".join(make_text_lines(count, words)), font=typeface, spacing=8
    )
    return page


def make_printed_page(words=PROSE, font=None, count=24):
    """Render `count` lines of `words` at about 90 dpi, by default in a font unseen in training."""
    return _render_page(words, font, count).copy()


def encode_image(image, format, **options):
    stream = io.BytesIO()
    image.save(stream, format, **options)
    return stream.getvalue()


def decode_view(content, index=0):
    with Document(File(content)) as document:
        return document.render_view(index)


def compute_mean_difference(first, second):
    """Return the mean absolute difference of `first` and `second` in grey levels."""
    assert first.size == second.size
    return np.abs(np.asarray(first.convert("L"), float) - np.asarray(second.convert("L"))).mean()


def make_pdf_stream(data, entries=""):
    data = data.encode("latin-1") if isinstance(data, str) else data
    return f"<< {entries} /Length {len(data)} >>\nstream\n".encode() + data + b"\nendstream"


def make_text_content(rows, left=72, top=700, invisible=False):
    """Return a PDF content stream that shows `rows` in 12-point Helvetica."""
    operators = " ".join(f"({row}) Tj T*" for row in rows)
    return f"q BT /F 12 Tf 16 TL {3 * invisible} Tr {left} {top} Td {operators} ET Q "


def make_image_object(image, jpeg=False, entries=""):
    data, filter_name = (
        (encode_image(image, "JPEG", quality=95), "DCT")
        if jpeg
        else (zlib.compress(image.tobytes()), "Flate")
    )
    shape = f"/Width {image.width} /Height {image.height} /ColorSpace /DeviceGray /BitsPerComponent 8"
    return make_pdf_stream(data, f"/Subtype /Image {shape} /Filter /{filter_name}Decode {entries}")


def make_pdf(
    content="",
    *,
    size=(612, 792),
    scan=None,
    page="",
    font="",
    catalog="",
    trailer="",
    extra=(),
    copies=1,
    fonts="",
    resources="",
):
    """Serialise a minimal PDF. The image object `scan` fills the page; `extra` objects count from 7."""
    if scan:
        content = f"q {size[0]} 0 0 {size[1]} 0 0 cm /I Do Q {content}"
    box = f"/MediaBox [0 0 {size[0]} {size[1]}]"
    resources = f"/Resources << /Font << /F 5 0 R {fonts} >> /XObject << /I 6 0 R >> {resources} >>"
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Count {copies} /Kids [{'3 0 R ' * copies}] >>",
        f"<< /Type /Page /Parent 2 0 R {box} /Contents 4 0 R {resources} {page} >>",
        make_pdf_stream(content),
        f"<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica {font} >>",
        scan or "null",
        *extra,
    ]
    body, table = b"%PDF-1.7\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, pdf_object in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += b"%d 0 obj\n%b\nendobj\n" % (
            number,
            pdf_object.encode() if isinstance(pdf_object, str) else pdf_object,
        )
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return body + (table + end).encode()
