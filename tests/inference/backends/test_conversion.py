"""Conversion of modules to float32 and int8 ONNX graphs."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import fusekit
from fusekit.core.storage.cache import Cache
from fusekit.inference.backends import conversion
from fusekit.inference.backends.quantization import dequantize_weights, quantize_weights
from fusekit.inference.backends.tracing import TraceableModule
from tests.factories import frozen_config, make_scans


def convert_layer(module, rows, **options):
    traceable = TraceableModule(module, [""], lambda module, feed: module(feed[""]).flatten(1))
    return conversion.convert_module(traceable, [{"": rows}], {}, **options)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture
def quantize_all_sizes(monkeypatch):
    monkeypatch.setattr(conversion, "MIN_QUANTIZED_WEIGHTS", 1)


def test_int8_tolerates_outlier_channels_and_tokens(quantize_all_sizes):
    torch.manual_seed(0)
    layer = nn.Linear(256, 64, bias=False)
    rows = torch.randn(1, 12, 256)
    rows[0, :, 7] *= 30
    rows[0, 3] *= 1000
    rows[0, 5] = 0
    graph = convert_layer(layer, rows.numpy(), allow_quantization=True)
    assert sum(array.nbytes for array in graph.weights.values()) < 0.3 * layer.weight.nbytes
    actual, expected = graph.run({"": rows.numpy()}).reshape(12, 64), layer(rows)[0].detach().numpy()
    assert not actual[5].any()
    assert (
        max(compute_relative_error(actual[index], expected[index]) for index in range(12) if index != 5)
        < 0.02
    )


def test_quantized_weights_round_trip_and_pair_sums_fit_int16():
    weight = np.random.default_rng(0).standard_normal((40, 64), np.float32)
    stored = quantize_weights({"weight": weight, "bias": weight[0]}, ["weight"])
    integers = stored["weight:int8"].astype(int)
    assert 255 * np.abs(integers[::2] + integers[1::2]).max() < 2**15
    restored = dequantize_weights(stored)
    assert restored.keys() == {"weight", "bias"} and compute_relative_error(restored["weight"], weight) < 0.01


def test_weights_stay_float32_if_int8_exceeds_tolerance(quantize_all_sizes):
    torch.manual_seed(0)
    ill_conditioned = nn.Sequential(nn.Linear(32, 32, bias=False))
    ill_conditioned.register_forward_hook(lambda _, __, output: (100 * output).sin())
    graph = convert_layer(ill_conditioned, torch.randn(1, 4, 32).numpy(), allow_quantization=True)
    assert list(graph.weights) == ["0.weight"]


def test_tracer_failure_falls_back_to_dynamo_without_output(capfd):
    layer = nn.Linear(3, 2)
    traceable = TraceableModule(layer, ["rows"], lambda module, feed: module(feed["rows"]).mT.sum(2))
    graph = conversion.convert_module(
        traceable, [{"rows": np.ones((1, 4, 3), np.float32)}], {}, is_sequence=True
    )
    longer = torch.randn(1, 9, 3)
    np.testing.assert_allclose(graph.run({"rows": longer.numpy()}), layer(longer).sum(1).detach(), atol=1e-5)
    assert sorted(graph.record["outside"]) == ["weight/bias", "weight/weight"]
    assert capfd.readouterr() == ("", "")


def test_quantized_run_reproduces_saved_predictions_on_both_engines(quantize_all_sizes, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(image_size=48, **sizes))
    model.save_pretrained(tmp_path / "model")
    transformers.SiglipImageProcessor(size={"height": 48, "width": 48}).save_pretrained(tmp_path / "model")
    config = frozen_config()
    encoder = {"kind": "transformers", "model": str(tmp_path / "model"), "takes": "image"}
    config["branches"]["image"]["encoder"] = encoder | {"layers": [2], "bands": 3}
    scans = make_scans(tmp_path / "scans", 8)
    run = fusekit.train(config, data=scans, out=tmp_path / "run").run
    assert any(array.dtype == np.int8 for array in run.weights().values())
    Cache().clear()
    saved = run.predictions["test"]
    pages = [scans / name for name in saved["id"]]
    for engine, tolerance in ("onnx", 1e-4), ("torch", 0.02):
        predictions = fusekit.load(run.directory, engine=engine).predict(pages)
        actual = [list(prediction.probabilities.values()) for prediction in predictions]
        np.testing.assert_allclose(actual, saved["probabilities"], atol=tolerance)


@pytest.mark.parametrize(
    ("function", "is_batched"),
    [
        (lambda module, feed: module(feed["rows"]), True),
        (lambda module, feed: module(feed["rows"]).reshape(1, -1), False),
    ],
)
def test_graph_is_batched_only_if_batch_reproduces_single_rows(function, is_batched):
    layer, rows = nn.Linear(3, 2), torch.randn(5, 3)
    probes = [{"rows": row[None].numpy()} for row in rows[:2]]
    traceable = TraceableModule(layer, ["rows"], function)
    graph = conversion.convert_module(traceable, probes, {}, allow_batching=True)
    assert graph.is_batched == is_batched
    np.testing.assert_allclose(graph.run({"rows": rows.numpy()}), layer(rows).detach(), atol=1e-5)
