import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from fusekit import FusekitError, InputError
from fusekit.builtin.ocr.tesseract import Tesseract
from tests.data.documents.factories import make_printed_page

FONT = ImageFont.load_default(32)


@pytest.fixture(params=["tesserocr", "pytesseract"])
def backend(request):
    pytest.importorskip(request.param)
    return request.param


def draw_page(text, font=FONT):
    image = Image.new("L", (640, 200), 255)
    ImageDraw.Draw(image).multiline_text((40, 40), text, font=font, spacing=20)
    return image


def test_words_have_boxes_confidences_and_line_indices(backend):
    words = Tesseract(backend=backend).read(draw_page("Invoice number seven\nPayment due today"))
    assert [word.text for word in words] == ["Invoice", "number", "seven", "Payment", "due", "today"]
    assert [word.line for word in words] == [0, 0, 0, 1, 1, 1]
    left, top, right, bottom = ImageOps.invert(draw_page("Invoice")).getbbox()
    assert words[0].box == pytest.approx((left / 640, top / 200, right / 640, bottom / 200), abs=0.015)
    assert all(0.5 < word.confidence <= 1 for word in words)


def test_inverted_text_is_read_and_blank_page_has_no_words(backend):
    engine = Tesseract(backend=backend)
    inverted = ImageOps.colorize(draw_page("Summer sale starts Monday"), "white", "navy")
    assert [word.text for word in engine.read(inverted)] == ["Summer", "sale", "starts", "Monday"]
    assert engine.read(draw_page("")) == []


def test_additional_language_recognizes_diacritics(backend):
    try:
        german = draw_page("Schöne Grüße aus München", ImageFont.truetype("DejaVuSans.ttf", 32))
    except OSError:
        pytest.skip("needs the DejaVu fonts")
    assert "Grüße" in [word.text for word in Tesseract(languages="deu+eng", backend=backend).read(german)]


def test_timeout_raises_input_error(backend):
    with pytest.raises(InputError, match=r"over 0.001 s.*ocr\.timeout"):
        Tesseract(backend=backend, timeout=0.001).read(make_printed_page())


def test_concurrent_reads_return_correct_words(backend):
    engine = Tesseract(backend=backend)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(engine.read, [draw_page(f"Order number {number}") for number in range(20, 24)])
    assert [words[-1].text for words in results] == ["20", "21", "22", "23"]


def test_new_engine_reuses_idle_api(monkeypatch):
    tesserocr = pytest.importorskip("tesserocr")
    Tesseract().read(draw_page("First"))
    monkeypatch.setattr(tesserocr, "PyTessBaseAPI", None)
    assert [word.text for word in Tesseract().read(draw_page("Second"))] == ["Second"]


def test_thread_limit_applies_only_to_subprocess(monkeypatch):
    monkeypatch.delenv("OMP_THREAD_LIMIT", raising=False)
    original_popen = subprocess.Popen
    limits = []

    def record_thread_limit(arguments, **options):
        if "--psm" in arguments:
            limits.append(options["env"].get("OMP_THREAD_LIMIT"))
        return original_popen(arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", record_thread_limit)
    Tesseract(backend="pytesseract").read(draw_page("Hello"))
    assert limits == ["1"]
    assert "OMP_THREAD_LIMIT" not in os.environ


def test_missing_language_error_names_package():
    engine = Tesseract(languages="eng+chi_tra_vert")
    with pytest.raises(FusekitError, match=r"no data for chi_tra_vert .* install"):
        engine.check()


def test_check_reports_missing_program(tmp_path, monkeypatch):
    (tmp_path / "eng.traineddata").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    engine = Tesseract(backend="pytesseract", tessdata=tmp_path)
    with pytest.raises(FusekitError, match=r"Tesseract is not installed\. Install it with"):
        engine.check()


def test_languages_must_be_codes():
    with pytest.raises(ValueError, match=r"deu\+eng"):
        Tesseract(languages="deu, eng")


def test_version_depends_on_data_content_not_path(tmp_path):
    def get_version(directory, content):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "eng.traineddata").write_bytes(content)
        return Tesseract(tessdata=tmp_path / directory).version()

    assert get_version("a", b"one") == get_version("b", b"one") != get_version("c", b"two")


def test_corrupt_language_data_raises_error(tmp_path, backend):
    (tmp_path / "eng.traineddata").write_bytes(b"half a download")
    with pytest.raises(FusekitError, match=r"(?i)load"):
        Tesseract(tessdata=tmp_path, backend=backend).read(draw_page("Hello"))


def test_first_read_from_thread_is_silent_and_preserves_sigint_handler():
    script = """
import os, signal, threading, time
from PIL import Image
from fusekit.builtin.ocr.tesseract import Tesseract
signal.signal(signal.SIGINT, signal.default_int_handler)
engine = Tesseract()
thread = threading.Thread(target=lambda: print(engine.read(Image.new("L", (99, 99)))))
thread.start(), thread.join()
try:
    os.kill(os.getpid(), signal.SIGINT), time.sleep(5)
except KeyboardInterrupt:
    print("interrupted")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[]\ninterrupted\n", "")


@pytest.mark.skipif(os.name == "nt", reason="the mock program is a shell script")
def test_tesseract_4_data_directory_is_found_from_program_path(tmp_path, monkeypatch):
    program, data = tmp_path / "bin/tesseract", tmp_path / "share/tesseract-ocr/4.00/tessdata"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'List of available languages (1):'\necho eng\n")
    program.chmod(0o755)
    data.mkdir(parents=True)
    (data / "eng.traineddata").touch()
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.delenv("TESSDATA_PREFIX", raising=False)
    with pytest.raises(FusekitError, match=r"no data for fra in .*4\.00"):
        Tesseract(languages="eng+fra").check()
