"""A saved encoder's `Preparation` reproduces the encoder's input arrays without importing torch."""

import importlib
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from PIL import Image

import fusekit
from fusekit.builtin.encoders.tfidf import Tfidf
from fusekit.core.options import configure_component
from fusekit.core.registry import Registration, get_plugin_registry
from fusekit.core.storage import fingerprint
from fusekit.core.storage.serialization import deserialize_value, serialize_value
from fusekit.testing import check_encoder

TEXTS = ["Invoice no. 7, payable in Zürich", "", "invoice in smoke " * 40]
PIXELS = [np.random.default_rng(0).integers(256, size=size, dtype=np.uint8) for size in ((9, 7), (30, 40, 3))]
TORCH_FREE_SCRIPT = """
    import sys
    from pathlib import Path

    from PIL import Image

    import fusekit
    from fusekit.core.storage.serialization import serialize_value, deserialize_value

    directory, batches = Path(sys.argv[1]), []
    for table, state, values in deserialize_value(sys.stdin.buffer.read()):
        preparation = fusekit.load_preparation(table, state, directory)
        values = map(Image.fromarray, values) if preparation.takes == "image" else values
        batches.append(preparation.collate([preparation.prepare(value) for value in values]))
    assert fusekit.thin(range(9), 3) == range(0, 9, 3)
    assert not {"torch", "timm", "transformers", "gensim"} & sys.modules.keys()
    sys.stdout.buffer.write(serialize_value(batches))
"""


def test_preparation_matches_encoder_without_torch(tmp_path):
    (tmp_path / "words.txt").write_text("invoice 1 0\nsmoke 0 1\n")
    tables = [
        {"kind": "timm", "model": "test_resnet.r160_in1k"},
        {"kind": "timm", "model": "test_resnet.r160_in1k", "size": 32, "statistics": "data"},
        {"kind": "tfidf", "width": 4, "words": [1]},
        {"kind": "kim_cnn", "filters": 2, "vectors": {"kind": "fasttext", "dim": 4, "epochs": 1}},
        {"kind": "kim_cnn", "filters": 2, "vectors": {"kind": "glove", "path": str(tmp_path / "words.txt")}},
        {"kind": "transformers", "model": "sentence-transformers/all-MiniLM-L6-v2"},
        {"kind": "transformers", "model": "facebook/dinov2-small", "takes": "image", "size": 28},
    ]
    cases, expected = [], []
    for table in tables:
        spec = configure_component("encoders", table)
        encoder = spec.build()
        values = list(map(Image.fromarray, PIXELS)) if encoder.takes == "image" else TEXTS
        encoder.setup(state := encoder.fit(values))
        expected.append(encoder.collate([encoder.prepare(value) for value in values]))
        cases.append([spec.to_dict(), state, PIXELS if encoder.takes == "image" else TEXTS])
    cases[4][0]["vectors"]["path"] = "words.txt"  # As in a bundle.
    command = [sys.executable, "-c", textwrap.dedent(TORCH_FREE_SCRIPT), tmp_path]
    process = subprocess.run(command, input=serialize_value(cases), capture_output=True)
    assert process.returncode == 0, process.stderr.decode()
    np.testing.assert_equal(deserialize_value(process.stdout), deserialize_value(serialize_value(expected)))


def test_editing_plugin_preparation_dependency_changes_fingerprint(tmp_path, monkeypatch):
    (package := tmp_path / "scaled").mkdir()
    (package / "factor.py").write_text("def factor(): return 1\n")
    (package / "arrays.py").write_text(
        "import fusekit\nfrom scaled.factor import factor\n"
        "class Arrays(fusekit.Preparation):\n    def prepare(self, value): return factor()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    spec = configure_component("encoders", {"kind": "tfidf"})
    encoder = spec.build()
    encoder.preparation = importlib.import_module("scaled.arrays").Arrays()
    before = fingerprint.compute_component_fingerprint(spec, encoder)
    (package / "factor.py").write_text("def factor(): return 20\n")
    fingerprint.compute_code_version.cache_clear()
    assert fingerprint.compute_component_fingerprint(spec, encoder) != before


def test_load_preparation_returns_none_for_plain_encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(
        get_plugin_registry(),
        "registrations",
        [Registration(fusekit.Entry("encoders", "whole", "gone:Whole"), "")],
    )
    assert fusekit.load_preparation({"kind": "whole"}, {}, tmp_path) is None


def test_contract_check_detects_preparation_mismatch(monkeypatch):
    monkeypatch.setattr(Tfidf, "prepare", lambda self, value: self.preparation.prepare(value[:9]))
    with pytest.raises(AssertionError, match="different arrays"):
        check_encoder("tfidf", width=4)
