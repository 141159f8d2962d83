"""Migration of a run's files to the current format as they are read. The directory is never modified.

To add a format, increment `RUN_FORMAT` and add the migrations from the previous format to `MIGRATIONS`.
"""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from fusekit.core.interfaces.tasks import Metric
from fusekit.inference.run.manifest import RUN_FORMAT

Content = dict[str, Any]


def migrate_content(file_name: str, content: Any, saved_manifest: Content) -> Any:
    """Upgrade the parsed `content` of `file_name` step by step from `saved_manifest["format"]`."""
    for version in range(saved_manifest["format"], RUN_FORMAT):
        if migrate := MIGRATIONS[version].get(PurePath(file_name).stem):
            content = migrate(content, saved_manifest)
    return content


def _migrate_manifest_v1(manifest: Content, saved_manifest: Content) -> Content:
    accuracy = Metric("accuracy", "accuracy", is_share=True)
    return manifest | {"metric": accuracy, "threshold": saved_manifest["calibration"]["threshold"]}


def _migrate_config_v1(config: Content, _: Content) -> Content:
    """Add the task: every format 1 run is a classifier with equal class weights."""
    if config.get("documents", {}).get("max_pages") == 16:  # The format 1 default, which skipped pages.
        del config["documents"]["max_pages"]
    return {"task": {"kind": "classification", "class_weights": "none"}} | config


def _migrate_fitted_state_v1(state: Content, saved_manifest: Content) -> Content:
    labels, temperatures = saved_manifest["labels"], saved_manifest["calibration"]["temperatures"]
    return {
        "branches": state["branches"],
        "novelty": state["familiarity"],
        "task": {"labels": labels, "weights": dict.fromkeys(labels, 1.0)},
        "calibrations": {subset: {"temperature": value} for subset, value in temperatures.items()},
    }


def _migrate_predictions_v1(splits: Content, saved_manifest: Content) -> Content:
    for columns in splits.values():
        columns["confidence"] = [max(row) for row in columns["probabilities"]]
        columns["answer"] = [
            saved_manifest["labels"][row.index(max(row))] for row in columns["probabilities"]
        ]
        pairs = zip(columns["answer"], columns["label"], strict=True)
        columns["score"] = [float(answer == label) for answer, label in pairs]
    return splits


def _migrate_fitted_state_v2(state: Content, _: Content) -> Content:
    """Nest the subspace detector, which was the only out-of-distribution check."""
    return state | {"novelty": {"subspace": state["novelty"], "language_models": {}, "sensitivities": {}}}


MIGRATIONS: dict[int, dict[str, Callable[[Content, Content], Content]]] = {
    1: {
        "run": _migrate_manifest_v1,
        "config": _migrate_config_v1,
        "fitted": _migrate_fitted_state_v1,
        "predictions": _migrate_predictions_v1,
    },
    2: {"fitted": _migrate_fitted_state_v2},
}
"""By source format and file stem, the function that upgrades the file to the next format."""
