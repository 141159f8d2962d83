"""Default sample inputs for the contract checks."""

from PIL import Image, ImageDraw, ImageFont

from fusekit.core.records import Word

TEXTS = [
    "Invoice number 42\nTotal due in March",
    "Dear reader,\nthank you for the letter that you sent in March",
    "",
    "Invoice",
    "Minutes of the meeting: the café is due to open, and the letter is sent. " * 3,
]


def render_page(text: str, mode: str = "L", size: tuple[int, int] = (480, 200)) -> Image.Image:
    """Render `text` in a 32-pixel black font on a white image of the given `mode` and `size`."""
    image = Image.new(mode, size, "white")
    ImageDraw.Draw(image).text((30, 30), text, "black", ImageFont.load_default(32), spacing=40)
    return image


def create_pages() -> list[Image.Image]:
    """Return a greyscale page, an RGB page of a different size, and a blank page."""
    return [render_page(TEXTS[0]), render_page(TEXTS[3], "RGB", (200, 260)), render_page("", size=(64, 64))]


def layout_words(text: str) -> list[Word]:
    """Assign boxes to the words of `text` on a grid of ten words per line."""
    cells = ((word, *divmod(index, 10)) for index, word in enumerate(text.split()))
    return [Word(word, (x / 10, y / 20, (x + 0.8) / 10, (y + 0.8) / 20), 0.9, y) for word, y, x in cells]
