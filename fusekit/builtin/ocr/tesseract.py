"""The Tesseract OCR engine."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from PIL.Image import Image
from pydantic import AfterValidator, Field, PositiveFloat, ValidationInfo

from fusekit import FusekitError, InputError, OcrEngine, Word, cores

from .languages import (
    DETECTABLE_LANGUAGES,
    NON_LATIN_LANGUAGES,
    SCRIPT_LANGUAGES,
    compute_mean_confidence,
    detect_latin_languages,
    is_gibberish,
)
from .tessdata import build_not_installed_error, find_data_directory, find_data_files, format_install_command
from .tesseract_backends import BackendSettings, PytesseractBackend, TesserocrBackend

AUTO = "auto"
MIN_ORIENTATION_CONFIDENCE = 1.5
"""Below this confidence, Tesseract's script detection reports arbitrary scripts for noise and handwriting."""
CLEAN_PRINT_ORIENTATION_CONFIDENCE = 5.0
MAX_UNGUIDED_ATTEMPTS = 3
MIN_RETRY_CONFIDENCE = 0.75
SUFFICIENT_CONFIDENCE = 0.9
CONFIDENCE_TOLERANCE = 0.02


class WordsWithNote(list[Word]):
    """A page's words, with a `note` that tells the user why they are unreliable."""

    def __init__(self, words: Sequence[Word], note: str) -> None:
        super().__init__(words)
        self.note = note


def _expand_auto(directory: Path) -> str:
    return "|".join(dict.fromkeys(["eng", *find_data_files(directory, DETECTABLE_LANGUAGES)]))


def _pin_languages(languages: str, info: ValidationInfo) -> str:
    """Expand `auto` in the config, so that a saved run ignores language data installed after training."""
    if languages == AUTO:
        with suppress(FusekitError, OSError):  # `check` reports a missing installation, if OCR is needed.
            directory = find_data_directory(info.data.get("tessdata")).expanduser()
            if directory.is_dir():
                return _expand_auto(directory)
    return languages


class Tesseract(OcrEngine):
    """Runs Tesseract's LSTM engine locally, on one page per core.

    Args:
        tessdata: The directory of `.traineddata` files. Defaults to `TESSDATA_PREFIX`, then to the system's.
        languages: Tesseract's language codes, joined by `+`, with the primary language first: `"deu+eng"`. A
            code after `|` is used only for pages detected as that language: `"eng|deu|rus"`. `auto` is
            English, with the installed languages after `|`.
        psm: Tesseract's page segmentation mode: 3 detects columns, 6 assumes one block, 11 finds sparse text.
        timeout: The time limit in seconds for one pass over a page. Exceeding it is an error.
        backend: `tesserocr` runs in this process and is faster; `pytesseract` starts the `tesseract` program
            for each page. `auto` selects `tesserocr` if it is installed.
    """

    cache_version = 1

    def __init__(
        self,
        *,
        tessdata: Path | None = None,
        languages: Annotated[str, AfterValidator(_pin_languages), Field(validate_default=True)] = AUTO,
        psm: Annotated[int, Field(ge=3, le=13)] = 3,
        timeout: PositiveFloat = 120.0,
        backend: Literal["auto", "tesserocr", "pytesseract"] = "auto",
    ) -> None:
        if not re.fullmatch(r"\w[\w/-]*(\+\w[\w/-]*)*(\|\w+)*", languages):
            raise ValueError(f'languages must be codes joined by "+", such as "deu+eng", not "{languages}".')
        self.languages, self.psm, self.timeout = languages, psm, timeout
        self.backend, self.tessdata = backend, tessdata
        self.concurrency = cores()

    @cached_property
    def _directory(self) -> Path:
        return find_data_directory(self.tessdata)

    @cached_property
    def _language_groups(self) -> list[str]:
        return (_expand_auto(self._directory) if self.languages == AUTO else self.languages).split("|")

    @property
    def _primary_codes(self) -> list[str]:
        return self._language_groups[0].split("+")

    @cached_property
    def _optional_files(self) -> dict[str, Path]:
        """The installed data files of the alternative languages and of script detection, by code."""
        return find_data_files(self._directory, [*self._language_groups[1:], "osd"])

    @cached_property
    def _backend(self) -> TesserocrBackend | PytesseractBackend:
        installed = find_data_files(self._directory, self._primary_codes)
        if missing := [code for code in self._primary_codes if code not in installed]:
            raise FusekitError(
                f"Tesseract has no data for {', '.join(missing)} in {self._directory}. "
                f"Install it with: {format_install_command(missing)}"
            )
        settings = BackendSettings(self._directory, self.psm, self.timeout)
        if self.backend != "pytesseract" and find_spec("tesserocr"):
            return TesserocrBackend(settings, self._data_hash)
        if self.backend == "tesserocr":
            raise FusekitError(
                'tesserocr is not installed. Run: pip install tesserocr, or set backend = "auto".'
            )
        if not shutil.which("tesseract"):
            raise build_not_installed_error()
        return PytesseractBackend(settings)

    def check(self) -> None:
        self._backend  # noqa: B018

    def version(self) -> str:
        return f"{self._backend.version()}, data {self._data_hash}"

    @cached_property
    def _data_hash(self) -> str:
        content = b"".join(
            map(Path.read_bytes, find_data_files(self._directory, self._primary_codes).values())
        )
        # The optional files can total hundreds of megabytes, so only their sizes are hashed.
        sizes = [(code, path.stat().st_size) for code, path in self._optional_files.items()]
        return hashlib.sha256(content + repr(sizes).encode()).hexdigest()[:16]

    def read(self, page: Image) -> list[Word]:
        try:
            words = self._recognize_words(page, self._primary_codes)
            if codes := detect_latin_languages(words):
                return self._retry_languages(page, words, codes)
            return self._retry_other_scripts(page, words) if is_gibberish(words) else words
        except TimeoutError:
            raise InputError(f"OCR took over {self.timeout:g} s on a page. Raise ocr.timeout.") from None
        except RuntimeError as error:
            raise InputError(f"Tesseract failed on a page: {error}") from error

    def _recognize_words(self, page: Image, codes: Sequence[str]) -> list[Word]:
        return _parse_tsv(self._backend.recognize_tsv(page, "+".join(codes)), *page.size)

    def _retry_languages(self, page: Image, words: list[Word], codes: Sequence[str]) -> list[Word]:
        """Repeat OCR in the detected languages `codes`, or attach a note if none of them is available."""
        if set(codes) & set(self._primary_codes):
            return words
        if available := [code for code in codes if code in self._optional_files]:
            return self._select_best_result(page, words, available, min_confidence=0)
        code, steps = codes[0], []
        if not find_data_files(self._directory, [code]):
            steps.append(f"install its data ({format_install_command([code])})")
        if code not in self._language_groups and self.languages != AUTO:
            steps.append(
                f'set ocr.languages="{code}+{self._language_groups[0]}" (a trained run needs retraining)'
            )
        return WordsWithNote(
            words,
            f'the language appears to be "{code}", but OCR used ocr.languages="{self._language_groups[0]}", '
            f"so letters are misread. To read it, {' and '.join(steps)}.",
        )

    def _retry_other_scripts(self, page: Image, words: list[Word]) -> list[Word]:
        can_detect = "osd" in self._optional_files
        script, confidence = self._backend.detect_script(page) if can_detect else ("", 0.0)
        if script in SCRIPT_LANGUAGES and confidence >= MIN_ORIENTATION_CONFIDENCE:
            return self._retry_languages(page, words, SCRIPT_LANGUAGES[script])
        # Most remaining pages are poor scans or handwriting, which no other language model improves.
        is_poor_scan = can_detect and confidence < CLEAN_PRINT_ORIENTATION_CONFIDENCE
        candidates = NON_LATIN_LANGUAGES if is_poor_scan else self._language_groups[1:]
        available = [code for code in candidates if code in self._optional_files]
        if len(available) <= MAX_UNGUIDED_ATTEMPTS:
            best_words = self._select_best_result(page, words, available, MIN_RETRY_CONFIDENCE)
            if best_words is not words:
                return best_words
        if is_poor_scan:
            return words
        return WordsWithNote(
            words,
            f'OCR has low confidence with ocr.languages="{self._language_groups[0]}". If the page is in '
            "another language, install its Tesseract data and add its code to ocr.languages.",
        )

    def _select_best_result(
        self, page: Image, words: list[Word], codes: Sequence[str], min_confidence: float
    ) -> list[Word]:
        """Repeat OCR with each of `codes` added. Return the most confident result, or else `words`."""
        # The English model drops diacritics with high confidence, so ties favour `codes`.
        best_confidence = max(min_confidence, compute_mean_confidence(words) - CONFIDENCE_TOLERANCE)
        for code in codes:
            candidate = self._recognize_words(page, [code, *self._primary_codes])
            if (confidence := compute_mean_confidence(candidate)) > best_confidence:
                words, best_confidence = candidate, confidence
                if confidence >= SUFFICIENT_CONFIDENCE:
                    break
        return words


def _parse_tsv(tsv: str, width: int, height: int) -> list[Word]:
    """Parse Tesseract's TSV output. Rows of level 5 are words, and columns 1 to 4 identify their line."""
    words: list[Word] = []
    line_indices: dict[tuple[str, ...], int] = {}
    for row in tsv.split("\n"):
        cells = row.split("\t")
        if cells[0] == "5" and (text := "".join(cells[11].split())):
            left, top, word_width, word_height = map(int, cells[6:10])
            right, bottom = left + word_width, top + word_height
            box = left / width, top / height, min(1, right / width), min(1, bottom / height)
            line = line_indices.setdefault(tuple(cells[1:5]), len(line_indices))
            words.append(Word(text, box, max(0.0, float(cells[10]) / 100), line))
    return words
