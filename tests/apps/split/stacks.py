"""Factories for documents of one to three pages, separator sheets and stacks."""

import random

from PIL import Image, ImageDraw, ImageFont

from tests.factories import WORDS, frozen_config, make_page

PAGE_COUNTS = {"invoice": 1, "letter": 2, "report": 3}
BLANK_PAGE = (Image.new("L", (420, 480), 255), "")
PATCH_CODES = {"1": "WWNN", "2": "WNNW", "3": "WNWN", "4": "NWWN", "6": "NNWW", "T": "NWNW"}


def make_continuation_page(label, seed):
    """Return the image and text of a page without a heading bar."""
    rng = random.Random(f"later{label}{seed}")
    text = "\n".join(" ".join(rng.choices([*WORDS[label], "further", "overleaf"], k=4)) for _ in range(12))
    page = Image.new("L", (420, 480), 255)
    ImageDraw.Draw(page).multiline_text((30, 40 + rng.randrange(20)), text, 0, ImageFont.load_default(20))
    return page, text


def make_document(label, seed):
    """Return the (image, text) pair of every page of a document of class `label`."""
    return [
        make_page(label, seed),
        *(make_continuation_page(label, f"{seed}-{index}") for index in range(1, PAGE_COUNTS[label])),
    ]


def write_stack(path, pages, *, texts=True):
    """Write `pages` as a TIFF or PDF, with a `.txt` sidecar if `texts` is true."""
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (image.copy() for image, _ in pages)
    first.save(path, save_all=True, append_images=rest)
    if texts:
        path.with_suffix(".txt").write_text("".join(f"{text}\f" for _, text in pages))
    return path


def write_documents(directory, per_class=8, first=0):
    for label in PAGE_COUNTS:
        for seed in range(first, first + per_class):
            write_stack(directory / label / f"{seed}.tif", make_document(label, seed))
    return directory


def make_config():
    return frozen_config() | {"train": {"optimizer": "auto", "ocr_sample": 0}}


def draw_patch_code(pattern, page=None):
    """Draw vertical bars on a letter-size page at 100 dpi: 0.2 inch for "W" in `pattern`, else 0.08."""
    page = page or Image.new("L", (850, 1100), 255)
    left = 60
    for bar in pattern:
        width = 20 if bar == "W" else 8
        ImageDraw.Draw(page).rectangle((left, 350, left + width - 1, 750), fill=0)
        left += width + 8
    return page


def make_title_page(text):
    page = Image.new("L", (850, 1100), 255)
    ImageDraw.Draw(page).text((425, 500), text, 0, ImageFont.load_default(64), "mm")
    return page


def simulate_scan(page, skew=1.7, shift=(14, -9)):
    return page.rotate(skew, Image.Resampling.BICUBIC, translate=shift, fillcolor=255).point(
        lambda level: 25 + level * 0.85
    )


def get_labelled_ranges(parts):
    return [(part["first_page"], part["last_page"], part["label"]) for part in parts]
