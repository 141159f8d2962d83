"""Generate small upright images of degraded print in many scripts, and of non-text content."""

import gettext
import re
from functools import cache
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

PACKAGES = (
    "fonts-breip fonts-comic-neue fonts-crosextra-carlito fonts-dancingscript fonts-dejavu-core "
    "fonts-dkg-handwriting fonts-freefont-ttf fonts-ipafont-mincho fonts-league-spartan fonts-liberation "
    "fonts-nanum fonts-noto-core fonts-urw-base35 fonts-wqy-microhei iso-codes"
)
SIDE = 96
SUPERSAMPLING = 3  # Sheets are rendered and degraded at this scale, then downsampled.
CANVAS = (SIDE * SUPERSAMPLING, SIDE * SUPERSAMPLING)

LATIN = "Liberation|Carlito|Free|DejaVu|Nimbus|C059|P052|URW|League|Comic|NotoSerifDisplay"
EUROPEAN = "Liberation|DejaVu|FreeSerif|NotoSans-|NotoSerif-"
# Language, sampling weight, fonts. A script that resembles another one upside down gets a larger weight.
TABLE = f"""
en          44   {LATIN}
en_typed    9    .*Mono
en_written  4    dkg|Breip|Dancing|Z003|Comic
de          1    {LATIN}
fr          1    {LATIN}
vi          0.5  {EUROPEAN}
ru          5    {EUROPEAN}
el          2.5  {EUROPEAN}
ar          2.5  Noto.*Arabic|DejaVuSans[.-]
fa          1    Noto.*(Arabic|Urdu)
he          6    Noto.*Hebrew|DejaVuSans[.-]|FreeSerif
hi          1.5  Noto.*Devanagari|FreeSerif[.]
th          2    Noto.*Thai|FreeSerif[.]
zh_CN       3    wqy
ja          3    ipam|wqy
ko          6    Nanum
hy          4    Noto.*Armenian|DejaVu|FreeSerif
or          2.5  Noto.*Oriya
pa          2    Noto.*Gurmukhi
gu          2    Noto.*Gujarati
am          1    Noto(Sans|Serif)Ethiopic-
bn          1    Noto(Sans|Serif)Bengali-
ka          1    Noto(Sans|Serif)Georgian-
km          1    Noto(Sans|Serif)Khmer-
kn          1    Noto(Sans|Serif)Kannada-
ml          1    Noto(Sans|Serif)Malayalam-
my          1    Noto(Sans|Serif)Myanmar-
si          1    Noto(Sans|Serif)Sinhala-
ta          1    Noto(Sans|Serif)Tamil-
te          1    Noto(Sans|Serif)Telugu-
"""
SCRIPTS = {row[0]: (float(row[1]), row[2]) for row in map(str.split, TABLE.strip().splitlines())}
HIRAGANA = "のにはをたがでてとしれさいるかなっすまもこらうりんくきあ、。"


@cache
def list_fonts(data_directory: Path, pattern: str) -> list[Path]:
    return sorted(
        path for path in (data_directory / "fonts").rglob("*.[ot]t[fc]") if re.match(pattern, path.name)
    )


@cache
def load_vocabulary(data_directory: Path, language: str) -> list[str]:
    """Return English words from Python's manual, or the names of countries and languages in `language`."""
    if language.startswith("en"):
        return re.findall(r"[A-Za-z]+[,.]?", " ".join(topics.values()))
    words = []
    for path in sorted((data_directory / "locale" / language).rglob("iso_*.mo")):
        with path.open("rb") as stream:
            names = gettext.GNUTranslations(stream)._catalog  # type: ignore[attr-defined]
        words += [word for key, name in names.items() if key and key != name for word in name.split()]
    if language in ("zh_CN", "ja"):
        return [word for word in words if not word.isascii() and (language != "ja" or word[0] >= "一")]
    return [word.lower() for word in words if language in ("de", "fr") or not word.isascii()]


def generate_line(rng: np.random.Generator, words: list[str], language: str, style: str, length: int) -> str:
    line = ""
    while len(line) < length:
        word = words[rng.integers(len(words))]
        if rng.random() < (0.9 if style == "figures" else 0.03):
            a, b, c = rng.integers(1, [10 ** rng.integers(1, 9), 100, 100])
            word = rng.choice([f"{a}", f"{a:,}.{b}", f"{b}/{c}/{a}", f"${a:,}", f"{b}%", f"({b}) {c}-{a}"])
        elif style == "upper":
            word = word.upper()
        elif style == "title" or rng.random() < 0.08:
            word = word.capitalize()
        if language == "ja":
            word += "".join(rng.choice(list(HIRAGANA), rng.integers(4)))
        line += word if language in ("zh_CN", "ja", "th") else word + " " * (1 + 2 * (rng.random() < 0.05))
    return line


def render_print(rng: np.random.Generator, data_directory: Path) -> Image.Image:
    weights = np.array([weight for weight, _ in SCRIPTS.values()])
    language = str(rng.choice(list(SCRIPTS), p=weights / weights.sum()))
    choices = list_fonts(data_directory, SCRIPTS[language][1])
    size = int(SUPERSAMPLING * np.exp(rng.uniform(np.log(8), np.log(19 if rng.random() < 0.75 else 40))))
    font = ImageFont.truetype(choices[rng.integers(len(choices))], size)
    style = rng.choice(["plain", "title", "upper", "figures"], p=[0.64, 0.12, 0.19, 0.05])
    width, height = int(CANVAS[0] * rng.uniform(0.85, 1.25)), CANVAS[1]
    sheet = Image.new("L", (width, height), 255)
    draw = ImageDraw.Draw(sheet)
    in_columns = language in ("zh_CN", "ja") and rng.random() < 0.25
    pitch = size * (rng.uniform(1, 1.4) if rng.random() < 0.6 else rng.uniform(1.4, 3))
    for offset in np.arange(rng.uniform(-size, size), max(width, height), pitch):
        text = generate_line(
            rng, load_vocabulary(data_directory, language), language, style, 2 * width // size + 2
        )
        start = rng.uniform(-size, 0) if rng.random() < 0.8 else rng.uniform(0, width / 2)
        if in_columns:
            draw.text((offset, start), text, font=font, direction="ttb")
            continue
        draw.text((start, offset), text, font=font)
        if rng.random() < 0.08:
            underline_y = offset + size * rng.uniform(0.95, 1.3)
            draw.line((0, underline_y, width, underline_y), width=int(rng.integers(2, 6)))
    if rng.random() < 0.12:
        rule_x = rng.uniform(0, width)
        draw.line((rule_x, 0, rule_x, height), width=int(rng.integers(2, 8)))
    skew = rng.normal(0, 1.2 if rng.random() < 0.85 else 5)
    return sheet.rotate(skew, Image.Resampling.BILINEAR, fillcolor=255).resize(CANVAS, Image.Resampling.BOX)


def generate_smooth_noise(rng: np.random.Generator, cells: tuple[int, int]) -> np.ndarray:
    coarse = Image.fromarray(rng.standard_normal(cells, np.float32))
    return np.asarray(coarse.resize(CANVAS, Image.Resampling.BICUBIC))


def render_picture(rng: np.random.Generator) -> Image.Image:
    """Render shading, textures, rules and shapes, which have no orientation."""
    grain = np.exp(rng.uniform(1, 4.3)) * rng.uniform(0.6, 1.6, 2)
    shade = (
        150
        + 60 * generate_smooth_noise(rng, (3, 3))
        + rng.uniform(0, 90) * generate_smooth_noise(rng, tuple(grain.astype(int) + 1))
    )
    sheet = Image.fromarray(shade.clip(0, 255).astype(np.uint8))
    if plain := rng.random() < 0.4:
        sheet.paste(255, (0, 0, *CANVAS))
    draw = ImageDraw.Draw(sheet)
    for _ in range(rng.integers(4 * plain, 30)):
        corner = rng.uniform(-50, CANVAS[0], 2)
        box = [*corner, *(corner + np.exp(rng.uniform(2, 5.5, 2)))]
        shape = (draw.ellipse, draw.rectangle)[rng.integers(2)]
        fill = int(rng.integers(256)) if rng.random() < 0.4 else None
        shape(box, fill, int(rng.integers(100)), int(rng.integers(1, 8)))
    if rng.random() < 0.3:
        tile = sheet.crop((0, 0, *rng.integers(12, 60, 2)))
        sheet = Image.fromarray(np.tile(tile, (24, 24))[: CANVAS[1], : CANVAS[0]])
    return sheet.convert("1").convert("L") if rng.random() < 0.15 else sheet


def degrade_sheet(rng: np.random.Generator, sheet: Image.Image) -> np.ndarray:
    """Simulate a scanner or copier: blur, uneven ink and, usually, binarisation."""
    if rng.random() < 0.75:
        levels = np.asarray(sheet.filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2))), np.float32)
        if rng.random() < 0.25:
            levels = levels * rng.uniform(1, 1) + rng.uniform(0, 20) * generate_smooth_noise(rng, (5, 5))
        grain = int(rng.integers(60, 220))
        levels = levels + min(rng.exponential(14), 45) * generate_smooth_noise(rng, (grain, grain))
        if rng.random() < 0.75:
            levels = 255 * (
                levels > np.interp(rng.uniform(0.42, 0.8), (0, 1), np.percentile(levels, (1, 85)))
            )
        sheet = Image.fromarray(levels.clip(0, 255).astype(np.uint8))
    methods = (
        Image.Resampling.BOX,
        Image.Resampling.LANCZOS,
        Image.Resampling.BILINEAR,
        Image.Resampling.NEAREST,
    )
    return np.asarray(sheet.resize((SIDE, SIDE), methods[rng.choice(4, p=[0.35, 0.35, 0.2, 0.1])]))


def generate_sheets(count: int, data_directory: Path, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return grey levels [count, SIDE, SIDE], and a mask [count] of the sheets that contain print."""
    rng = np.random.default_rng(seed)
    has_print = rng.random(count) < 0.86
    return np.stack(
        [
            degrade_sheet(rng, render_print(rng, data_directory) if is_print else render_picture(rng))
            for is_print in has_print
        ]
    ), has_print
