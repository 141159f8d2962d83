import pytest
import torch
from torch.nn import functional

import fusekit

VOCABULARY = [f"w{index}" for index in range(40)]


def generate_text(word_count):
    return " ".join(VOCABULARY[index] for index in torch.randint(40, [word_count]))


@pytest.fixture
def encoder(tmp_path):
    torch.manual_seed(0)
    lines = (" ".join([word, *map(str, torch.randn(6).tolist())]) for word in [*VOCABULARY, "é"])
    (tmp_path / "glove.txt").write_text("\n".join(lines), encoding="utf-8")
    vectors = {"kind": "glove", "path": tmp_path / "glove.txt"}
    encoder = fusekit.create("encoders", "kim_cnn", filters=32, max_words=70, dropout=0, vectors=vectors)
    encoder.setup(encoder.fit([]))
    return encoder


def encode_reference(encoder, texts):
    """Compute the paper's network directly: Conv2d over every text, zero-padded to the full length."""
    pages = torch.zeros(len(texts), 1, 70, 6)
    for page, text in zip(pages, texts, strict=True):
        words = text.split()[:70]
        page[0, : len(words)] = torch.from_numpy(encoder.vectors.lookup(words)).half()
    maps = [
        functional.conv2d(pages, layer.weight.transpose(1, 2)[:, None], layer.bias)
        for layer in encoder.convolutions
    ]
    return torch.cat([scores.relu().amax(dim=(2, 3)) for scores in maps], dim=1)


def test_default_parameter_count_matches_paper():
    encoder = fusekit.create("encoders", "kim_cnn")
    encoder.setup(encoder.fit([]))
    assert encoder.width == 1536
    assert sum(weight.numel() for weight in encoder.parameters()) == (3 + 4 + 5) * 300 * 512 + 1536


@pytest.mark.parametrize("input_gradient", [False, True])
@pytest.mark.parametrize("lengths", [[0], [1], [27, 2], [28, 32, 0], [65, 66, 69, 70, 200, 3]])
def test_outputs_and_gradients_match_padded_reference(encoder, lengths, input_gradient):
    texts = [generate_text(length) for length in lengths]
    texts[-1] += " unknown" * (len(texts) > 1)
    batch = encoder.collate([encoder.prepare(text) for text in texts]).requires_grad_(input_gradient)
    actual, expected = encoder(batch), encode_reference(encoder, texts)
    torch.testing.assert_close(actual, expected)
    output_gradient, weights = torch.randn_like(actual), list(encoder.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(output, weights, output_gradient) for output in (actual, expected))
    )


def test_short_texts_are_not_padded_to_max_words(encoder):
    assert encoder.collate([encoder.prepare(generate_text(9))]).shape == (1, 32, 6)


def test_bfloat16_gradient_approximates_float32(encoder):
    batch, gradients = encoder.collate([encoder.prepare(generate_text(length)) for length in (5, 40)]), []
    for use_autocast in (False, True):
        with torch.autocast("cpu", enabled=use_autocast):
            loss = encoder(batch).sum()
        gradients += torch.autograd.grad(loss, encoder.convolutions[0].weight)
    assert torch.cosine_similarity(*(gradient.flatten() for gradient in gradients), dim=0) > 0.95


def test_exported_graph_accepts_any_batch_size_and_length(encoder):
    example = encoder.collate([encoder.prepare(generate_text(9))] * 2)
    dynamic_axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    graph = torch.export.export(encoder.eval(), (example,), dynamic_shapes=(dynamic_axes,)).module()
    texts = [generate_text(50), "", generate_text(3)]
    torch.testing.assert_close(
        graph(encoder.collate(list(map(encoder.prepare, texts)))), encode_reference(encoder, texts)
    )


def test_words_are_nfc_normalized(encoder):
    assert encoder.prepare("e\u0301").any()


def test_max_words_below_window_raises_config_error():
    with pytest.raises(fusekit.ConfigError, match="max_words is 4"):
        fusekit.create("encoders", "kim_cnn", max_words=4)
