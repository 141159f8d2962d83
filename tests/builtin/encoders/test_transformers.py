import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import fusekit
from fusekit.core.storage.serialization import deserialize_value, serialize_value

TEXTS = ["Invoice no. 7, payable in Zürich", "", "smoke " * 40]
TINY = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}


def load_encoder(model, **options):
    encoder = fusekit.create("encoders", "transformers", model=str(model), **options)
    encoder.setup(deserialize_value(serialize_value(encoder.fit([]))))
    encoder.load_pretrained()
    return encoder.eval()


@torch.no_grad()
def encode_values(encoder, values):
    with ThreadPoolExecutor(3) as pool:
        return encoder(encoder.collate(list(pool.map(encoder.prepare, values))))


@pytest.fixture
def model_directory(tmp_path):
    """Save a small BERT with a task head and no pooler, like many published checkpoints."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "smoke", "invoice", "in"]
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.BertConfig(vocab_size=8, max_position_embeddings=20, **TINY)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("model", "pooling"),
    [("sentence-transformers/all-MiniLM-L6-v2", "mean"), ("distilbert/distilbert-base-uncased", "cls")],
)
def test_padded_batch_matches_unbatched_reference(model, pooling, capfd):
    actual = encode_values(load_encoder(model, max_length=24, pooling=pooling), TEXTS)
    assert all(line.startswith("Downloading") for line in capfd.readouterr().err.splitlines())
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModel.from_pretrained(model)
    for text, row in zip(TEXTS, actual, strict=True):
        states = network(**tokenizer(text, truncation=True, max_length=24, return_tensors="pt"))[0][0]
        torch.testing.assert_close(row, states[0] if pooling == "cls" else states.mean(0), atol=1e-4, rtol=0)


def test_dinov2_matches_reference_on_uncropped_page():
    model = "facebook/dinov2-small"
    page = Image.fromarray(np.random.default_rng(0).integers(256, size=(300, 200, 3), dtype=np.uint8))
    encoder = load_encoder(model, takes="image")
    processor = transformers.AutoImageProcessor.from_pretrained(model, do_resize=False, do_center_crop=False)
    pixels = processor(page.resize((224, 224), Image.Resampling.BICUBIC), return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(model)(**pixels).pooler_output
    torch.testing.assert_close(encode_values(encoder, [page]), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "config",
    [
        transformers.ViTConfig(image_size=32, **TINY),
        transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1]),
    ],
    ids=["vit", "resnet"],
)
def test_image_models_accept_greyscale_and_custom_size_and_reject_text(tmp_path, config):
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path)
    page = Image.linear_gradient("L")
    grey, colour = encode_values(load_encoder(tmp_path, takes="image", size=48), [page, page.convert("RGB")])
    assert grey.shape == (8,)
    torch.testing.assert_close(grey, colour)
    with pytest.raises(fusekit.ConfigError, match='Set takes = "image"'):
        load_encoder(tmp_path)


def test_state_and_weights_restore_encoder_offline_without_remote_code(model_directory, monkeypatch):
    trained = load_encoder(model_directory)
    state = deserialize_value(serialize_value(trained.fit([])))
    state["config"] |= {"_attn_implementation_internal": "someone/kernel", "auto_map": {"AutoModel": "a.B"}}
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("unexpected network connection"))
    restored = fusekit.create("encoders", "transformers", model="./gone")
    restored.setup(state)
    restored.load_state_dict(trained.state_dict())
    assert torch.equal(encode_values(restored.eval(), TEXTS), encode_values(trained, TEXTS))


def test_train_layers_freezes_early_layers_and_their_dropout(model_directory):
    encoder = load_encoder(model_directory, train_layers=1).train()
    encoder(encoder.collate([encoder.prepare(TEXTS[0])])).square().sum().backward()
    for name, weight in encoder.named_parameters():
        assert (weight.grad is not None) == weight.requires_grad == (".layer.2." in name), name
    assert [layer.output.dropout.training for layer in encoder.network.encoder.layer] == [False, False, True]
    with pytest.raises(fusekit.ConfigError, match="has 3 layers"):
        load_encoder(model_directory, train_layers=4)


@pytest.mark.parametrize(
    ("missing_file", "message"),
    [("config.json", "the config"), ("tokenizer.json", "no tokenizer"), ("model.safetensors", "weights")],
)
def test_incomplete_model_directory_is_rejected(model_directory, missing_file, message):
    (model_directory / missing_file).unlink()
    with pytest.raises(fusekit.FusekitError, match=message):
        load_encoder(model_directory)


def test_unavailable_model_is_named_in_error(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for model, message in (
        ("someone/unknown", '"someone/unknown".* connection'),
        ("./gone", "gone.* is not a directory"),
    ):
        with pytest.raises(fusekit.FusekitError, match=message):
            load_encoder(model)


def test_checkpoint_with_missing_weights_is_rejected(model_directory):
    transformers.AutoConfig.from_pretrained(model_directory, num_hidden_layers=4).save_pretrained(
        model_directory
    )
    with pytest.raises(fusekit.FusekitError, match=r"lack encoder\.layer\.3"):
        load_encoder(model_directory)
