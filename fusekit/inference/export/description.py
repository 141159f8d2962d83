"""The content of `model.json`, which documents an exported model's inputs and outputs."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from fusekit.inference.classifier import Classifier


def describe_export(
    classifier: Classifier, session: Any, input_names: Mapping[str, Sequence[str]]
) -> dict[str, Any]:
    """Describe the labels, the tensors of `session`, and the preprocessing of each branch's `input_names`."""
    calibrations = classifier.predictor.postprocessor.calibrations
    return {
        "labels": classifier.labels,
        "inputs": _describe_tensors(session.get_inputs()),
        "outputs": _describe_tensors(session.get_outputs()),
        "branches": {
            name: {
                "reads": list(branch.input_spec.inputs),
                "inputs": list(input_names[name]),
                "encoder": branch.config.encoder.to_dict(),
                "preprocessing": _extract_docstrings(branch.config.encoder.component),
            }
            for name, branch in classifier.predictor.model.branches.items()
        },
        "ocr": classifier.config.ocr.to_dict(),
        "absent": "Set the row's `present` to false, and fill its other inputs with zeros.",
        "task": classifier.config.task.to_dict(),
        "documents": f"A row is a page. A document's logits: {inspect.getdoc(type(classifier.task).pool)}",
        "temperatures": {
            subset: state["temperature"] for subset, state in calibrations.items() if "temperature" in state
        },
        "calibrations": calibrations,
        "threshold": classifier.threshold,
    }


def _extract_docstrings(encoder_class: type) -> dict[str, str]:
    """Return the docstrings of the preprocessing methods of `encoder_class`, and its own as `about`."""
    docstrings = {name: getattr(encoder_class, name).__doc__ for name in ("prepare", "collate", "forward")}
    methods = {name: inspect.cleandoc(text) for name, text in docstrings.items() if text}
    return methods | {"about": inspect.cleandoc(encoder_class.__doc__ or "")}


def _describe_tensors(nodes: Sequence[Any]) -> dict[str, Any]:
    tensors = {}
    for node in nodes:
        dtype = node.type.removeprefix("tensor(").removesuffix(")")
        sizes = [size if isinstance(size, int) else "length" for size in node.shape[1:]]
        tensors[node.name] = {"type": "float32" if dtype == "float" else dtype, "shape": ["batch", *sizes]}
    return tensors
