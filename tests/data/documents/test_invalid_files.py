import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from fusekit import File, InputError
from fusekit.data.documents import Document, limits
from fusekit.data.documents.limits import MAX_BYTES, MAX_PAGES, check_file_size
from tests.data.documents.factories import (
    encode_image,
    make_image_object,
    make_pdf,
    make_pdf_stream,
    make_printed_page,
    make_text_content,
)

PAGE = make_printed_page().crop((70, 100, 470, 340))
MULTIPAGE_TIFF = encode_image(
    PAGE, "TIFF", save_all=True, append_images=[PAGE.copy()] * 2, compression="tiff_lzw"
)


def decode_all_pages(source):
    with Document(File(source)) as document:
        return [document.render_view(index) for index in range(document.page_count)]


def zero_middle_bytes(content):
    middle = len(content) // 2
    return content[:middle] + bytes(1000) + content[middle + 1000 :]


def make_png_with_declared_size(width, height):
    content = encode_image(Image.new("1", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


ENCRYPTION_TRAILER = (
    f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<01> <01>]"
)
OVERSIZED_IMAGE = make_pdf_stream(
    b"", "/Subtype /Image /Width 30000 /Height 30000 /ColorSpace /DeviceGray /BitsPerComponent 8"
)
INVALID_FILES = {
    "empty": (b"", "empty"),
    "text": (b"Dear Sir,", "not a PDF, PNG"),
    "postscript": (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a PDF, PNG"),
    "header only": (b"%PDF-1.4\n%%EOF\n", "not a valid PDF"),
    "password": (make_pdf(make_text_content(["Secret"]), trailer=ENCRYPTION_TRAILER), "password"),
    "png with a hole": (zero_middle_bytes(encode_image(PAGE, "PNG")), "damaged"),
    "tiff with a hole": (zero_middle_bytes(MULTIPAGE_TIFF), "page 2 is damaged"),
    "pdf with a bad image": (
        make_pdf(scan=make_image_object(PAGE, jpeg=True).replace(b"\xff", b"\0")),
        "does not decode",
    ),
    "pdf with no end": (make_pdf(make_text_content(["Cut"])).partition(b"startxref")[0], "cut short"),
    "too many pixels": (make_png_with_declared_size(15_000, 15_000), "200,000,000 pixels"),
    "too many pixels in a pdf": (make_pdf(scan=OVERSIZED_IMAGE), "200,000,000 pixels"),
    "too many pages": (make_pdf(copies=MAX_PAGES + 1), "5,000 pages"),
}


@pytest.mark.parametrize("case", INVALID_FILES)
@pytest.mark.filterwarnings("ignore:Image size")  # pytest resets the filter that fusekit installs.
def test_invalid_file_raises_input_error_without_stderr_output(case, capfd):
    content, cause = INVALID_FILES[case]
    with pytest.raises(InputError, match=cause):
        decode_all_pages(content)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "JPEG2000", "PDF"])
def test_truncated_file_is_rejected(format):
    content = encode_image(PAGE, format)
    with pytest.raises(InputError, match="damaged"):
        decode_all_pages(content[: len(content) // 2])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_tiff_never_decodes_with_fewer_pages():
    small = Image.new("L", (8, 8))
    content = encode_image(small, "TIFF", save_all=True, append_images=[small.copy()], compression="tiff_lzw")
    outcomes = set()
    for length in range(1, len(content) + 1):
        try:
            outcomes.add(len(decode_all_pages(content[:length])))
        except InputError:
            outcomes.add("refused")
    assert outcomes == {"refused", 2}


def test_corrupt_page_does_not_affect_other_pages():
    with Document(File(zero_middle_bytes(MULTIPAGE_TIFF))) as document:
        for _ in range(2):
            with pytest.raises(InputError):
                document.render_view(1)
        assert document.render_view(2).image.tobytes() == PAGE.tobytes()


def test_page_limit_applies_to_tiff(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAGES", 2)
    with pytest.raises(InputError, match="2 pages"):
        decode_all_pages(MULTIPAGE_TIFF)


def test_missing_file_or_directory_error_omits_path(tmp_path):
    for path, cause in ((tmp_path / "gone.png", "no such file"), (tmp_path, "directory")):
        with pytest.raises(InputError, match=cause) as raised:
            decode_all_pages(path)
        assert str(tmp_path) not in str(raised.value)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.tif").open("wb") as sparse:
        sparse.truncate(MAX_BYTES + 1)
    with pytest.raises(InputError, match="2,000,000,000"):
        check_file_size(File(tmp_path / "huge.tif"))


def test_format_is_detected_from_content_without_heavy_imports(tmp_path):
    (tmp_path / "scan.pdf").write_bytes(encode_image(make_printed_page(), "PNG"))
    script = (
        "import pathlib, sys, fusekit.data.documents as d; "
        "assert '.pdf' in d.DOCUMENT_SUFFIXES and not {'numpy', 'PIL', 'pypdfium2'} & set(sys.modules);"
        "from fusekit import File; page = d.Document(File(pathlib.Path(sys.argv[1])))"
        ".render_view(0).image;"
        "print(page.size, d.get_decoding_version().isalnum(),"
        "{'torch', 'scipy', 'pypdfium2'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "scan.pdf"], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("(760, 1000) True set()\n", "")
