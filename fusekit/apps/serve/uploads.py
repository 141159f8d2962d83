"""Parses a multipart request body into in-memory records, with a size limit."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping, Sequence
from dataclasses import replace

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from fusekit.core.records import Dataset, File, Record, TextFile
from fusekit.data.reader import IMAGE, TEXT
from fusekit.data.sidecars import pair_texts
from fusekit.inference.classifier import Classifier

READ_TIMEOUT_SECONDS = 20
USAGE_HINT = 'Upload each file as a multipart/form-data part named "file", as `curl -F file=@scan.png` does.'

Upload = tuple[str, bytes]
Cells = Mapping[str, File | str | None]
Columns = Mapping[str, bool]
"""Maps a column name to whether its values are files."""


def get_input_columns(classifier: Classifier) -> Columns:
    """Return the table columns that `classifier` reads besides the document."""
    input_specs = classifier.predictor.reader.input_specs
    file_columns = {name for spec in input_specs if spec.takes in (IMAGE, "file") for name in spec.inputs}
    return {name: name in file_columns for name in classifier.run.manifest.columns if name != IMAGE}


async def read_uploads(request: Request, max_bytes: int, columns: Columns) -> tuple[list[Upload], Cells]:
    """Return the (name, content) pairs of the uploaded files, and the values sent for `columns`."""
    usage_hint = USAGE_HINT + (
        f" Send {', '.join(columns)} once each, as parts of those names." if columns else ""
    )
    size_error = f"The request body exceeds the limit of {max_bytes:,} bytes. Upload fewer files per request."
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, size_error)
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise HTTPException(415, usage_hint)

    async def iter_body() -> AsyncGenerator[bytes]:
        chunks, size = request.stream(), 0
        while chunk := await asyncio.wait_for(anext(chunks, b""), READ_TIMEOUT_SECONDS):
            if (size := size + len(chunk)) > max_bytes:
                raise HTTPException(413, size_error)
            yield chunk

    parser = MultiPartParser(request.headers, iter_body(), max_part_size=max_bytes)
    parser.spool_max_size = max_bytes  # Uploads are never spooled to disk.
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"{error.message} {usage_hint}") from None
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The upload timed out or was interrupted. Send it again.") from None
    try:
        uploads, cells = [], {}
        for name, part in form.multi_items():
            if name == "file" and isinstance(part, UploadFile):
                uploads.append((part.filename or "", part.file.read()))
            elif name in columns and name not in cells:
                cells[name] = _read_cell(part, columns[name])
            else:
                raise HTTPException(400, usage_hint)
        if not uploads and not cells:
            raise HTTPException(400, usage_hint)
        return uploads, cells
    finally:
        await form.close()


def _read_cell(part: UploadFile | str, is_file: bool) -> File | str | None:
    if isinstance(part, str):
        return part.strip() or None
    return File(part.file.read(), name=part.filename or "") if is_file else TextFile(part.file.read())


def build_dataset(
    uploads: Sequence[Upload], cells: Cells | None = None, columns: Iterable[str] = ()
) -> Dataset:
    """Build a record per document or, with `cells`, one table row. Missing `columns` set its `error`."""
    records = _build_document_records(uploads)
    if cells:
        if len(records) > 1:
            raise HTTPException(
                400, f"{', '.join(cells)}: columns apply to a single document. Send one document per request."
            )
        [row] = records or [Record("row", {})]
        # An empty `text` field must not override the sidecar text.
        nonempty_cells = {name: cell for name, cell in cells.items() if cell is not None}
        records = [replace(row, inputs={IMAGE: None, **cells, **row.inputs, **nonempty_cells})]
    required_columns = [
        name for name in columns if name != TEXT
    ]  # `text` is optional, because OCR can supply it.
    for index, record in enumerate(records):
        if not record.error and (missing := [name for name in required_columns if name not in record.inputs]):
            hint = "Send each as a part of that name, empty where it is unknown."
            records[index] = replace(record, error=f"the model also takes {', '.join(missing)}. {hint}")
    return Dataset(records, {})


def _build_document_records(uploads: Sequence[Upload]) -> list[Record]:
    """Build a record per upload, pairing `.txt` sidecars with their scans as in a directory."""
    texts = {name: content for name, content in uploads if name.lower().endswith(".txt")}
    names = [name for name, _ in uploads]
    scans = [name for name in names if name not in texts]
    pairs = list(pair_texts(scans, [name for name in names if name in texts]))
    paired_texts, pair_iterator = {text for text, _ in pairs}, iter(pairs)
    records = []
    for name, content in uploads:
        if name not in texts:
            text, error = next(pair_iterator)
            text_input = {"text": TextFile(texts[text])} if text else {}
            records.append(Record(name, {"image": File(content, name=name), **text_input}, error=error))
        elif name not in paired_texts:
            records.append(Record(name, {"text": TextFile(content)}))
    return records
