"""Batched prediction, in-memory runs and `Classifier.to_module`."""

import numpy as np
import pytest
import torch

import fusekit
from fusekit.inference.backends import conversion
from fusekit.inference.backends.torch_branch import build_branches
from fusekit.inference.predictor import TABULAR_BATCH_SIZE
from fusekit.inference.run.directory import InMemoryRun
from fusekit.inference.run.weights import write_run
from fusekit.models.device import Hardware
from tests.factories import WORDS, frozen_config, make_page

pytestmark = pytest.mark.usefixtures("warm_cache")


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, scans, warm_cache):
    config, directory = frozen_config(), tmp_path_factory.mktemp("text") / "run"
    del config["branches"]["image"]
    fusekit.train(config, data=scans, out=directory)
    return directory


@pytest.fixture(scope="module")
def mixed_inputs():
    """Return records with both inputs, one input, and several pages."""
    pages = [make_page(label, seed) for label in WORDS for seed in range(70, 74)]
    inputs = [{"image": image, "text": text} for image, text in pages]
    inputs[1]["image"] = inputs[2]["text"] = None
    inputs[3] = {"image": None, "text": f"{pages[2][1]}\f{pages[3][1]}"}
    return inputs


def predict_probabilities(classifier, inputs):
    return np.array([list(prediction.probabilities.values()) for prediction in classifier.predict(inputs)])


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_batched_predictions_match_single_predictions(trained, mixed_inputs, engine, monkeypatch):
    monkeypatch.setenv("FUSEKIT_CORES", "1")
    classifier = fusekit.load(trained, engine=engine)
    expected = np.concatenate([predict_probabilities(classifier, record) for record in mixed_inputs])
    np.testing.assert_allclose(predict_probabilities(classifier, mixed_inputs), expected, atol=1e-5)


def test_text_records_stream_in_bounded_batches(text_run, monkeypatch):
    monkeypatch.setenv("FUSEKIT_CORES", "1")
    classifier, batch_sizes = fusekit.load(text_run), []
    graph = classifier.predictor.model.head_graph
    run_graph = graph.run

    def record_batch_size(feed):
        batch_sizes.append(len(feed["present/text"]))
        return run_graph(feed)

    monkeypatch.setattr(graph, "run", record_batch_size)
    records = [fusekit.Record(str(index), {"text": "total tax"}) for index in range(8 * TABULAR_BATCH_SIZE)]
    predictions = classifier.stream(records)
    first = next(predictions)
    assert len(batch_sizes) < 8
    assert [prediction.path for prediction in (first, *predictions)] == [record.id for record in records]
    assert graph.is_batched and batch_sizes == [TABULAR_BATCH_SIZE] * 8


def test_failed_record_does_not_affect_its_batch(text_run, monkeypatch):
    monkeypatch.setenv("FUSEKIT_CORES", "1")
    classifier = fusekit.load(text_run)
    graph = classifier.predictor.model.head_graph
    run_graph = graph.run
    monkeypatch.setattr(graph, "run", lambda feed: run_graph(feed) * [[1], [np.nan], [1]])
    records = [fusekit.Record(str(index), {"text": "total tax"}) for index in range(4)]
    records[1] = fusekit.Record("1", {}, error="unreadable")
    predictions = list(classifier.stream(records * 2))[:4]
    assert [prediction.guess for prediction in predictions] == ["invoice", None, None, "invoice"]
    assert predictions[1].error == "unreadable" and "not a number" in predictions[2].error


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_to_module_returns_independent_copy_with_same_outputs(trained, mixed_inputs, engine):
    classifier, inputs = fusekit.load(trained, engine=engine), mixed_inputs[:3]
    module, expected = classifier.to_module(), predict_probabilities(classifier, inputs)
    assert type(module) is fusekit.FusionModel and not module.training
    assert classifier.run.weights().keys() <= module.state_dict().keys()
    with torch.no_grad():
        logits = module(*classifier.preprocess(inputs)).numpy()
        for parameter in module.parameters():
            parameter.zero_()
    answers = classifier.predictor.postprocessor.compute_answers(logits, ["image + text", "text", "image"])
    actual = [list(answer["probabilities"].values()) for answer in answers]
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    np.testing.assert_array_equal(predict_probabilities(classifier, inputs), expected)


def test_in_memory_run_predicts_evaluates_and_saves(text_run, scans, tmp_path):
    loaded = fusekit.load(text_run, engine="torch")
    saved, task_state = loaded.run, loaded.run.read_fitted_state()["task"]
    run = InMemoryRun(saved.manifest, saved.table, task_state, metrics=saved.metrics, split=saved.split)
    classifier = fusekit.Classifier(run, run.config(), loaded.predictor)
    inputs = [{"text": make_page(label, 70)[1]} for label in WORDS]
    assert [part.guess for part in classifier.split(inputs)] == list(WORDS)
    assert classifier.evaluate(scans)["confusion"] == saved.metrics["test"]["confusion"]
    with pytest.raises(fusekit.FusekitError, match=r"save\(path\)"):
        run.weights()
    write_run(tmp_path, run, classifier.predictor)
    reloaded = fusekit.load(tmp_path, engine="onnx")
    expected = predict_probabilities(classifier, inputs)
    np.testing.assert_allclose(predict_probabilities(reloaded, inputs), expected, atol=1e-5)


def test_branch_setup_does_not_trace(monkeypatch):
    monkeypatch.setattr(conversion, "get_converter_version", lambda: pytest.fail("traced during setup"))
    branch = build_branches(fusekit.load_config(frozen_config()), Hardware.select_device("cpu"))[1]
    branch.setup(branch.encoder.fit([make_page(label, 0)[1] for label in WORDS] * 2), pretrained=True)
    assert branch.encode_inputs([branch.prepare("total tax")]).shape == (1, branch.width)
