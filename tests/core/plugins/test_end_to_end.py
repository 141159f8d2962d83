"""Train, save, load and predict with third-party components."""

import io
import json
import shutil
import threading
import traceback
import wave
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from PIL import Image

import fusekit
from fusekit import testing
from fusekit.core.registry import get_plugin_registry

FUSIONS = [item.entry.name for item in get_plugin_registry().list_registrations("fusions")]
COMPONENTS = {
    "encoders": {
        "ink": "PixelEncoder",
        "letters": "LetterEncoder",
        "boxes": "BoxEncoder",
        "sound": "AudioEncoder",
    },
    "fusions": {"auxiliary": "AuxiliaryLossFusion"},
    "ocr": {"locator": "BoundingBoxEngine", "service": "RemoteEngine"},
}
IMAGE = {"input": "image", "encoder": {"kind": "ink"}}
TEXT = {"input": "text", "encoder": {"kind": "letters", "width": 5}}
BRANCHES = {
    "one": {"image": IMAGE},
    "two": {"image": IMAGE, "text": TEXT},
    "four": {
        "base": IMAGE | {"frozen": True, "adapter": {"kind": "normalize"}},
        "side": IMAGE | {"adapter": {"kind": "mlp", "hidden": 8}},
        "text": TEXT,
        "values": TEXT | {"frozen": True, "adapter": {"kind": "linear", "width": 3}},
    },
}
API_KEY = "open-sesame-4711"


@pytest.fixture(autouse=True)
def acme_plugin(install_plugin):
    entries = [
        f"Entry('{registry}', '{name}', 'tests.core.plugins.components:{class_name}')"
        for registry, classes in COMPONENTS.items()
        for name, class_name in classes.items()
    ]
    return install_plugin("acme-kit", ", ".join(entries))


def write_pages(directory, texts):
    """Write distinct pages with a noise patch at the top (class `high`) or the bottom (class `low`)."""
    rng = np.random.default_rng(0)
    for label, top, letter in ("high", 4, "a"), ("low", 68, "b"):
        (directory / label).mkdir(parents=True)
        for index in range(10):
            pixels = np.full((128, 128), 255, np.uint8)
            pixels[top : top + 56, 8:120] = np.kron(rng.integers(2, size=(7, 14)), np.full((8, 8), 255))
            Image.fromarray(pixels).save(directory / label / f"{index}.png")
            if texts:
                (directory / label / f"{index}.txt").write_text(f"{letter * 3} {rng.integers(10**9)}")
    return directory


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("pages"), texts=True)


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    return write_pages(tmp_path_factory.mktemp("scans"), texts=False)


@pytest.fixture
def train(tmp_path):
    def train(data, branches, allow_remote=False, **tables):
        settings = {"optimizer": "adamw", "lr": 0.05, "epochs": 6, "batch_size": 4, "precision": "float32"}
        config = {"branches": branches, "train": settings | {"ocr_sample": 0}, **tables}
        return fusekit.train(config, data=data, out=tmp_path / "run", allow_remote=allow_remote)

    return train


def predict_labels(classifier, data):
    return [answer.guess for answer in classifier.predict(data)]


@pytest.mark.parametrize("branches", BRANCHES)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_every_fusion_trains_and_predicts_identically_after_reload(train, pages, cache_dir, fusion, branches):
    trained = train(pages, BRANCHES[branches], fusion={"kind": fusion})
    before = trained.predict(pages)
    shutil.rmtree(cache_dir)
    after = fusekit.load(trained.run.directory).predict(pages)
    assert [answer.guess for answer in after] == ["high"] * 10 + ["low"] * 10
    for first, second in zip(before, after, strict=True):
        assert first.probabilities == pytest.approx(second.probabilities, abs=1e-6)


def test_encoder_trains_on_word_boxes_only(train, scans):
    testing.check_encoder("boxes")
    run = train(
        scans, {"layout": {"input": "words", "encoder": {"kind": "boxes"}}}, ocr={"kind": "locator"}
    ).run
    assert predict_labels(fusekit.load(run.directory), scans) == ["high"] * 10 + ["low"] * 10


def test_auxiliary_fusion_loss_is_optimized(train, pages):
    testing.check_fusion("auxiliary")
    run = train(pages, BRANCHES["two"], fusion={"kind": "auxiliary"}).run
    assert fusekit.load(run.directory, engine="torch").predictor.model.top.fusion.point.item() > 0.1


def test_wav_files_in_table_reach_encoder(train, tmp_path):
    rows = [(f"{index}.wav", "hum" if index < 10 else "beep") for index in range(20)]
    for index, (name, label) in enumerate(rows):
        pitch = (0.2 if label == "hum" else 2) + index / 100
        with wave.open(str(tmp_path / name), "wb") as sound:
            sound.setparams((1, 2, 8000, 0, "NONE", ""))
            sound.writeframes((9000 * np.sin(pitch * np.arange(256))).astype(np.int16).tobytes())
    table = tmp_path / "sounds.csv"
    table.write_text("\n".join(map(",".join, [("sound", "label"), *rows])))
    testing.check_encoder("sound", [(tmp_path / name).read_bytes() for name, _ in rows[9:11]])
    run = train(table, {"sound": {"input": "sound", "encoder": {"kind": "sound"}}}).run
    assert predict_labels(fusekit.load(run.directory), table) == [label for _, label in rows]


def test_loading_run_with_missing_plugin_names_package(train, pages, acme_plugin):
    run = train(pages, BRANCHES["one"]).run
    shutil.rmtree(acme_plugin)
    get_plugin_registry.cache_clear()
    with pytest.raises(fusekit.FusekitError, match=r'"ink".*Install acme-kit'):
        fusekit.load(run.directory)


def test_training_hook_receives_start_epoch_and_end_events(train, pages):
    events = []

    class Listener:
        @fusekit.hookimpl
        def fusekit_training_event(self, event, values):
            events.append(event)

    fusekit.register_hooks(Listener())
    run = train(pages, BRANCHES["one"]).run
    assert events == ["start", *["epoch"] * len(run.history), "end"]


class OcrRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        page = np.asarray(Image.open(io.BytesIO(self.rfile.read(int(self.headers["Content-Length"])))))
        self.server.pages += 1
        self.send_response(200 if self.path.endswith(self.server.key) else 403)
        self.end_headers()
        self.wfile.write(json.dumps(["aaa" if page[: len(page) // 2].min() < 128 else "bbb"]).encode())

    def log_message(self, *_): ...


@pytest.fixture
def service(monkeypatch):
    """Start a mock OCR service on loopback that counts the pages it receives."""
    monkeypatch.setenv("FUSEKIT_SERVICE_API_KEY", API_KEY)
    with HTTPServer(("127.0.0.1", 0), OcrRequestHandler) as server:
        server.pages, server.key, server.table = (
            0,
            API_KEY,
            {"kind": "service", "port": server.server_port},
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_remote_engine_sends_no_page_without_allow_remote(train, scans, service, cache_dir):
    with pytest.raises(fusekit.FusekitError, match="allow_remote"):
        train(scans, {"text": TEXT}, ocr=service.table)
    assert service.pages == 0
    run = train(scans, {"text": TEXT}, ocr=service.table, allow_remote=True).run
    shutil.rmtree(cache_dir)
    service.pages = 0
    with pytest.raises(fusekit.FusekitError, match="allow_remote"):
        fusekit.load(run.directory).predict(scans)
    assert service.pages == 0
    assert (
        predict_labels(fusekit.load(run.directory, allow_remote=True), scans) == ["high"] * 10 + ["low"] * 10
    )
    assert service.pages == 20


def test_api_key_is_sent_to_service_and_never_stored(train, scans, service, cache_dir, capfd, monkeypatch):
    run = train(scans, {"text": TEXT}, ocr=service.table, allow_remote=True).run
    files = [
        path for directory in (run.directory, cache_dir) for path in directory.rglob("*") if path.is_file()
    ]
    assert {"config.toml", "report.html"} < {path.name for path in files}
    assert [path for path in files if API_KEY.encode() in path.read_bytes()] == []

    # Changing the API key causes no cache miss, so it is not part of the cache keys.
    service.pages, service.key = 0, "renewed"
    monkeypatch.setenv("FUSEKIT_SERVICE_API_KEY", "renewed")
    assert predict_labels(fusekit.load(run.directory, allow_remote=True), scans / "low") == ["low"] * 10
    assert service.pages == 0

    shutil.rmtree(cache_dir)
    monkeypatch.setenv("FUSEKIT_SERVICE_API_KEY", API_KEY)
    [answer] = fusekit.load(run.directory, allow_remote=True).predict(scans / "low" / "0.png")
    assert "403" in answer.error and API_KEY not in answer.error
    assert API_KEY not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("failure", "message"), [("refused", "403"), ("in config", "Set FUSEKIT_SERVICE_API_KEY")]
)
def test_training_error_does_not_contain_api_key(train, scans, service, tmp_path, capfd, failure, message):
    service.key = "another"
    table = service.table | ({"api_key": API_KEY} if failure == "in config" else {})
    with pytest.raises(fusekit.FusekitError, match=message) as error:
        train(scans, {"text": TEXT}, ocr=table, allow_remote=True)
    assert API_KEY not in "".join([*traceback.format_exception(error.value), *capfd.readouterr()])
    assert not any(API_KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
