import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageChops

from fusekit import File, InputError
from fusekit.data.documents import Document, pdf_file
from fusekit.data.documents.orientation import Orientation
from tests.data.documents.factories import (
    compute_mean_difference,
    decode_view,
    encode_image,
    make_image_object,
    make_pdf,
    make_pdf_stream,
    make_printed_page,
    make_text_content,
    make_text_lines,
)

ROWS = make_text_lines(24)
WORDS = " ".join(ROWS).split()


def read_layer(content):
    with Document(File(content)) as document:
        return document.read_text_layer(0, document.render_view(0).rotation)


def make_scan_object(rows):
    return make_image_object(decode_view(make_pdf(make_text_content(rows))).image.convert("L"))


def make_remapped_pdf(codes):
    """Return a PDF whose font maps the letters a to z to the Unicode `codes`."""
    pairs = " ".join(f"<{97 + index:02x}> <{code:04x}>" for index, code in enumerate(codes))
    cmap = make_pdf_stream(f"begincmap 26 beginbfchar {pairs} endbfchar endcmap")
    return make_pdf(make_text_content(ROWS), font="/ToUnicode 7 0 R", extra=[cmap])


def test_text_layer_has_words_lines_and_boxes():
    words = read_layer(make_pdf(make_text_content(["Hello world", "Second line"])))
    assert [(word.text, word.line) for word in words] == [
        ("Hello", 0),
        ("world", 0),
        ("Second", 1),
        ("line", 1),
    ]
    # In Helvetica's metrics "Hello" is 2.278 em wide.
    assert words[0].box == pytest.approx((72 / 612, 81 / 792, (72 + 12 * 2.278) / 612, 95 / 792), abs=0.004)


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_boxes_are_relative_to_upright_page(rotation):
    expected = [word.box for word in read_layer(make_pdf(make_text_content(ROWS)))]
    actual = [word.box for word in read_layer(make_pdf(make_text_content(ROWS), page=f"/Rotate {rotation}"))]
    assert np.allclose(
        sorted(np.round(actual, 3).tolist()), sorted(np.round(expected, 3).tolist()), atol=0.002
    )


def test_text_outside_crop_box_is_omitted():
    content = make_text_content(["Shown here"]) + make_text_content(["Trimmed off"], top=100)
    assert [word.text for word in read_layer(make_pdf(content, page="/CropBox [0 400 612 792]"))] == [
        "Shown",
        "here",
    ]


def test_complete_ocr_layer_is_used():
    assert [
        word.text
        for word in read_layer(make_pdf(make_text_content(ROWS, invisible=True), scan=make_scan_object(ROWS)))
    ] == WORDS


def test_ruled_lines_and_dot_leaders_do_not_invalidate_layer():
    grid = " ".join(f"60 {y} 500 16 re S" for y in range(400, 720, 16))
    words = read_layer(make_pdf(make_text_content([f"Chapter {'.' * 60} {n}" for n in range(10)]) + grid))
    assert [word.text for word in words].count("Chapter") == 10


@pytest.mark.parametrize(
    "text",
    ["", make_text_content(["RECEIVED 12 March"], top=750), make_text_content(ROWS[:10], invisible=True)],
    ids=["none", "stamp", "partial"],
)
def test_scan_with_incomplete_layer_requires_ocr(text):
    assert read_layer(make_pdf(text, scan=make_scan_object(ROWS))) is None


@pytest.mark.parametrize("first", [0xE000, 1, ord("!"), ord("d"), 0xE0], ids=hex)
def test_invalid_character_map_requires_ocr(first):
    assert read_layer(make_remapped_pdf(range(first, first + 26))) is None


def test_cyrillic_layer_is_valid():
    assert read_layer(make_remapped_pdf(range(ord("а"), ord("а") + 26)))[-1].text[-1] >= "а"


def test_filled_form_field_is_rendered_and_requires_ocr():
    def make_form(value):
        field = (
            f"<< /Subtype /Widget /FT /Tx /T (name) /V ({value}) /DA (/F 12 Tf 0 g) /Rect [72 100 300 120] >>"
        )
        fields = "/AcroForm << /Fields [7 0 R] /NeedAppearances true /DR << /Font << /F 5 0 R >> >> >>"
        return make_pdf(make_text_content(ROWS), page="/Annots [7 0 R]", catalog=fields, extra=[field])

    assert read_layer(make_form("Saskatchewan")) is None
    filled, empty = (decode_view(make_form(value)).image.convert("L") for value in ("Saskatchewan", ""))
    changed_box = ImageChops.difference(filled, empty).getbbox()
    assert np.divide(changed_box, 1100 / 792) == pytest.approx((72, 678, 150, 688), abs=5)


@pytest.mark.parametrize("jpeg", [False, True])
@pytest.mark.parametrize("rotation", [0, 90])
def test_embedded_scan_is_not_resampled(jpeg, rotation):
    stored = make_printed_page().rotate(rotation, expand=True)
    size = stored.width * 0.8, stored.height * 0.8
    with Document(
        File(make_pdf(scan=make_image_object(stored, jpeg), size=size, page=f"/Rotate {rotation}"))
    ) as document:
        assert document.render_view(0).rotation == 0
        assert compute_mean_difference(document.render_view(0).image, make_printed_page()) < 1
        assert compute_mean_difference(document.render_for_ocr(0, 0), make_printed_page()) < 1


def test_decode_array_inverts_embedded_jpeg():
    scan = make_image_object(ImageChops.invert(make_printed_page()), jpeg=True, entries="/Decode [1 0]")
    assert (
        compute_mean_difference(decode_view(make_pdf(scan=scan, size=(760, 1000))).image, make_printed_page())
        < 1
    )


def test_vector_content_over_jpeg_is_rendered():
    content = make_pdf(
        "0 0 760 500 re f", scan=make_image_object(make_printed_page(), jpeg=True), size=(760, 1000)
    )
    assert decode_view(content).image.getpixel((400, 900)) == 0


def test_large_page_is_rendered_within_size_limits():
    with Document(File(make_pdf(make_text_content(ROWS), size=(14400, 14400)))) as document:
        assert document.render_view(0).image.size == (1100, 1100)
        assert document.render_for_ocr(0, 0).size == (3000, 3000)


def encrypt_rc4(key, data):
    box, j, out = list(range(256)), 0, bytearray()
    for i in range(256):
        j = (j + box[i] + key[i % len(key)]) % 256
        box[i], box[j] = box[j], box[i]
    j = 0
    for i, byte in enumerate(data, 1):
        j = (j + box[i]) % 256
        box[i], box[j] = box[j], box[i]
        out.append(byte ^ box[(box[i] + box[j]) % 256])
    return bytes(out)


def test_pdf_encrypted_with_empty_password_is_read():
    padding = bytes.fromhex("28bf4e5e4e758a4164004e56fffa01082e2e00b6d0683e802f0ca9fe6453697a")
    key = hashlib.md5(padding + bytes(32) + b"\xfc\xff\xff\xff" + b"\x01").digest()[:5]
    content = encrypt_rc4(
        hashlib.md5(key + b"\x04\0\0\0\0").digest()[:10], make_text_content(["Open sesame"]).encode()
    )
    lock = f"/Filter /Standard /V 1 /R 2 /P -4 /O <{'00' * 32}> /U <{encrypt_rc4(key, padding).hex()}>"
    words = read_layer(make_pdf(content, trailer=f"/Encrypt << {lock} >> /ID [<01> <01>]"))
    assert [word.text for word in words] == ["Open", "sesame"]


def test_leading_bytes_are_ignored():
    assert [word.text for word in read_layer(b"\r\n\r\n" + make_pdf(make_text_content(ROWS)))] == WORDS


def test_pdf_signature_in_jpeg_comment_is_ignored():
    assert decode_view(
        encode_image(Image.new("L", (30, 20)), "JPEG", comment="from %PDF-1.4")
    ).image.size == (30, 20)


def test_pdfs_are_read_concurrently():
    with ThreadPoolExecutor(4) as pool:
        actual = list(
            pool.map(read_layer, [make_pdf(make_text_content([f"Invoice {number}"])) for number in range(24)])
        )
    assert [words[1].text for words in actual] == [str(number) for number in range(24)]


def read_layer_texts(content):
    words = read_layer(content)
    return words and [word.text for word in words]


@pytest.mark.parametrize("tail", [bytes(5000), b" " * 3_000_000, b"<p>Your download</p>" * 900], ids=len)
def test_trailing_bytes_are_ignored(tail):
    assert read_layer_texts(make_pdf(make_text_content(ROWS)) + tail) == WORDS


def test_truncated_incremental_update_is_rejected():
    with pytest.raises(InputError, match="cut short"):
        decode_view(
            make_pdf(make_text_content(ROWS)) + b"7 0 obj\n<< /Length 90000 >>\nstream\n" + bytes(9000)
        )


def test_portfolio_is_rejected_and_attachment_is_accepted():
    files = "/Names << /EmbeddedFiles << /Names [(a.xml) 7 0 R] >> >>"
    extra = ["<< /Type /Filespec /F (a.xml) /EF << /F 8 0 R >> >>", make_pdf_stream("<invoice/>")]
    assert read_layer_texts(make_pdf(make_text_content(ROWS), catalog=files, extra=extra)) == WORDS
    with pytest.raises(InputError, match="portfolio"):
        decode_view(
            make_pdf(make_text_content(ROWS), catalog=f"{files} /Collection << /View /T >>", extra=extra)
        )


def test_long_pdf_parse_is_cached_until_file_changes(tmp_path, monkeypatch):
    path, parsed, parse = tmp_path / "long.pdf", [], pdf_file.PdfFile
    monkeypatch.setattr(pdf_file, "PdfFile", lambda *arguments: parsed.append(1) or parse(*arguments))
    for word in ("First", "Corrected"):
        path.write_bytes(make_pdf(make_text_content([f"{word} draft"]), copies=300))
        for index in (299, 250, 7):
            with Document(File(path)) as document:
                assert document.read_text_layer(index, 0)[0].text == word
    assert len(parsed) == 2


@pytest.mark.parametrize("kind", ["Mask", "SMask"])
def test_masked_scan_is_rendered_at_mask_resolution(kind):
    with Document(File(make_pdf(make_text_content(ROWS)))) as document:
        page = document.render_for_ocr(0, 0).point(lambda level: 255 * (level > 128))
    shape = f"/Subtype /Image /Width {page.width} /Height {page.height} /ImageMask true"
    mask = (
        make_pdf_stream(page.convert("1").tobytes(), shape)
        if kind == "Mask"
        else make_image_object(ImageChops.invert(page))
    )
    colours = make_image_object(Image.new("L", (306, 396)), entries=f"/{kind} 7 0 R")
    with Document(File(make_pdf(scan=colours, extra=[mask]))) as document:
        assert compute_mean_difference(document.render_for_ocr(0, 0), page) < 1


HIDDEN_ROWS = ["Subject nobody should see"] * 3
LAYERS = "/OCProperties << /OCGs [7 0 R 8 0 R] /D << /OFF [8 0 R] >> >>"


@pytest.mark.parametrize("top", [200, 700], ids=["apart", "over the text"])
@pytest.mark.parametrize(
    "template",
    ["q 1 g {} Q", "q /Clear gs {} Q", "/OC /Off BDC {} EMC", "q BT 3 Tr ET {} Q"],
    ids=["white", "transparent", "layer off", "unpainted"],
)
def test_invisible_text_is_omitted(template, top):
    hidden = template.format(make_text_content(HIDDEN_ROWS, top=top).replace("0 Tr", ""))
    content = make_pdf(
        f"{hidden} /OC /On BDC {make_text_content(ROWS)} EMC",
        catalog=LAYERS,
        resources="/Properties << /On 7 0 R /Off 8 0 R >> /ExtGState << /Clear << /ca 0 >> >>",
        extra=["<< /Type /OCG /Name (final) >>", "<< /Type /OCG /Name (draft) >>"],
    )
    assert read_layer_texts(content) == WORDS


@pytest.mark.parametrize("grey", [0, 1])
def test_occluded_text_is_omitted(grey):
    assert (
        read_layer_texts(
            make_pdf(
                make_text_content(ROWS)
                + make_text_content(HIDDEN_ROWS, top=200)
                + f"{grey} g 40 140 400 100 re f"
            )
        )
        == WORDS
    )


def test_inverted_and_low_contrast_text_is_kept():
    band = f"q 60 190 300 30 re f 1 g {make_text_content(['Total due'], top=200)} Q"
    assert read_layer_texts(make_pdf(make_text_content(ROWS) + band)) == [*WORDS, "Total", "due"]
    assert read_layer_texts(make_pdf(f"0.88 g {make_text_content(ROWS)}")) == WORDS


@pytest.mark.parametrize("gap", [" ", ""], ids=["spaced out", "run together"])
def test_badly_spaced_layer_requires_ocr(gap):
    rows = [gap.join(row.replace(" ", "")) for row in ROWS]
    content = f"{70 if gap else 110} Tz {make_text_content(rows, invisible=True)}"
    assert read_layer(make_pdf(content, scan=make_scan_object(ROWS))) is None


def test_empty_form_field_does_not_invalidate_layer():
    field = "<< /Subtype /Widget /FT /Tx /T (date) /DA (/F 12 Tf 0 g) /Rect [72 100 300 120] >>"
    content = make_pdf(
        make_text_content(ROWS),
        page="/Annots [7 0 R]",
        catalog="/AcroForm << /Fields [7 0 R] >>",
        extra=[field],
    )
    assert read_layer_texts(content) == WORDS


def test_text_in_unavailable_font_is_read():
    name = "/Type /Font /BaseFont /STSong-Light"
    characters = "/CIDSystemInfo << /Registry (Adobe) /Ordering (GB1) /Supplement 2 >>"
    inner = f"<< {name} /Subtype /CIDFontType0 {characters} /FontDescriptor << /Flags 6 >> >>"
    font = f"<< {name} /Subtype /Type0 /Encoding /UniGB-UCS2-H /DescendantFonts [{inner}] >>"
    text = "感谢您上个月的来信"
    content = make_pdf(f"BT /C 12 Tf 72 700 Td <{text.encode('utf-16-be').hex()}> Tj ET", fonts=f"/C {font}")
    assert not decode_view(content).is_blank
    assert read_layer_texts(content) == [text]


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("detected_rotation", [0, 90, 180])
def test_text_layer_overrides_detected_rotation(rotation, detected_rotation, monkeypatch):
    monkeypatch.setattr(
        "fusekit.data.documents.document.detect_orientation",
        lambda page: Orientation(detected_rotation, True),
    )
    assert decode_view(make_pdf(make_text_content(ROWS), page=f"/Rotate {rotation}")).rotation == rotation
    sideways = f"0 1 -1 0 792 0 cm {make_text_content(ROWS)}"
    assert (
        decode_view(make_pdf(sideways, size=(792, 612), page=f"/Rotate {rotation}")).rotation
        == (rotation - 90) % 360
    )


def test_upright_stamp_does_not_override_scan_rotation():
    scan = make_image_object(make_printed_page().rotate(-90, expand=True))
    assert (
        decode_view(make_pdf(make_text_content(["RECEIVED 12 March"]), scan=scan, size=(1000, 760))).rotation
        == 90
    )


def test_ocr_layer_of_inverted_scan_is_rejected():
    page = decode_view(make_pdf(make_text_content(ROWS))).image.rotate(180)
    nonsense = [row[::-1].rjust(80, "e") for row in reversed(ROWS)]
    content = make_pdf(
        make_text_content(nonsense, left=100, top=452, invisible=True), scan=make_image_object(page)
    )
    assert decode_view(content).rotation == 180
    assert read_layer(content) is None
