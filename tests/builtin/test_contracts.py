"""Every registered built-in component passes the contract check for plugins."""

import pkgutil

import pandas as pd
import pytest
from PIL import Image

from fusekit import testing
from fusekit.core.registry import REGISTRIES, get_plugin_registry

CHECKS = {
    "sources": testing.check_source,
    "decoders": testing.check_decoder,
    "ocr": testing.check_ocr,
    "vectors": testing.check_vectors,
    "encoders": testing.check_encoder,
    "adapters": testing.check_adapter,
    "fusions": testing.check_fusion,
    "tasks": testing.check_task,
}
BUILT_IN = [
    registration
    for registry in REGISTRIES
    for registration in get_plugin_registry().list_registrations(registry)
    if registration.package == "fusekit"
]
CACHED = [
    registration for registration in BUILT_IN if registration.entry.registry in ("ocr", "vectors", "encoders")
]
ROWS = pd.DataFrame({"text": ["total due in March", "dear reader, thank you"] * 2, "label": ["a", "b"] * 2})


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_pages(directory):
    for shade, label in enumerate("ab"):
        write_file(directory / label / "page.txt", f"the text of {label}")
        Image.new("L", (8, 8), shade).save(directory / label / "page.png")
    return directory


def write_document(path):
    Image.linear_gradient("L").save(path)
    return path


def write_rvl_cdip(directory):
    (directory / "images").mkdir()
    for index, split in enumerate(["train", "val", "test"]):
        Image.new("L", (8, 8), index).save(directory / "images" / f"{split}.tif")
        write_file(directory / "labels" / f"{split}.txt", f"{split}.tif {index}\n")
    return directory


def write_hub_dataset(directory):
    ROWS.to_parquet(directory / "train.parquet")
    return str(directory)


def save_tiny_bert(directory):
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "invoice", "the", "march", "letter"]
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(directory)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    return str(directory)


def build_check_arguments(name, directory):
    """Return the sample inputs and the options for checking the component `name`."""
    vectors = "Invoice 1 2 3\nletter 4 5 6\n"
    cells = [{"price": "3.5", "size": "S"}, {"price": None, "size": "M"}, {"price": "90", "size": None}]
    factories = {
        "folder": lambda: ([write_pages(directory)], {}),
        "table": lambda: ([write_file(directory / "rows.csv", ROWS.to_csv(index=False))], {}),
        "rvl_cdip": lambda: ([write_rvl_cdip(directory)], {}),
        "hf": lambda: ([], {"repo": write_hub_dataset(directory)}),
        "combined": lambda: ([], {"parts": [{"kind": "sample", "per_class": n} for n in (1, 2)]}),
        "sample": lambda: ([], {"per_class": 1}),
        "image": lambda: ([[write_document(directory / "page.png")]], {}),
        "pdf": lambda: ([[write_document(directory / "page.pdf")]], {}),
        "tiff": lambda: ([[write_document(directory / "page.tif")]], {}),
        "fasttext": lambda: ([], {"dim": 8, "epochs": 1}),
        "glove": lambda: ([], {"path": write_file(directory / "glove.txt", vectors)}),
        "word2vec": lambda: ([], {"path": write_file(directory / "word2vec.txt", "2 3\n" + vectors)}),
        "timm": lambda: ([], {"model": "test_resnet.r160_in1k", "size": 64}),
        "transformers": lambda: ([], {"model": save_tiny_bert(directory)}),
        "kim_cnn": lambda: ([], {"filters": 4, "vectors": {"dim": 8, "epochs": 1}}),
        "multilabel": lambda: ([["a; b", "b", "c;a", "c"] * 6], {}),
        "regression": lambda: ([[f"${1.5**power:.2f}" for power in range(24)]], {}),
        "tabular": lambda: ([cells], {}),
    }
    return factories[name]() if name in factories else ([], {})


@pytest.mark.parametrize("registration", BUILT_IN, ids=lambda registration: registration.entry.name)
def test_component_passes_contract_check(registration, tmp_path):
    if registration.missing_modules:
        pytest.skip(f"needs {registration.missing_modules}")
    samples, options = build_check_arguments(registration.entry.name, tmp_path)
    CHECKS[registration.entry.registry](registration.entry.name, *samples, **options)


@pytest.mark.parametrize("learn", [False, True])
def test_alpha_sum_passes_contract_check_with_zero_alpha(learn):
    testing.check_fusion("alpha_sum", alphas={"image": 0.4, "text": 0, "layout": 0.6}, learn=learn)


@pytest.mark.parametrize("registration", CACHED, ids=lambda registration: registration.entry.name)
def test_cached_component_declares_cache_version(registration):
    if registration.missing_modules:
        pytest.skip(f"needs {registration.missing_modules}")
    for target in filter(None, (registration.entry.target, registration.entry.preparation)):
        assert isinstance(vars(pkgutil.resolve_name(target)).get("cache_version"), int), target
