import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import fusekit
from tests.builtin.encoders.test_transformers import model_directory  # noqa: F401
from tests.factories import WORDS, frozen_config, make_scans

SAVED_RUNS = Path(__file__).parents[1] / "runs"


def test_bundle_predicts_without_original_vectors_or_cache(cli, tmp_path, cache_dir):
    rng = np.random.default_rng(0)
    rows = [
        f"{word} {' '.join(map(str, rng.normal(size=6)))}\n" for words in WORDS.values() for word in words
    ]
    vectors = tmp_path / "glove.txt"
    vectors.write_text("".join(rows))
    encoder = {"kind": "kim_cnn", "filters": 4, "vectors": {"kind": "glove", "path": str(vectors)}}
    config = {
        "branches": {"text": {"input": "text", "encoder": encoder}},
        "train": {"epochs": 1, "ocr_sample": 0},
    }
    scans = make_scans(tmp_path / "scans", 4)
    run = fusekit.train(config, data=scans, out=tmp_path / "run").run.directory
    expected = fusekit.load(run).predict(scans)

    assert cli("export", run, "--bundle", tmp_path / "bundle").exit_code == 0
    vectors.unlink()
    shutil.rmtree(cache_dir)
    moved = (tmp_path / "bundle").rename(tmp_path / "elsewhere")
    assert fusekit.load(moved).predict(scans) == expected

    with pytest.raises(fusekit.FusekitError, match="no file of word vectors"):
        fusekit.bundle(run, tmp_path / "late")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["elsewhere", "run", "scans"]


def test_bundle_without_external_files_keeps_model_and_metrics(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    bundle_directory = fusekit.bundle(run, run / "inside")
    assert {path.name for path in bundle_directory.iterdir()} == {path.name for path in trained.iterdir()}
    assert fusekit.Run(bundle_directory).table["branches"] == fusekit.Run(trained).table["branches"]
    assert fusekit.Run(bundle_directory).metrics == fusekit.Run(trained).metrics


def test_bundle_contains_no_ids_labels_or_paths(cli, model_directory, tmp_path):  # noqa: F811
    table = tmp_path / "PRIVATE-clients" / "PRIVATE-table.csv"
    table.parent.mkdir()
    prices = [f"{100 + 7 * index}.4321" for index in range(60)]
    rows = [
        f"PRIVATE-{index},{'smoke ' * (index % 9)}invoice {index},{price}\n"
        for index, price in enumerate(prices)
    ]
    table.write_text("id,text,label\n" + "".join(rows) + "PRIVATE-unlabelled,smoke,\n")
    encoder = {"kind": "transformers", "model": str(model_directory)}
    config = frozen_config() | {
        "branches": {"text": {"input": "text", "frozen": True, "encoder": encoder}},
        "task": {"kind": "regression"},
    }
    original = fusekit.train(config, data=table, out=tmp_path / "PRIVATE-run")
    (original.run.directory / "PRIVATE-notes.txt").write_text("PRIVATE")

    bundle_directory = fusekit.bundle(original.run.directory, tmp_path / "bundle")
    for path in bundle_directory.iterdir():
        content = path.name.encode() + path.read_bytes()
        leaks = [text for text in ("PRIVATE", str(tmp_path), sys.prefix, *prices) if text.encode() in content]
        assert not leaks, path.name
    assert fusekit.load(bundle_directory, engine="onnx").predict(table) == fusekit.load(
        original.run.directory
    ).predict(table)
    assert fusekit.load(bundle_directory).evaluate(table)["count"] == original.run.metrics["test"]["count"]
    assert cli("report", bundle_directory).exit_code == 0
    assert "is a bundle" in cli("compare", bundle_directory).stderr


@pytest.mark.parametrize("name", ["version_1/frozen", "version_2/multilabel", "version_2/distilled"])
def test_bundle_of_earlier_format_predicts_same_and_omits_records(name, tmp_path):
    run, inputs = SAVED_RUNS / name, SAVED_RUNS / "version_1/inputs.csv"
    bundle_directory = fusekit.bundle(run, tmp_path / "bundle")
    assert fusekit.load(bundle_directory).predict(inputs) == fusekit.load(run).predict(inputs)
    assert {key for row in fusekit.Run(bundle_directory).split for key in row} == {"marks", "split"}
    assert fusekit.Run(bundle_directory).predictions == {}
