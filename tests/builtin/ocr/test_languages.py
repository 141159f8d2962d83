import tomllib

import pytest
from PIL import Image, ImageDraw, ImageFont

import fusekit
from fusekit.builtin.ocr.tessdata import find_data_directory

GERMAN = "Wir bestätigen die Rückgabe der Bücher für März.\nSchöne Grüße aus der Königstraße"
RUSSIAN = (
    "Уважаемые соседи, завтра утром\nначнётся ремонт крыши нашего дома.\n"
    "Просим заранее убрать машины\nподальше от главного подъезда."
)
ENGLISH = "Thank you for the skiing trip to Hawaii.\nLos Angeles and Las Vegas were next."


def save_page(path, text):
    try:
        font = ImageFont.truetype("DejaVuSans.ttf", 28)
    except OSError:
        pytest.skip("needs the DejaVu fonts")
    page = Image.new("L", (820, 260), 255)
    ImageDraw.Draw(page).multiline_text((30, 30), text, font=font, spacing=18)
    path.parent.mkdir(parents=True, exist_ok=True)
    page.save(path)
    return path


@pytest.fixture
def install_languages(tmp_path, monkeypatch):
    """Simulate a machine that has only the given language data."""
    system_directory = find_data_directory(None)

    def install(*codes):
        directory = tmp_path / "-".join(codes)
        directory.mkdir(exist_ok=True)
        for name in ("configs", *(f"{code}.traineddata" for code in codes)):
            if not (system_directory / name).exists():
                pytest.skip(f"needs Tesseract's {name}")
            if not (directory / name).exists():
                (directory / name).symlink_to(system_directory / name)
        monkeypatch.setenv("TESSDATA_PREFIX", str(directory))

    return install


def read_text(path, **options):
    [page] = fusekit.read(path, **options)
    return page["text"]


@pytest.mark.parametrize("text", [GERMAN, ENGLISH], ids=["German", "English"])
def test_installed_language_is_detected_by_default(tmp_path, capsys, install_languages, text):
    install_languages("eng", "deu")
    assert read_text(save_page(tmp_path / "page.png", text)) == text
    assert capsys.readouterr().err == ""


def test_explicit_language_is_not_overridden(tmp_path, capsys, install_languages):
    install_languages("eng", "deu")
    assert "ü" not in read_text(save_page(tmp_path / "page.png", GERMAN), overrides={"ocr.languages": "eng"})
    assert 'ocr.languages="deu+eng"' in capsys.readouterr().err


@pytest.mark.parametrize("backend", ["tesserocr", "pytesseract"])
def test_missing_script_is_reported_once(tmp_path, capsys, install_languages, backend):
    pytest.importorskip(backend)
    install_languages("eng", "osd")
    paths = [save_page(tmp_path / f"{index}.png", RUSSIAN) for index in range(2)]
    list(fusekit.read(paths, overrides={"ocr.backend": backend}))
    [note] = capsys.readouterr().err.splitlines()
    assert 'ocr.languages="rus+eng"' in note
    assert ".png, page 1" in note


def test_gibberish_is_reported_without_script_detection_data(tmp_path, capsys, install_languages):
    install_languages("eng")
    read_text(save_page(tmp_path / "page.png", RUSSIAN))
    assert "ocr.languages" in capsys.readouterr().err


def test_installed_script_is_detected_by_default(tmp_path, install_languages):
    install_languages("eng", "osd", "rus")
    assert "ремонт крыши" in read_text(save_page(tmp_path / "page.png", RUSSIAN))


def test_run_pins_its_languages_and_reports_missing_ones(tmp_path, capsys, install_languages):
    for index in range(4):
        for label, text in (("german", GERMAN), ("english", ENGLISH)):
            path = save_page(
                tmp_path / "data" / label / f"{index}.png", f"{index}{index}7 {label}\n" * index + text
            )
            path.with_suffix(".txt").write_text(f"{label} {'abcd'[index] * 9} {text.split()[index]}")
    (tmp_path / "data/german/0.txt").unlink()
    page = tmp_path / "data/german/0.png"

    def train_run(name):
        overrides = {"branches.image.enabled": False}
        fusekit.train("fast", data=tmp_path / "data", out=tmp_path / name, overrides=overrides)
        return tomllib.loads((tmp_path / name / "config.toml").read_text())["ocr"]["languages"]

    install_languages("eng")
    assert train_run("english_run") == "eng"
    assert "ocr.languages" in capsys.readouterr().err
    fusekit.load(tmp_path / "english_run").predict(page)  # The words now come from the cache.
    assert "ocr.languages" in capsys.readouterr().err

    install_languages("eng", "deu")
    assert "ü" not in read_text(page, config=tmp_path / "english_run")
    assert train_run("bilingual_run") == "eng|deu"
    assert read_text(page, config=tmp_path / "bilingual_run") == GERMAN
    capsys.readouterr()

    install_languages("eng")
    assert "ü" not in read_text(page, config=tmp_path / "bilingual_run")
    assert "install its data" in capsys.readouterr().err
