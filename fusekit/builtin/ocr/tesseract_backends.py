"""The tesserocr and pytesseract backends. On failure, both raise `TimeoutError` or `RuntimeError`."""

import os
import shlex
import time
from collections import ChainMap, defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from PIL.Image import Image

from fusekit import FusekitError

# Tesseract retries a line below this confidence with inverted colours. The default, 0.7, retries many lines
# of a poor scan in vain; 0.4 starts to miss white text.
INVERT_THRESHOLD = "0.55"
VARIABLES = {"debug_file": os.devnull, "invert_threshold": INVERT_THRESHOLD}
OSD = "osd"
MIN_OSD_CHARACTERS = "20"


class BackendSettings(NamedTuple):
    data_directory: Path
    psm: int
    timeout: float


# Idle API objects by settings, language data hash and languages. They are slow to initialize, so they are
# reused across threads and engine instances.
_idle_apis: dict[tuple[BackendSettings, str, str], deque[Any]] = defaultdict(deque)


def _get_dpi(page: Image) -> int:
    """Return the resolution of `page`, or 0 to let Tesseract estimate it from the character size."""
    return round(page.info.get("dpi", (0, 0))[0])


class TesserocrBackend:
    """Calls tesserocr, which loads the language data once instead of once per page."""

    def __init__(self, settings: BackendSettings, data_hash: str) -> None:
        import tesserocr

        tesserocr.set_leptonica_log_level(tesserocr.LeptLogLevel.NONE)
        self._tesserocr = tesserocr
        self._settings = settings
        self._data_hash = data_hash

    def version(self) -> str:
        return f"tesserocr, {self._tesserocr.tesseract_version().splitlines()[0]}"

    def _create_api(self, languages: str) -> Any:
        data_directory, psm, _ = self._settings
        oem, variables = self._tesserocr.OEM.LSTM_ONLY, VARIABLES
        if languages == OSD:
            psm, oem = self._tesserocr.PSM.OSD_ONLY, self._tesserocr.OEM.TESSERACT_ONLY
            variables = VARIABLES | {"min_characters_to_try": MIN_OSD_CHARACTERS}
        try:
            api = self._tesserocr.PyTessBaseAPI(
                str(data_directory), languages, psm, oem=oem, variables=variables
            )
            if set(api.GetLoadedLanguages()) >= set(languages.split("+")):
                return api
        except RuntimeError:
            pass
        raise FusekitError(f"Tesseract cannot load {languages} from {data_directory}. Reinstall that data.")

    @contextmanager
    def _acquire_api(self, page: Image, languages: str) -> Iterator[Any]:
        idle_apis = _idle_apis[self._settings, self._data_hash, languages]
        try:
            api = idle_apis.pop()
        except IndexError:
            api = self._create_api(languages)
        try:
            channel_count = len(page.getbands())
            api.SetImageBytes(page.tobytes(), *page.size, channel_count, channel_count * page.width)
            api.SetVariable("user_defined_dpi", str(_get_dpi(page)))
            yield api
        finally:
            api.Clear()
            idle_apis.append(api)

    def recognize_tsv(self, page: Image, languages: str) -> str:
        with self._acquire_api(page, languages) as api:
            timeout, start = self._settings.timeout, time.monotonic()
            if api.Recognize(min(max(1, round(timeout * 1000)), 2**31 - 1)):
                return str(api.GetTSVText(0))
            raise TimeoutError if time.monotonic() - start > 0.9 * timeout else RuntimeError("no result")

    def detect_script(self, page: Image) -> tuple[str, float]:
        """Return the script name and the orientation confidence, or `("", 0)` unless `page` is upright."""
        with self._acquire_api(page, OSD) as api:
            result = api.DetectOrientationScript()
        is_upright = result and result["orient_deg"] == 0
        return (result["script_name"], result["orient_conf"]) if is_upright else ("", 0.0)


class PytesseractBackend:
    """Calls pytesseract, which requires only the `tesseract` program."""

    def __init__(self, settings: BackendSettings) -> None:
        from pytesseract import pytesseract

        # Tesseract's OpenMP threads contend with one another. In `os.environ` the limit would also restrict
        # torch to one thread, so it is set only for pytesseract's subprocesses.
        pytesseract.environ = ChainMap({"OMP_THREAD_LIMIT": "1"}, os.environ)
        if os.name == "nt":  # On Windows, pytesseract cannot pass an option that contains a space.
            pytesseract.environ["TESSDATA_PREFIX"] = str(settings.data_directory)
        self._pytesseract = pytesseract
        self._settings = settings

    def version(self) -> str:
        return f"pytesseract, tesseract {self._pytesseract.get_tesseract_version()}"

    def recognize_tsv(self, page: Image, languages: str) -> str:
        options = f"--oem 1 --psm {self._settings.psm} -c invert_threshold={INVERT_THRESHOLD}"
        return str(self._run_program(self._pytesseract.image_to_data, page, languages, options))

    def detect_script(self, page: Image) -> tuple[str, float]:
        """Return the script name and the orientation confidence, or `("", 0)` unless `page` is upright."""
        options = f"-c min_characters_to_try={MIN_OSD_CHARACTERS}"
        try:
            result = self._run_program(self._pytesseract.image_to_osd, page, OSD, options, output_type="dict")
        except self._pytesseract.TesseractError:  # The page has too few characters.
            return "", 0.0
        return (result["script"], result["orientation_conf"]) if result["orientation"] == 0 else ("", 0.0)

    def _run_program(
        self, function: Callable[..., Any], page: Image, languages: str, options: str, **arguments: str
    ) -> Any:
        data_directory, _, timeout = self._settings
        data_option = "" if os.name == "nt" else f"--tessdata-dir {shlex.quote(str(data_directory))}"
        options = f"{data_option} {options} -c user_defined_dpi={_get_dpi(page)}"
        page = page.copy()
        page.format = "PPM"  # The page is passed in a temporary file, so skip compression.
        try:
            return function(page, languages, options, timeout=timeout, **arguments)
        except RuntimeError as error:
            raise (TimeoutError if "timeout" in str(error) else error) from None
