"""Token and patch sequences, from the encoder to a fusion that requests them."""

import numpy as np
import pytest
import torch

import fusekit
from fusekit import Tokens
from fusekit.builtin.fusions.cross_attention import CrossAttention
from fusekit.models.tokens import resample_tokens
from tests.builtin.test_contracts import save_tiny_bert
from tests.factories import frozen_config, side_tuning_config

CROSS = {"fusion.kind": "cross_attention"}


def test_resample_tokens_pools_long_and_pads_short_sequences():
    values = torch.tensor([[1, 3, 5, 7, 9, 11], [4, torch.nan, 8, 0, 0, 0]])[..., None]
    mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 0, 1, 0, 0, 0]]).bool()
    resampled = resample_tokens(Tokens(values, mask), 3)
    assert resampled.values[..., 0].tolist() == [[2, 6, 10], [4, 8, 0]]
    assert resampled.mask.tolist() == [[True, True, True], [True, True, False]]


def predict_probabilities(classifier, inputs):
    return np.array([list(result["probabilities"].values()) for result in classifier.predict(inputs)])


@pytest.mark.parametrize("make_config", [frozen_config, side_tuning_config])
def test_cross_attention_run_supports_load_explain_embed_and_export(make_config, scans, tmp_path):
    config = make_config()
    config["branches"].pop("base", None)  # `frozen_config` already covers a frozen image encoder.
    (tmp_path / "bert").mkdir()
    encoder = {"kind": "transformers", "model": save_tiny_bert(tmp_path / "bert")}
    config["branches"]["bert"] = {"input": "text", "frozen": make_config is frozen_config, "encoder": encoder}
    config["fusion"] = {"kind": "concat"}
    trained = fusekit.train(config, data=scans, out=tmp_path / "run", overrides=CROSS)
    assert trained.run.metrics["test"]["accuracy"] > 0.6
    assert set(trained.predictor.model.top.layouts) == set(config["branches"]) - {"text"}

    pages = sorted(scans.glob("*/1.png"))
    loaded = fusekit.load(tmp_path / "run")
    assert predict_probabilities(loaded, pages) == pytest.approx(
        predict_probabilities(trained, pages), abs=1e-5
    )
    assert {len(result.embedding) for result in loaded.embed(pages)} == {
        trained.predictor.model.top.fusion.width
    }
    assert fusekit.explain(loaded, pages[0])
    assert fusekit.export_onnx(tmp_path / "run", tmp_path / "onnx")["check"]["largest_difference"] < 1e-3


def test_subspace_detector_ignores_tokens_with_shared_cache(scans, tmp_path):
    def train_detector(name, overrides):
        run = fusekit.train(frozen_config(), data=scans, out=tmp_path / name, overrides=overrides)
        return run.predictor.postprocessor.ood_detector.subspace

    baseline = train_detector("baseline", {})
    for count in (2, 3):
        detector = train_detector(str(count), CROSS | {"fusion.max_tokens": count})
        assert detector.mean == pytest.approx(baseline.mean, abs=1e-5)
        assert detector.limit == pytest.approx(baseline.limit, rel=0.02)


def test_cross_attention_retrieves_token_by_query_branch():
    """The target is the sign of the token whose key matches the query, so pooling cannot solve the task."""
    torch.manual_seed(0)
    keys, signs, query_indices = (
        torch.eye(4).expand(256, 4, 4),
        torch.randn(256, 4).sign(),
        torch.randint(4, (256,)),
    )
    encodings = {"query": torch.eye(4)[query_indices], "table": torch.zeros(256, 1)}
    present = dict.fromkeys(encodings, torch.ones(256, dtype=torch.bool))
    tokens = {"table": Tokens(torch.cat([keys, signs[..., None]], 2), torch.ones(256, 4, dtype=torch.bool))}
    fusion = CrossAttention({"query": 4, "table": 1}, {"table": 5})
    head, truth = torch.nn.Linear(fusion.width, 1), signs[range(256), query_indices]
    optimizer = torch.optim.Adam([*fusion.parameters(), *head.parameters()], 0.03)
    for _ in range(100):
        optimizer.zero_grad()
        predictions = head(fusion(encodings, present, tokens))[:, 0]
        (predictions - truth).square().mean().backward()
        optimizer.step()
    assert torch.equal(predictions.sign(), truth)
