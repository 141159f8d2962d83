"""The EasyOCR engine, using local model files."""

import sys
import warnings
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import torch
from PIL.Image import Image
from pydantic import Field

from fusekit import FusekitError, InputError, OcrEngine, Word
from fusekit_easyocr.order import Phrase, order_words


class EasyOcr(OcrEngine):
    """Reads pages with EasyOCR. It never downloads a model.

    Args:
        languages: EasyOCR's language codes, of one script, such as `["de", "en"]`.
        models: The directory of the model files. Defaults to EasyOCR's, usually `~/.EasyOCR/model`.
        gpu: Use a GPU if available.
    """

    def __init__(
        self,
        *,
        languages: Annotated[tuple[str, ...], Field(min_length=1)] = ("en",),
        models: Path | None = None,
        gpu: bool = False,
    ) -> None:
        self.languages, self.models, self.gpu = list(languages), models, gpu

    def version(self) -> str:
        # Each release pins the checksums of its model files, so its version also identifies the weights.
        return version("easyocr")

    def check(self) -> None:
        _ = self.reader

    def read(self, page: Image) -> list[Word]:
        reader = self.reader
        try:
            # EasyOCR consumes torch's RNG, which would make training depend on the OCR cache's contents.
            with torch.random.fork_rng(devices=[]):
                detections = reader.readtext(np.asarray(page.convert("L")))
        except Exception as error:
            raise InputError(f"EasyOCR could not read the page: {error}") from error
        phrases = [
            Phrase(text, *map(float, (*np.min(corners, axis=0), *np.max(corners, axis=0), confidence)))
            for corners, text, confidence in detections
        ]
        return order_words(phrases, page.size, right_to_left=reader.model_lang == "arabic")

    @cached_property
    def reader(self) -> Any:
        """The library's `Reader`, loaded on first use."""
        # EasyOCR requests pinned memory for every phrase, even without a GPU.
        warnings.filterwarnings("ignore", message="'pin_memory' argument is set as true")
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            from easyocr import Reader, config

            if unknown := [code for code in self.languages if code not in config.all_lang_list]:
                known = ", ".join(sorted(config.all_lang_list))
                raise FusekitError(f'ocr.languages: EasyOCR has no language "{unknown[0]}". Known: {known}.')
            directory = self.models or Path(config.MODULE_PATH, "model")
            if not directory.is_dir():
                raise self._build_missing_models_error(f"{directory} is not a directory", directory)
            # Otherwise EasyOCR creates a custom network directory under HOME, and imports from it.
            with TemporaryDirectory() as network_directory:
                try:
                    return Reader(
                        self.languages,
                        gpu=self.gpu,
                        model_storage_directory=str(directory),
                        user_network_directory=network_directory,
                        download_enabled=False,
                        verbose=False,
                    )
                except FileNotFoundError as error:
                    raise self._build_missing_models_error(
                        str(error).removesuffix(" and downloads disabled"), directory
                    ) from None
                except ValueError as error:
                    raise FusekitError(f"ocr.languages: {error}") from None
                finally:
                    if network_directory in sys.path:
                        sys.path.remove(network_directory)

    def _build_missing_models_error(self, problem: str, directory: Path) -> FusekitError:
        download_script = f"import easyocr; easyocr.Reader({self.languages}, model_storage_directory='.')"
        return FusekitError(
            f"ocr.models: {problem}. Set it to the directory of EasyOCR's model files, "
            f'or download them by running this in {directory}: python -c "{download_script}"'
        )
