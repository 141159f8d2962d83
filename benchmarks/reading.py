"""Decoding time of large files against a plain full decode; cost and accuracy of orientation detection."""

import io
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pypdfium2
from PIL import Image, ImageDraw, ImageFont, ImageSequence

from fusekit import File
from fusekit.builtin.ocr.tesseract import Tesseract
from fusekit.data.documents import Document
from fusekit.data.documents.orientation import detect_orientation

PAGES_USED = 5
PAGES_ROTATED = 200
PAGES_READ_BY_OCR = 10


def _time_call(function: Callable[[], object], repeats: int = 5) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _render_letter(size: tuple[int, int]) -> Image.Image:
    rng, words = random.Random(0), (__doc__ or "").split()
    text = "\n".join(" ".join(rng.choices(words, k=12)) for _ in range(40))
    page = Image.new("L", size, 255)
    font = ImageFont.load_default(size[1] // 70)
    ImageDraw.Draw(page).multiline_text(
        (size[0] // 10, size[1] // 10), text, font=font, spacing=size[1] // 200
    )
    return page


def _simulate_photo(page: Image.Image) -> Image.Image:
    noise = np.random.default_rng(0).integers(0, 8, (page.height, page.width, 1), np.uint8)
    return Image.fromarray(np.asarray(page.convert("RGB")) // 4 * 3 + noise + np.uint8([40, 35, 25]))


def _encode_image(image: Image.Image, image_format: str, **options: object) -> bytes:
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def _render_views(content: bytes) -> None:
    with Document(File(content)) as document:
        for index in range(min(document.page_count, PAGES_USED)):
            document.render_view(index)


def _decode_pdf(content: bytes) -> None:
    with pypdfium2.PdfDocument(content) as pdf:
        pdf[0].render(scale=300 / 72).to_pil()


def _decode_image(content: bytes) -> None:
    for frame in ImageSequence.Iterator(Image.open(io.BytesIO(content))):
        frame.load()


def _time_large_files() -> dict[str, float]:
    fax = _render_letter((1728, 2200)).convert("1", dither=Image.Dither.NONE)
    tiff = _encode_image(fax, "TIFF", compression="group4", save_all=True, append_images=[fax.copy()] * 199)
    files = {
        "300 dpi PDF": (
            _encode_image(_simulate_photo(_render_letter((2480, 3508))), "PDF", resolution=300),
            _decode_pdf,
        ),
        "12-megapixel photo": (
            _encode_image(_simulate_photo(_render_letter((3000, 4000))), "JPEG", quality=90),
            _decode_image,
        ),
        f"200-page TIFF, {PAGES_USED} pages used": (tiff, _decode_image),
    }
    results = {}
    for name, (content, plain) in files.items():
        results[f"{name}, fusekit (ms)"] = _time_call(partial(_render_views, content))
        results[f"{name}, plain full decode (ms)"] = _time_call(partial(plain, content), 3)
    return results


def _measure_orientation(directory: Path) -> dict[str, float]:
    paths = sorted(directory.rglob("*.png"))[:PAGES_ROTATED]
    pages = [Image.open(path).copy() for path in paths]
    rotations = [detect_orientation(page).rotation for page in pages]
    upright = [page for page, rotation in zip(pages, rotations, strict=True) if rotation == 0]
    # Some pages were scanned sideways, so a turned copy is right if it ends up as the original does.
    is_restored = [
        (angle + detect_orientation(page.rotate(angle, expand=True)).rotation) % 360 == rotation
        for page, rotation in zip(pages, rotations, strict=True)
        for angle in (90, 180, 270)
    ]
    detection_ms = _time_call(lambda: list(map(detect_orientation, upright)), 3) / len(upright)
    decoding_ms = _time_call(lambda: [_decode_image(path.read_bytes()) for path in paths], 3) / len(paths)
    sample, engine = upright[:: max(1, len(upright) // PAGES_READ_BY_OCR)], Tesseract()
    ocr = _time_call(lambda: list(map(engine.read, sample)), 1) / len(sample)
    return {
        "Orientation, upright page (ms)": detection_ms,
        "Orientation, against decoding the page (%)": 100 * detection_ms / decoding_ms,
        "Orientation, against decoding and OCR (%)": 100 * detection_ms / (decoding_ms + ocr),
        "Orientation, pages turned as they were found (%)": 100 * (1 - len(upright) / len(pages)),
        "Orientation, turned copies brought back (%)": 100 * statistics.mean(is_restored),
    }


def run_benchmark(data: Path) -> dict[str, float]:
    return _time_large_files() | _measure_orientation(data / "rvl5" / "val")
