"""Parsers of word vector file formats. Each raises `ValueError` for an invalid file."""

import gzip
import io
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from fusekit.builtin.vectors.table import NO_SUBWORDS, Subwords

BLOCK_ROWS = 8192
MAX_DIM = 2**14
MAX_LINE_BYTES = 2**20
FASTTEXT_MAGIC = struct.pack("<i", 793712314)
# Magic, version, dim, six training settings, model, buckets, n-gram lengths, two more settings; then the
# dictionary's entries, words, labels, tokens and pruned n-grams.
FASTTEXT_HEADER = struct.Struct("<4x2i24x4i12x2i12xq")
FASTTEXT_ENTRY_METADATA_BYTES = 9  # a count and a type
SUPERVISED_MODEL_TYPE = 3


class VectorFile(NamedTuple):
    """A file's words, and its matrix in [rows, dim] blocks: one row per word, then one per subword bucket.

    `words` is complete only after `blocks` has been consumed.
    """

    words: list[bytes]
    subwords: Subwords
    dim: int
    blocks: Iterable[np.ndarray]


@contextmanager
def read_vectors(path: Path) -> Iterator[VectorFile]:
    """Open `path` as a fastText model, or as a text or binary word list, optionally gzipped."""
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rb") as raw:
        stream = cast(io.BufferedReader, raw)
        if stream.peek(4).startswith(FASTTEXT_MAGIC):
            yield _read_fasttext_model(stream)
        else:
            yield _read_word_list(stream)


def _read_fasttext_model(stream: io.BufferedReader) -> VectorFile:
    # gensim's reader holds two copies of the matrix, which is 10 GB for the Common Crawl vectors.
    header = FASTTEXT_HEADER.unpack(_read_exactly(stream, FASTTEXT_HEADER.size))
    version, dim, model, bucket_count, min_length, max_length, entry_count, word_count, pruned_count = header
    words = []
    for _ in range(entry_count):
        words.append(_read_until(stream, b"\0"))
        _read_exactly(stream, FASTTEXT_ENTRY_METADATA_BYTES)
    if pruned_count >= 0 or _read_exactly(stream, 1) != b"\0":
        raise ValueError("it is a quantised model (.ftz), and only a full one (.bin) holds the vectors")
    shape = struct.unpack("<2q", _read_exactly(stream, 16))
    if shape != (word_count + bucket_count, dim) or not 0 < dim <= MAX_DIM:
        raise ValueError("its matrix does not match its header")
    if not max_length or (version < 12 and model == SUPERVISED_MODEL_TYPE):
        bucket_count = 0

    def read_blocks() -> Iterator[np.ndarray]:
        for remaining in range(word_count + bucket_count, 0, -BLOCK_ROWS):
            block = _read_exactly(stream, min(remaining, BLOCK_ROWS) * dim * 4)
            yield np.frombuffer(block, "<f4").reshape(-1, dim)

    subwords = Subwords(bucket_count, max(min_length, 1), max_length)
    return VectorFile(words[:word_count], subwords, dim, read_blocks())


def _read_until(stream: io.BufferedReader, terminator: bytes) -> bytes:
    word = bytearray()
    while (byte := _read_exactly(stream, 1)) != terminator:
        word += byte
    return bytes(word)


def _read_exactly(stream: io.BufferedReader, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ValueError("it is truncated")
    return data


def _read_word_list(stream: io.BufferedReader) -> VectorFile:
    first_line = stream.readline(MAX_LINE_BYTES).removeprefix(b"\xef\xbb\xbf")
    first_fields = first_line.split()
    has_header = len(first_fields) == 2 and all(field.isdigit() for field in first_fields)
    dim = int(first_fields[1]) if has_header else len(first_fields) - 1
    if not 0 < dim <= MAX_DIM or not (has_header or _are_numbers(first_fields[1:])):
        raise ValueError("its first line is neither two counts nor a word and its numbers")
    start = stream.tell()
    second_line = stream.readline(MAX_LINE_BYTES)
    stream.seek(start)
    is_text = second_line.count(b" ") >= dim and _are_numbers(second_line.split()[1:][-2:])
    if has_header and not is_text:
        entries = (_read_binary_entry(stream, dim) for _ in range(int(first_fields[0])))
    else:
        lines = chain([] if has_header else [first_line], iter(lambda: stream.readline(MAX_LINE_BYTES), b""))
        entries = (_parse_text_entry(line, dim) for line in lines if line.strip())
    words: list[bytes] = []

    def read_blocks() -> Iterator[np.ndarray]:
        for block in batched(entries, BLOCK_ROWS):
            words.extend(word for word, _ in block)
            yield np.stack([vector for _, vector in block])
        if has_header and len(words) != (word_count := int(first_fields[0])):
            raise ValueError(f"it holds {len(words):,} words but its header announces {word_count:,}")

    return VectorFile(words, NO_SUBWORDS, dim, read_blocks())


def _read_binary_entry(stream: io.BufferedReader, dim: int) -> tuple[bytes, np.ndarray]:
    return _read_until(stream, b" ").lstrip(b"\n"), np.frombuffer(_read_exactly(stream, dim * 4), "<f4")


def _parse_text_entry(line: bytes, dim: int) -> tuple[bytes, np.ndarray]:
    word, *numbers = line.rstrip().split(b" ")
    with suppress(ValueError):
        if len(numbers) == dim:
            return word, np.array(numbers, np.float32)
    start = line[:30].decode(errors="replace")
    raise ValueError(f"the line that starts {start!r} is not a word and {dim} space-separated numbers")


def _are_numbers(fields: list[bytes]) -> bool:
    try:
        return bool([float(field) for field in fields])
    except ValueError:
        return False
