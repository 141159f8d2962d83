"""Model-agnostic occlusion attribution for images, texts, word boxes and table rows."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import batched, pairwise
from typing import Any, NamedTuple

import numpy as np
from PIL import ImageStat
from PIL.Image import Image

from fusekit.core.records import Word
from fusekit.evaluation.explanation.results import Evidence

TILE_COUNT = 80
GROUP_COUNT = 96
MAX_UNGROUPED_KEYS = 192

# Chinese and Japanese have no word separators, so their tokens are single characters.
CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
TOKEN_PATTERN = re.compile(rf"[{CJK_RANGES}]|[^\s{CJK_RANGES}]{{1,40}}")
PUNCTUATION = ".,;:!?\"'()[]{}*“”‘’«»"


class OcclusionEffect(NamedTuple):
    """The `weight` and `confidence_without` fields of an `Evidence`."""

    weight: float = 0.0
    confidence_without: float | None = None


EffectFunction = Callable[[Callable[[Any], Any], Sequence[Any]], list[OcclusionEffect]]
"""Maps (`occlude`, `features`) to the effect of every `occlude(feature)` against `occlude(())`."""


def normalize_token(token: str) -> str:
    return (token.strip(PUNCTUATION) or token).lower()


def attribute_regions(input_name: str, image: Image, compute_effects: EffectFunction) -> Iterator[Evidence]:
    """Occlude about `TILE_COUNT` tiles of `image` in turn with its median color, skipping uniform tiles."""
    width, height = image.size
    column_count = min(max(round((TILE_COUNT * width / height) ** 0.5), 1), width, TILE_COUNT)
    row_count = min(round(TILE_COUNT / column_count), height)
    xs = [width * index // column_count for index in range(column_count + 1)]
    ys = [height * index // row_count for index in range(row_count + 1)]
    tiles = [(left, top, right, bottom) for top, bottom in pairwise(ys) for left, right in pairwise(xs)]
    background = tuple(ImageStat.Stat(image).median)

    def occlude_tile(tile: tuple[int, int, int, int]) -> Image:
        occluded = image.copy()
        if tile:
            occluded.paste(background, tile)
        return occluded

    nonblank_tiles = [tile for tile in tiles if (np.asarray(image.crop(tile)) != background).any()]
    effects = dict(zip(nonblank_tiles, compute_effects(occlude_tile, nonblank_tiles), strict=True))
    for tile in tiles:
        box = tile[0] / width, tile[1] / height, tile[2] / width, tile[3] / height
        yield Evidence("region", input_name, *effects.get(tile, OcclusionEffect()), boxes=(box,))


def attribute_words(input_name: str, text: str, compute_effects: EffectFunction) -> Iterator[Evidence]:
    """Delete the distinct words of `text` in turn. All occurrences go together, since they are redundant."""
    tokens = [(normalize_token(match[0]), match) for match in TOKEN_PATTERN.finditer(text)]

    def delete_words(keys: Collection[str]) -> str:
        offsets = [0, *(offset for key, match in tokens if key in keys for offset in match.span()), len(text)]
        return "".join(text[start:end] for start, end in batched(offsets, 2))

    for key, effect in _compute_key_effects(
        [key for key, _ in tokens], delete_words, compute_effects
    ).items():
        yield Evidence("word", input_name, *effect, key)


def attribute_word_boxes(
    input_name: str, words: Sequence[Word], compute_effects: EffectFunction
) -> Iterator[Evidence]:
    """Delete the distinct `words` in turn, and attach the boxes of all their occurrences."""
    tokens = [(normalize_token(word.text), word) for word in words]

    def delete_words(keys: Collection[str]) -> list[Word]:
        return [word for key, word in tokens if key not in keys]

    for key, effect in _compute_key_effects(
        [key for key, _ in tokens], delete_words, compute_effects
    ).items():
        boxes = tuple(word.box for token, word in tokens if token == key)
        yield Evidence("word", input_name, *effect, key, boxes)


def attribute_cells(
    input_name: str, row: Mapping[str, str | None], compute_effects: EffectFunction
) -> Iterator[Evidence]:
    """Set the non-empty cells of `row` to `None` in turn."""

    def clear_cells(columns: Collection[str]) -> dict[str, str | None] | None:
        occluded = {column: None if column in columns else cell for column, cell in row.items()}
        return occluded if any(cell is not None for cell in occluded.values()) else None

    nonempty_columns = [column for column, cell in row.items() if cell is not None]
    for column, effect in _compute_key_effects(nonempty_columns, clear_cells, compute_effects).items():
        yield Evidence("cell", input_name, *effect, f"{column} = {row[column]}")


def _compute_key_effects(
    keys: Sequence[str], occlude: Callable[[Collection[str]], Any], compute_effects: EffectFunction
) -> dict[str, OcclusionEffect]:
    """Return the effect of occluding every distinct key.

    To bound the number of forward passes, a long list is screened in `GROUP_COUNT` groups, and only
    `MAX_UNGROUPED_KEYS` keys from the groups with the largest absolute weight are returned.
    """
    keys = list(dict.fromkeys(keys))
    if len(keys) > GROUP_COUNT + MAX_UNGROUPED_KEYS:
        groups = list(batched(keys, -(-len(keys) // GROUP_COUNT)))
        weights = [effect.weight for effect in compute_effects(occlude, [set(group) for group in groups])]
        order = np.argsort(-np.abs(weights), kind="stable")
        keys = [key for index in order for key in groups[index]][:MAX_UNGROUPED_KEYS]
    return dict(zip(keys, compute_effects(occlude, [{key} for key in keys]), strict=True))
