"""Find the config keys that training ignores, so that a sweep does not compare identical runs."""

from collections.abc import Mapping
from typing import Any

from fusekit.training.plan import TrainingPlan

GRADIENT_KEYS = ("lr", "batch_size", "schedule", "momentum", "weight_decay", "clip_norm", "patience")


def find_ignored_keys(plan: TrainingPlan) -> dict[str, str]:
    """Map the dotted keys and tables that cannot change the model of `plan` to the reason."""
    config, settings = plan.config, plan.config.settings
    optimizer = settings.train.optimizer
    if plan.solver.name == "ridge":
        solver = "the closed-form solver"
        train_keys = [*GRADIENT_KEYS, "epochs", "modality_dropout", "cross_validation"]
    elif plan.solver.name == "lbfgs":
        solver, train_keys = "L-BFGS", [*GRADIENT_KEYS]
    else:
        solver = f'train.optimizer = "{optimizer}"'
        train_keys = ["l2", "cross_validation", *(["momentum"] if optimizer == "adamw" else [])]
    ignored = {f"train.{key}": f"{solver} does not use it" for key in train_keys}
    ignored |= dict.fromkeys(["train.trackers", "train.ocr_sample"], "it does not change the model")
    if all(branch.frozen for branch in plan.branches):
        ignored["train.precision"] = "every branch is frozen"
    if config.fusion.component.gives_logits:
        ignored["head"] = f'fusion.kind = "{config.fusion.kind}" has no head'
    elif not settings.head.hidden:
        ignored["head.dropout"] = "head.hidden is 0"
    if not config.fusion.component.equal_widths and "width" not in config.fusion.options:
        ignored["fusion.width"] = f'fusion.kind = "{config.fusion.kind}" takes branches of any width'
    if not any(map(plan.reader.may_ocr, plan.reader.input_specs)):
        ignored["ocr"] = "no branch reads text through OCR"
    for name in config.branches.keys() - config.get_active_branches().keys():
        ignored[f"branches.{name}"] = "the fusion does not use that branch"
    return ignored


def get_ignore_reason(key: str, ignored: Mapping[str, str]) -> str | None:
    """Return the reason in `ignored` for the dotted `key` or a table that contains it."""
    return next((reason for name, reason in ignored.items() if f"{key}.".startswith(f"{name}.")), None)


def remove_ignored_keys(config: Mapping[str, Any], ignored: Mapping[str, str]) -> dict[str, Any]:
    """Return the flattened `config` without the keys in `ignored`."""
    return {key: value for key, value in config.items() if not get_ignore_reason(key, ignored)}
