"""Runs the real library with synthetic weights that detect dark pixels and always recognize "x"."""

import hashlib
import sys
import warnings

import pytest
import torch
from PIL import Image, ImageDraw

import fusekit
from fusekit.testing import check_ocr

config = pytest.importorskip("easyocr.config")
DETECTOR, RECOGNISER = config.detection_models["craft"], config.recognition_models["gen2"]["english_g2"]
BARS = [(10, 12, 50, 22), (110, 10, 150, 20), (10, 60, 70, 70)]


def build_dark_pixel_detector():
    from easyocr.craft import CRAFT

    with warnings.catch_warnings(action="ignore"):
        network = CRAFT().requires_grad_(False)
    for parameter in network.parameters():
        if parameter.ndim == 4:
            parameter.zero_()
    # Channel 0 carries the darkness along the network's shortest path, into both outputs.
    path = [*network.basenet.slice1, *network.upconv4.conv, *network.conv_cls]
    convolutions = [layer for layer in path if isinstance(layer, torch.nn.Conv2d)]
    for layer in convolutions:
        middle = layer.kernel_size[0] // 2
        source = 64 if layer is network.upconv4.conv[0] else 0
        layer.weight[:2, source, middle, middle] = -1 if layer is convolutions[0] else 1
        layer.bias.zero_()
    return network


def build_constant_recognizer():
    from easyocr.model.vgg_model import Model

    network = Model(1, 256, 256, len(RECOGNISER["characters"]) + 1).requires_grad_(False)
    network.Prediction.bias[RECOGNISER["characters"].index("x") + 1] = 20
    return network


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    with pytest.MonkeyPatch.context() as patch:
        for entry, network in (
            (DETECTOR, build_dark_pixel_detector()),
            (RECOGNISER, build_constant_recognizer()),
        ):
            path = directory / entry["filename"]
            torch.save({f"module.{name}": value for name, value in network.state_dict().items()}, path)
            patch.setitem(entry, "md5sum", hashlib.md5(path.read_bytes()).hexdigest())
        yield directory


@pytest.fixture(autouse=True)
def forbid_download(monkeypatch):
    monkeypatch.setattr("easyocr.easyocr.download_and_unzip", lambda *_: pytest.fail("it tried to download"))


def draw_page(mode="L"):
    image = Image.new(mode, (160, 96), "white")
    for bar in BARS:
        ImageDraw.Draw(image).rectangle(bar, "black")
    return image


def test_passes_contract_check(models):
    check_ocr("easyocr", [draw_page("RGB"), Image.new("L", (32, 32), "white")], models=models)


def test_read_returns_words_in_order_without_side_effects(models, recwarn):
    generator, paths = torch.get_rng_state(), list(sys.path)
    words = fusekit.create("ocr", "easyocr", models=models).read(draw_page())
    assert [(word.text, word.line) for word in words] == [("x", 0), ("x", 0), ("x", 1)]
    for word, bar in zip(words, BARS, strict=True):
        assert [
            fraction * size for fraction, size in zip(word.box, (160, 96) * 2, strict=True)
        ] == pytest.approx(bar, abs=9)
    assert torch.equal(generator, torch.get_rng_state())
    assert sys.path == paths
    assert not recwarn.list


def test_missing_models_error_includes_download_command(tmp_path):
    with pytest.raises(fusekit.FusekitError, match=r"craft_mlt_25k\.pth.*python -c"):
        fusekit.create("ocr", "easyocr", models=tmp_path).check()
    with pytest.raises(fusekit.FusekitError, match="typo is not a directory"):
        fusekit.create("ocr", "easyocr", models=tmp_path / "typo").read(draw_page())
    assert not list(tmp_path.iterdir())


def test_corrupt_model_is_rejected_and_unmodified(tmp_path):
    corrupt_path = tmp_path / DETECTOR["filename"]
    corrupt_path.write_bytes(b"half a download")
    with pytest.raises(fusekit.FusekitError, match="MD5 mismatch"):
        fusekit.create("ocr", "easyocr", models=tmp_path).check()
    assert corrupt_path.read_bytes() == b"half a download"


@pytest.mark.parametrize(
    ("languages", "message"), [(["eng"], 'no language "eng"'), (["ja", "de"], "only compatible")]
)
def test_invalid_languages_raise_error(models, languages, message):
    with pytest.raises(fusekit.FusekitError, match=message):
        fusekit.create("ocr", "easyocr", models=models, languages=languages).check()
