"""Finds files that show the same document: rescaled, recompressed, rotated, cropped or rescanned.

A k-d tree over the sketches proposes candidate pairs, and only those are compared pixel by pixel.
"""

import base64
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import ClassVar, NamedTuple, Self

import numpy as np
from scipy.spatial import KDTree

from fusekit.core.errors import InputError
from fusekit.core.parallel import map_chunked
from fusekit.core.records import File
from fusekit.core.storage.cache import Cache, compute_digest
from fusekit.data import documents
from fusekit.data.deduplication import image_similarity, rescans
from fusekit.data.documents.pixels import rotate_image

CACHE_VERSION = 1
"""Increment it when a change to this package alters sketches or comparison results."""
MAX_CANDIDATE_DISTANCE = 0.4
"""Files with closer sketches are compared pixel by pixel."""
MAX_DUPLICATE_DISTANCE = 0.2
"""If the original file is unavailable, a closer sketch counts as its duplicate."""
MAX_RESCAN_DISTANCE = 0.65
"""A file is registered against its nearest layout sketch if that is within this distance."""
NEIGHBOR_COUNT = 4
TREE_DIMENSIONS = 16


@dataclass(slots=True)
class Sketch:
    """The result of `compute_sketch` for the first page of a file.

    Attributes:
        values: The projections, of shape [4, PROJECTION_COUNT].
        radius: The maximum distance of a duplicate's sketch. It is reduced for a page with similar
            non-duplicates, such as other forms on its template.
    """

    PREFIX: ClassVar[str] = "sketch "

    values: np.ndarray
    radius: float = MAX_DUPLICATE_DISTANCE

    def serialize(self) -> str:
        rounded = self.values.round().clip(-127, 127).astype(np.int8)
        return f"{self.PREFIX}{self.radius:.3f} {base64.b64encode(rounded.tobytes()).decode()}"

    @classmethod
    def parse(cls, serialized: str) -> Self:
        radius, values = serialized.removeprefix(cls.PREFIX).split()
        return cls(np.frombuffer(base64.b64decode(values), np.int8).reshape(4, -1), float(radius))


class CandidatePair(NamedTuple):
    """Two file names, with the rotation of `second` that minimises their sketch `distance`."""

    first: str
    second: str
    quarter_turns: int
    distance: float


def find_near_duplicates(
    files: Mapping[str, File], cache: Cache, *, with_rescans: bool = True
) -> tuple[list[tuple[str, str]], dict[str, Sketch]]:
    """Return the pairs of names in `files` that show the same document, and the sketches by name."""
    results = map_chunked(
        partial(_load_sketches, cache=cache), list(files.values()), 16, "Finding duplicates"
    )
    loaded = {name: arrays for name, arrays in zip(files, results, strict=True) if arrays}

    def compare_pairs(candidates: list[CandidatePair], allow_transform: bool) -> list[bool]:
        def compare_pair(pair: CandidatePair) -> bool:
            first, second = files[pair.first], files[pair.second]
            key = compute_digest("duplicates", _get_cache_key(first), _get_cache_key(second), allow_transform)
            compare = partial(_is_same_document, first, second, pair.quarter_turns, allow_transform)
            return cache.get_or_compute("pages", key, compare)

        return map_chunked(compare_pair, candidates, 1, "Comparing candidates")

    sketches = {name: Sketch(values) for name, (values, _) in loaded.items()}
    pairs, candidates = [], _find_candidate_pairs({name: sketch.values for name, sketch in sketches.items()})
    for pair, is_match in zip(candidates, compare_pairs(candidates, False), strict=True):
        if is_match:
            pairs.append((pair.first, pair.second))
            continue
        for sketch in (sketches[pair.first], sketches[pair.second]):
            sketch.radius = min(sketch.radius, pair.distance / 2)
    if with_rescans:
        duplicates = {second for _, second in pairs}
        layouts = {name: layout for name, (_, layout) in loaded.items() if name not in duplicates}
        candidates = _find_rescan_candidates(layouts)
        pairs += [(pair.first, pair.second) for pair in compress(candidates, compare_pairs(candidates, True))]
    return pairs, sketches


def match_sketches(references: Sequence[Sketch], sketches: Mapping[str, Sketch]) -> set[str]:
    """Return the names of `sketches` within the radius of any of `references`, without reading files."""
    if not references or not sketches:
        return set()
    values = np.stack([sketch.values for sketch in references])
    queries = _to_tree_points(np.stack([sketch.values for sketch in sketches.values()]))
    neighbors = _query_neighbors(_to_tree_points(values), queries)
    duplicates = set()
    for (name, sketch), padded_indices in zip(sketches.items(), neighbors, strict=True):
        indices = padded_indices[padded_indices < len(references)]
        radii = [min(sketch.radius, references[index].radius) for index in indices]
        if (image_similarity.compute_distances(sketch.values, values[indices]).min(-1) < radii).any():
            duplicates.add(name)
    return duplicates


def _find_candidate_pairs(sketches: Mapping[str, np.ndarray]) -> list[CandidatePair]:
    """Return the pairs of `sketches` that are close enough to compare without registration."""
    if len(sketches) < 2:
        return []
    names, points = list(sketches), _to_tree_points(np.stack(list(sketches.values())))
    neighbors = _query_neighbors(points, points)
    edges = {(row, index) for row, indices in enumerate(neighbors.tolist()) for index in indices}
    # Forms on one template can be closer to each other than to their own compressed copies. Subtracting
    # the neighbours' mean removes both the template and the artefacts, and leaves the entries.
    dense_rows = np.flatnonzero((neighbors < len(points)).all(1))
    if len(dense_rows) > NEIGHBOR_COUNT:
        residuals = points[dense_rows] - points[neighbors[dense_rows]].mean(1)
        matches = dense_rows[_query_neighbors(residuals, residuals).clip(max=len(dense_rows) - 1)]
        for row, indices in zip(dense_rows.tolist(), matches.tolist(), strict=True):
            edges.update((row, index) for index in indices)
    rows = sorted({(min(edge), max(edge)) for edge in edges if min(edge) < max(edge) < len(names)})
    pairs = (_build_pair(names[first], names[second], sketches) for first, second in rows)
    return [pair for pair in pairs if pair.distance < MAX_CANDIDATE_DISTANCE]


def _find_rescan_candidates(layouts: Mapping[str, np.ndarray]) -> list[CandidatePair]:
    """Return at most one pair per file, since registration costs several times a direct comparison."""
    if len(layouts) < 2:
        return []
    names, points = list(layouts), _to_tree_points(np.stack(list(layouts.values())))
    pairs = set()
    for row, indices in enumerate(_query_neighbors(points, points, MAX_RESCAN_DISTANCE).tolist()):
        rows = (sorted((row, index)) for index in indices if row != index < len(names))
        row_pairs = (_build_pair(names[first], names[second], layouts) for first, second in rows)
        pairs.update(sorted(row_pairs, key=lambda pair: pair.distance)[:1])
    return sorted(pair for pair in pairs if pair.distance < MAX_RESCAN_DISTANCE)


def _build_pair(first: str, second: str, sketches: Mapping[str, np.ndarray]) -> CandidatePair:
    distances = image_similarity.compute_distances(sketches[first], sketches[second])
    return CandidatePair(first, second, int(distances.argmin()), float(distances.min()))


def _to_tree_points(sketches: np.ndarray) -> np.ndarray:
    """Map `sketches` to rotation-invariant [files, TREE_DIMENSIONS] points with similar distances."""
    norm = 2 * image_similarity.SKETCH_NORM * TREE_DIMENSIONS**0.5
    return sketches[..., :TREE_DIMENSIONS].sum(1, dtype=np.float32) / norm


def _query_neighbors(
    points: np.ndarray, queries: np.ndarray, max_distance: float = MAX_CANDIDATE_DISTANCE
) -> np.ndarray:
    """Return [queries, NEIGHBOR_COUNT + 1] row indices into `points`, padded with `len(points)`."""
    # An exact search in this many dimensions would visit most of the tree.
    return KDTree(points).query(queries, NEIGHBOR_COUNT + 1, eps=2, distance_upper_bound=max_distance)[1]


def _get_cache_key(file: File) -> tuple[int, str, str]:
    return CACHE_VERSION, file.digest, documents.get_decoding_version(file)


def _load_sketches(file: File, cache: Cache) -> list[np.ndarray]:
    """Return the image and layout sketches of the first page, or `[]` if it is blank or not decodable."""

    def compute_sketches() -> list[np.ndarray]:
        with suppress(InputError), documents.Document(file) as document:
            # Orientation detection would cost five times as much, and may differ between duplicates.
            page = document.render_uncorrected(0).convert("L")
            if (values := image_similarity.compute_sketch(page)) is not None:
                return [values, rescans.compute_layout_sketch(page)]
        return []

    return cache.get_or_compute("pages", compute_digest("sketch", _get_cache_key(file)), compute_sketches)


def _is_same_document(first: File, second: File, quarter_turns: int, allow_transform: bool) -> bool:
    """Compare the first, second and last common pages, since different documents often share a cover."""
    is_match = rescans.is_rescan if allow_transform else image_similarity.is_duplicate
    with suppress(InputError), documents.Document(first) as original, documents.Document(second) as copy:

        def is_same_page(index: int, rotations: Iterable[int]) -> bool:
            reference, candidate = original.render_uncorrected(index), copy.render_uncorrected(index)
            return any(is_match(reference, rotate_image(candidate, 90 * count)) for count in rotations)

        last_index = min(original.page_count, copy.page_count) - 1
        later_indices = {min(1, last_index), last_index} - {0}
        return is_same_page(0, [quarter_turns]) and all(
            is_same_page(index, range(4)) for index in later_indices
        )
    return False
