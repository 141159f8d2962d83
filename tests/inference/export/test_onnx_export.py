import json
import shutil

import numpy as np
import pytest
import torch

import fusekit
from fusekit.builtin import COMPONENT_CLASSES
from fusekit.builtin.adapters.normalize import Normalize
from fusekit.builtin.encoders.tfidf import Tfidf
from fusekit.builtin.fusions.concat import Concat
from fusekit.inference.backends.onnx_session import import_onnxruntime
from tests.factories import WORDS, frozen_config, make_page, make_scans, side_tuning_config


def run_onnx(directory, feed):
    return import_onnxruntime().InferenceSession(directory / "model.onnx").run(["probabilities"], feed)[0]


def assert_export_matches_run(run, directory):
    """Compare probabilities on unseen pages, at several batch sizes, with long, empty and absent texts."""
    classifier = fusekit.load(run)
    pages = [make_page(label, seed) for label in WORDS for seed in (70, 71)]
    inputs = [{"image": image, "text": text} for image, text in pages]
    inputs[0]["text"] = " ".join(text for _, text in pages)
    inputs[1]["image"] = inputs[2]["text"] = None
    inputs.append(fusekit.Record("empty", {"image": None, "text": ""}))
    for batch in (inputs, inputs[1:2], inputs[2:3]):
        expected = [list(prediction.probabilities.values()) for prediction in classifier.predict(batch)]
        np.testing.assert_allclose(
            run_onnx(directory, fusekit.onnx_inputs(classifier, batch)), expected, atol=1e-4
        )


@pytest.fixture(scope="module")
def small_scans(tmp_path_factory):
    return make_scans(tmp_path_factory.mktemp("small_scans"), 4)


def train_text_run(data, out, fusion="concat"):
    """Train two TF-IDF branches, which export fast, and return the run directory."""
    config = frozen_config()
    text = config["branches"]["text"]
    config["branches"] = {"a": text, "b": text | {"adapter": {"kind": "normalize"}}}
    config["fusion"]["kind"] = fusion
    config["train"] |= {"cross_validation": 0, "epochs": 5}
    return fusekit.train(config, data=data, out=out).run.directory


@pytest.fixture(scope="module")
def text_run(tmp_path_factory, small_scans):
    directory = tmp_path_factory.mktemp("text_run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        return train_text_run(small_scans, directory / "run")


def test_recommended_config_export_matches_predict(cli, trained, tmp_path):
    result = cli("export", trained, "--onnx", tmp_path / "onnx")
    assert (result.exit_code, result.stderr) == (0, "")
    assert_export_matches_run(trained, tmp_path / "onnx")
    description = json.loads((tmp_path / "onnx/model.json").read_text())
    assert description["labels"] == list(WORDS)
    assert description["inputs"] == {
        "image": {"type": "uint8", "shape": ["batch", 64, 64, 3]},
        "image.present": {"type": "bool", "shape": ["batch"]},
        "text.ids": {"type": "int64", "shape": ["batch", "length"]},
        "text.weights": {"type": "float32", "shape": ["batch", "length"]},
        "text.present": {"type": "bool", "shape": ["batch"]},
    }
    import onnx

    assert "Loop" not in {node.op_type for node in onnx.load(tmp_path / "onnx/model.onnx").graph.node}
    assert b"fusekit/" not in (tmp_path / "onnx/model.onnx").read_bytes()


def test_side_tuning_export_matches_predict(small_scans, tmp_path):
    run = fusekit.train(side_tuning_config(), data=small_scans, out=tmp_path / "run").run.directory
    assert fusekit.export_onnx(run, tmp_path / "onnx")["inputs"]["text"]["shape"] == ["batch", "length", 16]
    assert_export_matches_run(run, tmp_path / "onnx")


@pytest.mark.parametrize("fusion", sorted(set(COMPONENT_CLASSES["fusions"]) - {"concat", "alpha_sum"}))
def test_fusion_export_matches_predict(small_scans, tmp_path, fusion):
    classifier = fusekit.load(train_text_run(small_scans, tmp_path / "run", fusion))
    fusekit.export_onnx(classifier.run.directory, tmp_path / "onnx")
    texts = [{"text": make_page(label, 9)[1]} for label in WORDS]
    expected = [list(prediction.probabilities.values()) for prediction in classifier.predict(texts)]
    actual = run_onnx(tmp_path / "onnx", fusekit.onnx_inputs(classifier, texts))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def add_data_dependent_branch(output):
    return output if output.sum() > 0 else -output


def negate_during_export(output):
    return -output if torch.compiler.is_exporting() else output


@pytest.mark.parametrize(
    ("component", "fault", "expected_message"),
    [
        (Tfidf, add_data_dependent_branch, 'the encoder "tfidf" of the branch a cannot .*data-dependent'),
        (Normalize, negate_during_export, 'the adapter "normalize" of the branch b cannot .* differs'),
        (Concat, negate_during_export, 'the fusion "concat" cannot .* differs from PyTorch'),
    ],
)
def test_failed_export_names_component_and_removes_output(
    text_run, tmp_path, monkeypatch, capfd, component, fault, expected_message
):
    capfd.readouterr()
    fusekit.load(text_run)
    load_output, forward = capfd.readouterr(), component.forward
    monkeypatch.setattr(component, "forward", lambda *arguments: fault(forward(*arguments)))
    with pytest.raises(fusekit.FusekitError, match=expected_message):
        fusekit.export_onnx(text_run, tmp_path / "new/onnx")
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == load_output


def test_export_requires_data_option_if_training_data_is_missing(cli, text_run, small_scans, tmp_path):
    run = shutil.copytree(text_run, tmp_path / "run")
    config = run / "config.toml"
    config.write_text(config.read_text().replace(str(small_scans), str(tmp_path / "missing")))
    result = cli("export", run, "--onnx", tmp_path / "onnx")
    assert result.exit_code == 2 and "--data" in result.stderr
    assert (
        cli("export", run, "--onnx", tmp_path / "onnx", "--data", small_scans / "letter/0.txt").exit_code == 0
    )


def test_export_rejects_non_empty_directory(text_run, tmp_path):
    (tmp_path / "model.onnx").write_text("existing")
    with pytest.raises(fusekit.FusekitError, match="not an empty"):
        fusekit.export_onnx(text_run, tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "existing"
