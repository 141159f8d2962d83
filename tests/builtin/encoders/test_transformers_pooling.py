import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import fusekit
from fusekit.builtin.encoders.pooling import pool_bands
from tests.builtin.encoders.test_transformers import TEXTS, TINY, encode_values, load_encoder, model_directory  # noqa: F401

PAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
PIXELS = torch.tensor(np.array(PAGE)).permute(2, 0, 1)[None] / 127.5 - 1
VISION = {"image_size": 32, "patch_size": 8, **TINY}
TEXT = {"vocab_size": 9, "max_position_embeddings": 7, "bos_token_id": 3, "eos_token_id": 5, **TINY}
CONFIGS = {
    "beit": transformers.BeitConfig(use_mean_pooling=True, **VISION),
    "beit_cls": transformers.BeitConfig(use_mean_pooling=False, **VISION),
    "clip": transformers.CLIPConfig(vision_config=VISION, text_config=TEXT, projection_dim=5),
    "siglip": transformers.SiglipConfig(vision_config=VISION, text_config=TEXT),
    "swin": transformers.SwinConfig(
        image_size=32, embed_dim=4, depths=[1, 1], num_heads=[1, 1], window_size=2
    ),
    "convnext": transformers.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1]),
}


def save_model(path, name):
    """Save a tiny model with a case-sensitive tokenizer to `path`. Return the model and its vision tower."""
    torch.manual_seed(0)
    full_model = transformers.AutoModel.from_config(CONFIGS[name]).eval().requires_grad_(False)
    for weight in full_model.parameters():
        weight += 0.2 * torch.randn_like(weight)
    full_model.save_pretrained(path)
    transformers.ViTImageProcessor(size=32).save_pretrained(path)
    words = {
        word: index
        for index, word in enumerate(["[PAD]", "[UNK]", "invoice", "[CLS]", "[MASK]", "[SEP]", "memo"])
    }
    transformers.BertTokenizer(words, do_lower_case=False).save_pretrained(path)
    return full_model, getattr(full_model, "vision_model", full_model)


@pytest.mark.parametrize("name", CONFIGS)
def test_image_encoding_ends_with_pooler_output(tmp_path, name):
    expected = save_model(tmp_path, name)[1](PIXELS).pooler_output
    torch.testing.assert_close(encode_values(load_encoder(tmp_path, takes="image"), [PAGE]), expected)
    banded = encode_values(load_encoder(tmp_path, takes="image", layers=[1], bands=3), [PAGE])
    torch.testing.assert_close(banded[:, -8:], expected)


@pytest.mark.parametrize("name", ["beit", "clip", "siglip"])
def test_format_1_state_keeps_pooling_and_weight_names(tmp_path, name):
    tower = save_model(tmp_path, name)[1]
    encoder = fusekit.create("encoders", "transformers", model=tmp_path, takes="image")
    encoder.setup({key: value for key, value in encoder.fit([]).items() if key != "pooling"})
    encoder.load_state_dict(
        {f"network.{key}": value for key, value in tower.state_dict().items() if "pooler" not in key}
    )
    states = tower(PIXELS).last_hidden_state
    expected = states[:, 0] if name == "beit" else states.mean(1)
    torch.testing.assert_close(encode_values(encoder.eval(), [PAGE]), expected)
    assert encoder.describe(["invoice"]) is None


@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_layers_option_averages_normalized_patches_per_band(tmp_path, name):
    hidden = save_model(tmp_path, name)[1](PIXELS, output_hidden_states=True).hidden_states
    expected = []
    for layer in (1, 3):
        patches = hidden[layer][0, -16:]
        patches = (patches - patches.mean(1, True)) / patches.std(1, correction=0, keepdim=True)
        expected += [patches[:8].mean(0), patches[8:].mean(0)]
    (actual,) = encode_values(load_encoder(tmp_path, takes="image", layers=[1, 3], bands=2), [PAGE])
    torch.testing.assert_close(actual[:-8], torch.cat(expected), atol=1e-4, rtol=0)
    with pytest.raises(fusekit.ConfigError, match="has 3"):
        load_encoder(tmp_path, takes="image", layers=[4])


@pytest.mark.parametrize(("rows", "bands"), [(14, 3), (2, 3), (6, 2)])
def test_pool_bands_matches_adaptive_pooling(rows, bands):
    grid = torch.randn(2, rows, 5, 4)
    expected = torch.nn.functional.adaptive_avg_pool2d(grid.permute(0, 3, 1, 2), (bands, 1))
    torch.testing.assert_close(pool_bands(grid, bands), expected[..., 0].transpose(1, 2))


@pytest.mark.parametrize(
    ("name", "text", "ids"), [("clip", "invoice", [3, 2, 5]), ("siglip", "Invoice", [3, 2, 5, 0, 0, 0, 0])]
)
def test_text_embeddings_match_full_model(tmp_path, name, text, ids):
    full_model, _ = save_model(tmp_path, name)
    output = full_model(input_ids=torch.tensor([ids]), pixel_values=PIXELS)
    expected = output.text_embeds[0] @ full_model.get_image_features(PIXELS).pooler_output[0]
    encoder = load_encoder(tmp_path, takes="image", layers=[2])
    vectors = encoder.describe([text, "other " * 20])
    assert vectors.shape == (2, 8)
    assert encoder.describe([]).shape == (0, 8)
    assert vectors[0] @ encode_values(encoder, [PAGE])[0, -8:].numpy() == pytest.approx(
        float(expected), abs=1e-4
    )
    actual = encode_values(load_encoder(tmp_path), [text, "other " * 20])
    torch.testing.assert_close(
        actual[:1],
        output.text_model_output.last_hidden_state[:, -1]
        if name == "clip"
        else output.text_model_output.pooler_output,
    )


def test_image_encoder_skips_text_tower_and_preserves_rng_state(tmp_path, monkeypatch):
    save_model(tmp_path, "siglip")
    original_setattr = torch.nn.Module.__setattr__

    def reject_text_embedding(module, name, value):
        if isinstance(module, torch.nn.Embedding) and isinstance(value, torch.Tensor) and not value.is_meta:
            assert len(value) != TEXT["vocab_size"]
        original_setattr(module, name, value)

    monkeypatch.setattr(torch.nn.Module, "__setattr__", reject_text_embedding)
    before = torch.get_rng_state()
    encoder = load_encoder(tmp_path, takes="image")
    assert torch.get_rng_state().equal(before)
    with pytest.raises(fusekit.FusekitError):  # Confirms that the hook detects a loaded text tower.
        encoder.describe(["invoice"])


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda states: states[0]),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda states: states.sum(0) / len(states) ** 0.5),
        (
            {"pooling_mode": "weightedmean"},
            lambda states: torch.arange(1.0, len(states) + 1) @ states / sum(range(len(states) + 1)),
        ),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda states: torch.cat([states.amax(0), states.mean(0)]),
        ),
    ],
)
def test_sentence_model_uses_configured_pooling(model_directory, settings, pool):  # noqa: F811
    (model_directory / "1_Pooling").mkdir()
    (model_directory / "1_Pooling/config.json").write_text(json.dumps(settings))
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (model_directory / "modules.json").write_text(json.dumps(modules))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    network = transformers.AutoModel.from_pretrained(model_directory)
    for text, row in zip(TEXTS, encode_values(load_encoder(model_directory), TEXTS), strict=True):
        states = network(**tokenizer(text, truncation=True, max_length=20, return_tensors="pt"))[0][0]
        torch.testing.assert_close(row, pool(states))


def test_sentence_model_applies_dense_layer_after_pooling(model_directory):  # noqa: F811
    pooled = encode_values(load_encoder(model_directory), TEXTS)
    weight, bias = torch.randn(3, pooled.shape[1]), torch.randn(3)
    (model_directory / "2_Dense").mkdir()
    save_file({"linear.weight": weight, "linear.bias": bias}, model_directory / "2_Dense/model.safetensors")
    settings = {"in_features": pooled.shape[1], "out_features": 3}
    settings["activation_function"] = "torch.nn.modules.activation.Tanh"
    (model_directory / "2_Dense/config.json").write_text(json.dumps(settings))
    modules = [{"path": "2_Dense", "type": "sentence_transformers.models.Dense"}]
    (model_directory / "modules.json").write_text(json.dumps(modules))
    torch.testing.assert_close(
        encode_values(load_encoder(model_directory), TEXTS), torch.tanh(pooled @ weight.T + bias)
    )
    torch.testing.assert_close(encode_values(load_encoder(model_directory, pooling="mean"), TEXTS), pooled)
