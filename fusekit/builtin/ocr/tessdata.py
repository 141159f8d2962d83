"""Discovery of Tesseract's language data, and the commands that install it."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from fusekit import FusekitError

DEFAULT_DIRECTORIES = (
    f"{sys.prefix}/share/tessdata",
    "/usr/share/tesseract-ocr/5/tessdata",
    "/usr/share/tesseract-ocr/4.00/tessdata",
    "/usr/share/tesseract/tessdata",
    "/usr/share/tessdata",
    "/usr/local/share/tessdata",
    "/opt/homebrew/share/tessdata",
    "C:/Program Files/Tesseract-OCR/tessdata",
)


def find_data_directory(tessdata: Path | None) -> Path:
    """Return `tessdata`, `TESSDATA_PREFIX` or the system's data directory, which tesserocr cannot find."""
    if configured := tessdata or os.environ.get("TESSDATA_PREFIX"):
        return Path(configured)
    return _find_system_directory(shutil.which("tesseract"))


@cache
def _find_system_directory(program: str | None) -> Path:
    directories = [Path(directory) for directory in DEFAULT_DIRECTORIES]
    if program:
        process = subprocess.run([program, "--list-langs"], capture_output=True, text=True, check=False)
        if match := re.search(r'"(.+)"', process.stdout):
            return Path(match[1])
        # Tesseract 4 does not print the directory.
        prefix = Path(program).resolve().parent.parent
        directories[:0] = [*prefix.glob("share/tesseract-ocr/4*/tessdata"), prefix / "share/tessdata"]
    for directory in directories:
        if any(directory.glob("*.traineddata")):
            return directory
    raise build_not_installed_error()


def find_data_files(directory: Path, codes: Iterable[str]) -> dict[str, Path]:
    """Map each of `codes` that is installed in `directory` to its `.traineddata` file."""
    return {code: path for code in codes if (path := directory / f"{code}.traineddata").is_file()}


def format_install_command(codes: Iterable[str]) -> str:
    packages = " ".join(f"tesseract-ocr-{re.sub('[_/]', '-', code.lower())}" for code in codes)
    return _select_command(packages, "tesseract-lang")


def build_not_installed_error() -> FusekitError:
    command = _select_command("tesseract-ocr", "tesseract")
    return FusekitError(f"Tesseract is not installed. Install it with: {command}")


def _select_command(debian: str, homebrew: str) -> str:
    commands = {"darwin": f"brew install {homebrew}", "win32": "winget install UB-Mannheim.TesseractOCR"}
    return commands.get(sys.platform, f"sudo apt-get install {debian}")
