"""Matches documents with their sidecar text files, in a directory or among uploads."""

import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence


def pair_texts(documents: Sequence[str], texts: Sequence[str]) -> Iterator[tuple[str | None, str | None]]:
    """Yield, per name in `documents`, its match in `texts` and an error message if the match is ambiguous.

    `scan.png.txt` takes precedence over `scan.txt`.
    """
    by_stem = {_get_stem(name): name for name in texts}
    text_counts = Counter(map(_get_stem, texts))
    keys = (key for name in documents for key in {_get_stem(name), _normalize_name(name)})
    document_counts = Counter(keys if texts else ())
    for name in documents:
        key = _normalize_name(name) if _normalize_name(name) in by_stem else _get_stem(name)
        text = by_stem.get(key)
        if text and document_counts[key] > 1:
            message = f"{text} could be the text of {document_counts[key]} documents of that name."
            yield text, f"{message} Name it after its document, as in {name}.txt."
        elif text_counts[key] > 1:
            yield text, f"{text_counts[key]} files could be its text. Keep only one {text}."
        else:
            yield text, None


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _get_stem(name: str) -> str:
    return _normalize_name(name.rpartition(".")[0] or name)
