"""The built-in components, registered through the same hook as any plugin's."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import fusekit
from fusekit import Entry, RegistryName, hookimpl

COMPONENT_CLASSES: dict[RegistryName, dict[str, str]] = {
    "sources": {
        "folder": "FolderSource",
        "table": "TableSource",
        "rvl_cdip": "RvlCdipSource",
        "hf": "HubSource",
        "sample": "SampleSource",
        "combined": "CombinedSource",
    },
    "ocr": {"tesseract": "Tesseract"},
    "vectors": {"fasttext": "FastText", "svd": "Svd", "glove": "Glove", "word2vec": "Word2Vec"},
    "encoders": {
        "timm": "Timm",
        "distilled": "Distilled",
        "transformers": "Transformers",
        "kim_cnn": "KimCnn",
        "tfidf": "Tfidf",
        "tabular": "Tabular",
    },
    "adapters": {"identity": "Identity", "linear": "Linear", "mlp": "Mlp", "normalize": "Normalize"},
    "fusions": {
        "alpha_sum": "AlphaSum",
        "concat": "Concat",
        "gated": "Gated",
        "attention": "Attention",
        "cross_attention": "CrossAttention",
        "late": "Late",
    },
    "tasks": {
        "classification": "Classification",
        "multilabel": "Multilabel",
        "regression": "Regression",
        "split": "SplitTask",
    },
}
REQUIRED_MODULES = {"hf": ("datasets",), "transformers": ("transformers",)}
# Each of these encoders has a `<Class>Preparation` in `<name>_preparation.py`.
PREPARED_ENCODERS = {"timm", "distilled", "transformers", "tfidf", "kim_cnn", "tabular"}


@hookimpl
def fusekit_components() -> Iterator[Entry]:
    for name in ("image", "pdf", "tiff"):
        yield Entry("decoders", name, f"fusekit.data.documents.formats:{name.title()}Decoder")
    for registry, classes in COMPONENT_CLASSES.items():
        for name, class_name in classes.items():
            module = f"{__name__}.{registry}.{name}"
            preparation = f"{module}_preparation:{class_name}Preparation" if name in PREPARED_ENCODERS else ""
            requires = REQUIRED_MODULES.get(name, ())
            yield Entry(registry, name, f"{module}:{class_name}", requires, preparation=preparation)


@hookimpl
def fusekit_label_history(directories: Sequence[Path]) -> object:
    return fusekit.read_sort_history(directories)  # Resolved on call, so that registration imports no app.
