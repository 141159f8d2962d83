"""Document embeddings from the fusion's output."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fusekit.core.records import Record
from fusekit.core.storage.atomic import write_atomically
from fusekit.core.storage.permissions import SourcePaths
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import NO_INPUT_REASON
from fusekit.inference.predictor import Predictor

ROW_GROUP_SIZE = 4096


class Embedding(NamedTuple):
    """The fusion's output for one document, averaged over its pages, or `None` and an `error` message."""

    path: str
    embedding: np.ndarray | None
    error: str | None = None


def embed_records(predictor: Predictor, records: Sequence[Record]) -> Iterator[Embedding]:
    """Embed `records` in order. Early exit is disabled, so that all embeddings are comparable."""

    def embed_batch(documents: list[EncodedDocument]) -> Iterator[Embedding]:
        for document, scores in zip(documents, predictor.score_documents(documents), strict=True):
            if scores and scores.branch_subset:
                yield Embedding(document.record.id, scores.embedding)
            else:
                yield Embedding(document.record.id, None, document.error or NO_INPUT_REASON)

    return predictor.map_batches(records, embed_batch)


def write_parquet(embeddings: Iterable[Embedding], path: Path, sources: SourcePaths = ()) -> list[Embedding]:
    """Atomically write the successful `embeddings` to `path`, and return the failed ones."""
    import pyarrow as pa
    from pyarrow import parquet

    schema = pa.schema({"path": pa.string(), "embedding": pa.list_(pa.float32())})
    failures = []
    with (
        write_atomically(path, sources=sources) as staging_path,
        parquet.ParquetWriter(staging_path, schema) as writer,
    ):
        for batch in batched(embeddings, ROW_GROUP_SIZE):
            failures += [row for row in batch if row.error]
            rows = [row for row in batch if not row.error]
            paths = [os.fsencode(row.path).decode(errors="backslashreplace") for row in rows]
            writer.write_table(pa.table([paths, [row.embedding for row in rows]], schema=schema))
    return failures
