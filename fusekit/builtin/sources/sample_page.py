"""Drawing primitives and simulated scanning noise for the `sample` source."""

import io
import random
import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

WIDTH, HEIGHT = 772, 1000
BOTTOM = HEIGHT - 70
CLASS_SENTENCE_PROBABILITY = 0.6
"""The probability that a sentence is class-specific rather than generic."""


@cache
def _load_phrases() -> dict[str, dict[str, list[str]]]:
    return tomllib.loads((files(__package__) / "sample_text.toml").read_text("utf-8"))


@cache
def _load_font(size: int) -> Any:
    return ImageFont.load_default(size)


class PageCanvas:
    """A page image with a text cursor at `y`, and margins at `left` and `right`."""

    def __init__(self, label: str, seed: str) -> None:
        self.label, self.random = label, random.Random(seed)
        self.randint = self.random.randint
        self.image = Image.new("L", (WIDTH, HEIGHT), 255)
        self.draw = ImageDraw.Draw(self.image)
        self.left, self.right = self.randint(55, 120), WIDTH - self.randint(55, 110)
        self.y, self.size = self.randint(55, 130), self.randint(15, 18)
        self.ink = self.randint(0, 45)
        self.leading = self.random.uniform(1.3, 1.7)

    def sample_bool(self, probability: float) -> bool:
        return self.random.random() < probability

    def fill_template(self, template: str) -> str:
        """Replace each `{slot}` in `template` with a random phrase, and each `#` with a random digit."""
        slots = _load_phrases()["slots"]
        text = re.sub(
            r"\{(\w+)\}", lambda slot: self.fill_template(self.random.choice(slots[slot[1]])), template
        )
        return re.sub("#", lambda _: str(self.randint(1, 9)), text)

    def sample_sentences(self, count: int) -> str:
        """Return `count` distinct random sentences, joined by spaces."""
        pools = _load_phrases()["sentences"]
        specific, generic = (self.random.sample(pools[key], len(pools[key])) for key in (self.label, "any"))
        templates = [
            (specific if specific and self.sample_bool(CLASS_SENTENCE_PROBABILITY) else generic).pop()
            for _ in range(count)
        ]
        return " ".join(sentence[0].upper() + sentence[1:] for sentence in map(self.fill_template, templates))

    def draw_text_line(self, x: float, y: float, text: str, size: int = 0, bold: bool = False) -> None:
        """Draw one line of `text` at (`x`, `y`), without moving the cursor."""
        for offset in range(1 + bold * (1 + size // 30)):
            self.draw.text((x + offset, y), self.fill_template(text), self.ink, _load_font(size or self.size))

    def draw_text(
        self, text: str, size: int = 0, bold: bool = False, align: float = 0, indent: int = 0
    ) -> None:
        """Draw wrapped `text` at the cursor, up to the bottom margin. `align` is 0 for left, 1 for right."""
        size = size or self.size
        max_width = self.right - self.left - indent
        for line in self.wrap_text(self.fill_template(text), size, max_width):
            if self.y + size > BOTTOM:
                return
            x = self.left + indent + align * (max_width - _load_font(size).getlength(line))
            self.draw_text_line(x, self.y, line, size, bold)
            self.y += round(size * (self.leading if size < 22 else 1.2))

    def wrap_text(self, text: str, size: int, max_width: int) -> list[str]:
        lines = [""]
        for word in text.split():
            if lines[-1] and _load_font(size).getlength(f"{lines[-1]} {word}") > max_width:
                lines.append("")
            lines[-1] = f"{lines[-1]} {word}".lstrip()
        return lines

    def draw_paragraphs(self, low: int, high: int, indent: int = 0) -> None:
        for _ in range(self.randint(low, high)):
            self.draw_text(self.sample_sentences(self.randint(2, 3)), indent=indent)
            self.advance_cursor(10, 22)

    def draw_fields(self, *pairs: tuple[str, str], bold: bool = False) -> None:
        """Draw one line per (heading, value) pair, such as To and From."""
        for heading, value in pairs:
            self.draw_text_line(self.left, self.y, heading, bold=bold)
            self.draw_text(value, indent=6 * self.size)

    def advance_cursor(self, low: int, high: int) -> None:
        self.y += self.randint(low, high)

    def draw_rule(self, width: int = 1) -> None:
        self.draw.line((self.left, self.y + 4, self.right, self.y + 4), self.ink, width)
        self.advance_cursor(14, 24)

    def draw_picture(self, height: int) -> None:
        """Draw upscaled noise of `height` pixels as a placeholder photo."""
        side = self.randint(4, 9)
        noise = Image.frombytes("L", (side, side), self.random.randbytes(side * side))
        photo = noise.resize((self.right - self.left, height), Image.Resampling.BICUBIC)
        self.image.paste(photo.point(lambda grey: grey * 3 // 4), (self.left, self.y))
        self.y += height + 14

    def draw_signature(self, x: int, length: int) -> None:
        """Draw a random polyline of `length` pixels, starting at `x`, as a placeholder signature."""
        points = [
            (x + step + self.randint(-7, 7), self.y + self.randint(0, 30)) for step in range(0, length, 6)
        ]
        self.draw.line(points, self.ink, 2, joint="curve")
        self.y += 42

    def simulate_scan(self) -> bytes:
        """Return the page as JPEG bytes, with a stamp, punch holes, speckles, skew, blur and noise."""
        if self.sample_bool(0.7):
            self.draw_text_line(
                self.randint(480, 640), self.randint(945, 970), "20########", self.randint(14, 20)
            )
        if self.sample_bool(0.25):
            for y in (170, 500, 830):
                self.draw.circle((26, y), 10, 20)
        if self.sample_bool(0.3):
            x = self.random.choice((0, WIDTH))
            self.draw.line((x, 0, x + self.randint(-6, 6), HEIGHT), 30, self.randint(6, 20))
        for _ in range(self.randint(10, 200)):
            self.draw.circle((self.randint(0, WIDTH), self.randint(0, HEIGHT)), 0.6, self.randint(0, 160))
        image = self.image.rotate(self.random.uniform(-1.2, 1.2), Image.Resampling.BICUBIC, fillcolor=255)
        image = image.filter(ImageFilter.GaussianBlur(self.random.uniform(0.1, 0.55)))
        noise = np.frombuffer(self.random.randbytes(WIDTH * HEIGHT), np.uint8).reshape(HEIGHT, WIDTH)
        pixels = np.asarray(image) * self.random.uniform(0.9, 1) + (noise / 128 - 1) * self.randint(2, 10)
        stream = io.BytesIO()
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            stream, "JPEG", quality=self.randint(65, 85)
        )
        return stream.getvalue()
