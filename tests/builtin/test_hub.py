import json

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants, hf_hub_download

import fusekit
from tests.builtin.encoders.test_transformers import model_directory  # noqa: F401
from tests.factories import TINY_IMAGE, frozen_config
from tests.hub_server import serve_hub

IMAGE_MODEL = TINY_IMAGE["model"]
IMAGE_REPO, TEXT_REPO = f"timm/{IMAGE_MODEL}", "someone/sentences"
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path_factory, monkeypatch, model_directory):  # noqa: F811
    """Serve a model with CLS pooling, and two commits of an image model with all weights 1 and 2."""
    with serve_hub(monkeypatch, tmp_path_factory.mktemp("hub")) as server:
        weights = timm.create_model(IMAGE_MODEL).state_dict()
        for value, commit in enumerate((OLD_COMMIT, NEW_COMMIT), 1):
            constant = {name: torch.full_like(tensor, value) for name, tensor in weights.items()}
            server.add_commit(IMAGE_REPO, commit, {"model.safetensors": safetensors.torch.save(constant)})
        files = {path.name: path.read_bytes() for path in model_directory.iterdir()}
        files["modules.json"] = json.dumps([{"type": "models.Pooling", "path": "1_Pooling"}]).encode()
        files["1_Pooling/config.json"] = b'{"pooling_mode_cls_token": true}'
        server.add_commit(TEXT_REPO, NEW_COMMIT, files)
        yield server


def load_encoder(kind, **options):
    encoder = fusekit.create("encoders", kind, **options)
    encoder.check()
    encoder.download()
    encoder.setup(encoder.fit([]))
    encoder.load_pretrained()
    return encoder


@pytest.mark.parametrize(("kind", "model"), [("timm", IMAGE_MODEL), ("transformers", TEXT_REPO)])
def test_download_caps_timeout_and_cached_files_need_no_request(hub, monkeypatch, kind, model):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    load_encoder(kind, model=model)
    assert "model.safetensors" in hub.downloads
    hub.requests.clear()
    assert load_encoder(kind, model=model).origin.endswith(f"@{NEW_COMMIT}")
    assert hub.requests == []


def test_weights_cached_by_another_program_need_no_request(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    hf_hub_download(IMAGE_REPO, "model.safetensors")
    hub.requests.clear()
    load_encoder("timm", model=IMAGE_MODEL)
    assert hub.requests == []


@pytest.mark.parametrize("failing_path", ["modules.json", "1_Pooling", "tokenizer_config.json", "/api/"])
def test_server_error_is_not_treated_as_missing_file(hub, monkeypatch, failing_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10)
    hf_hub_download(TEXT_REPO, "config.json")
    hub.failing_path = failing_path
    with pytest.raises(fusekit.FusekitError, match=r"cannot be fetched.*503"):
        load_encoder("transformers", model=TEXT_REPO)
    hub.failing_path = None
    assert load_encoder("transformers", model=TEXT_REPO).pooling_modes == ["cls"]


@pytest.mark.parametrize(("kind", "model"), [("timm", IMAGE_MODEL), ("transformers", TEXT_REPO)])
def test_download_fetches_every_file_that_training_needs(hub, kind, model):
    encoder = fusekit.create("encoders", kind, model=model)
    encoder.download()
    hub.requests.clear()
    encoder.setup(encoder.fit([]))
    encoder.load_pretrained()
    assert hub.requests == []


@pytest.mark.parametrize(("revision", "value"), [(OLD_COMMIT, 1), (None, 2)])
def test_revision_selects_the_weights(hub, revision, value):
    encoder = load_encoder("timm", model=IMAGE_MODEL, revision=revision)
    assert next(encoder.parameters()).unique().tolist() == [value]


def test_download_failure_is_reported_before_decoding_pages(hub, scans, tmp_path, monkeypatch):
    monkeypatch.setattr("PIL.Image.open", lambda *arguments, **options: pytest.fail("a page was decoded"))
    hub.failing_path = "model.safetensors"
    with pytest.raises(fusekit.FusekitError, match=rf"{IMAGE_REPO}.*cannot be fetched"):
        fusekit.train(frozen_config(), data=scans, out=tmp_path / "run")


def test_run_records_model_commit(trained):
    origins = fusekit.Run(trained).info["origins"]
    commit = hf_hub_download(IMAGE_REPO, "model.safetensors", local_files_only=True).split("/")[-2]
    assert origins == {"branches.image.encoder": f"{IMAGE_REPO}@{commit}"}
