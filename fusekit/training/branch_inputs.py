"""Matches a config's branches to the inputs that the data has."""

from collections.abc import Sequence
from dataclasses import replace

from fusekit.core.config.resolve import BranchConfig, Config
from fusekit.core.config.schema import AUTO
from fusekit.core.errors import FusekitError, format_suggestion
from fusekit.core.options import OptionError
from fusekit.core.records import Dataset
from fusekit.data.deduplication.duplicates import Sample
from fusekit.data.reader import IMAGE, OPENING, TEXT, WORDS, get_source_inputs
from fusekit.training.leakage import find_leaking_columns
from fusekit.training.photos import has_photo_majority

RESERVED_COLUMNS = ("label", "split", "group", "id", "path")
ACCEPTED_INPUT_KINDS = {
    "image": {"image"},
    "text": {"text", "value"},
    "values": {"text", "value"},
    "file": {"file", "image"},
}


def match_branch_inputs(
    config: Config, dataset: Dataset, samples: Sequence[Sample]
) -> tuple[Config, list[str]]:
    """Expand the `auto` branches of `config` and validate all inputs. Return the new config, and notes."""
    explicit_inputs = {name for branch in config.get_active_branches().values() for name in branch.inputs}
    allows_ocr = config.settings.documents.ocr is not False
    requires_ocr = TEXT in explicit_inputs and TEXT not in dataset.inputs
    config = _disable_ocr_for_photos(config, dataset, samples, requires_ocr=requires_ocr)
    kinds: dict[str, str] = dict(dataset.inputs)
    if kinds.get(IMAGE) == "image" and config.settings.documents.ocr is not False:
        kinds = {TEXT: "text"} | kinds
    leaking = find_leaking_columns([sample for sample in samples if sample.split == "train"], dataset)
    # If every input leaks, predicting from those columns is the task, so none is excluded.
    excluded = explicit_inputs | (set(leaking) if kinds.keys() - leaking else set())
    branches: dict[str, BranchConfig] = {}
    for name, branch in config.branches.items():
        section = config.settings.branches.get(name)
        if section and section.follows in config.disabled_branches:
            continue
        if branch.inputs == (OPENING,) and section and section.follows:
            if _can_exit_at_opening(config, branches, kinds, dataset):
                branches[name] = branch
        elif branch.inputs == (AUTO,):
            available = {key: kind for key, kind in kinds.items() if key not in excluded}
            branches |= _expand_auto_branch(name, branch, available, text_from_ocr=TEXT not in dataset.inputs)
        else:
            branches[name] = branch
    if not branches:
        raise FusekitError(f"no branch suits the data's inputs ({', '.join(kinds) or 'none'}).")
    removed = [name for name in config.branches if name not in branches]
    config = disable_branches(replace(config, branches=branches), removed)
    # An inactive branch with `follows` is removed, because the saved config omits that key.
    unused = branches.keys() - config.get_active_branches().keys()
    followers = {name for name, section in config.settings.branches.items() if section.follows}
    config = disable_branches(config, [name for name in branches if name in unused & followers])
    for name, branch in config.get_active_branches().items():
        _check_branch_inputs(name, branch, kinds)
    input_names = list_input_names(config)
    columns = ", ".join(name for name in input_names if name in dataset.inputs)
    notes = [f"Columns used: {columns}."] if dataset.is_table else []
    if allows_ocr and config.settings.documents.ocr is False:
        notes.append("The images look like photos, so they are not read. For OCR, set documents.ocr=true.")
    for column in leaking:
        caveat = "The scores mean little unless it is known at prediction"
        consequence = caveat if column in input_names else "It is not used"
        notes.append(f'The column "{column}" gives the label away alone. {consequence}.')
    return config, notes


def disable_branches(config: Config, names: Sequence[str]) -> Config:
    branches = {name: branch for name, branch in config.branches.items() if name not in names}
    return replace(config, branches=branches, disabled_branches=(*config.disabled_branches, *names))


def _can_exit_at_opening(
    config: Config, branches: dict[str, BranchConfig], kinds: dict[str, str], dataset: Dataset
) -> bool:
    """Return whether the model accepts scans without text, and may exit before running full-page OCR."""
    accepts_raw_scans = {IMAGE, TEXT}.issuperset(kinds) or TEXT not in dataset.inputs
    uses_ocr = IMAGE in kinds and config.settings.documents.ocr is not False
    has_text = any(branch.inputs == (TEXT,) for branch in branches.values())
    exits_early = config.settings.predict.early_exit and config.task.component.single_label
    return accepts_raw_scans and uses_ocr and has_text and exits_early


def list_input_names(config: Config) -> list[str]:
    """Return the names of the inputs that the active branches of `config` read."""
    return list(
        dict.fromkeys(
            name
            for branch in config.get_active_branches().values()
            for name in get_source_inputs(branch.inputs)
        )
    )


def _disable_ocr_for_photos(
    config: Config, dataset: Dataset, samples: Sequence[Sample], *, requires_ocr: bool
) -> Config:
    """Disable OCR for a table of photos, unless `documents.ocr` is set or `requires_ocr` is true."""
    settings = config.settings
    is_undecided = (
        settings.documents.ocr is None and not requires_ocr and dataset.is_table and IMAGE in dataset.inputs
    )
    if not (is_undecided and samples and has_photo_majority(samples)):
        return config
    documents = settings.documents.model_copy(update={"ocr": False})
    return replace(config, settings=settings.model_copy(update={"documents": documents}))


def _expand_auto_branch(
    name: str, branch: BranchConfig, kinds: dict[str, str], *, text_from_ocr: bool
) -> dict[str, BranchConfig]:
    takes = branch.encoder.build().takes
    if takes == WORDS:
        return {name: replace(branch, inputs=(WORDS,))} if IMAGE in kinds else {}
    matching = tuple(key for key, kind in kinds.items() if kind == {"values": "value"}.get(takes, takes))
    if text_from_ocr and TEXT in matching and len(matching) > 1:
        # The columns get their own branch, so that they are still used when early exit skips OCR.
        columns = tuple(key for key in matching if key != TEXT)
        return {name: replace(branch, inputs=(TEXT,)), f"{name}_columns": replace(branch, inputs=columns)}
    if takes in ("text", "values") or len(matching) == 1:
        return {name: replace(branch, inputs=matching)} if matching else {}
    return {f"{name}_{key}": replace(branch, inputs=(key,)) for key in matching}


def _check_branch_inputs(name: str, branch: BranchConfig, kinds: dict[str, str]) -> None:
    key, takes = ("branches", name, "input"), branch.encoder.build().takes
    if takes == WORDS:
        if IMAGE not in kinds:
            raise OptionError(key, "words with boxes are read from pages, and the data has none.")
        return
    for input_name in get_source_inputs(branch.inputs):
        if input_name in RESERVED_COLUMNS:
            raise OptionError(
                key, f'"{input_name}" is never fed to an encoder, since it can give the label away.'
            )
        if input_name not in kinds:
            raise OptionError(
                key, f'the data has no input "{input_name}". {format_suggestion(input_name, kinds, "It has")}'
            )
        if kinds[input_name] not in ACCEPTED_INPUT_KINDS[takes]:
            raise OptionError(
                key, f'"{input_name}" holds {kinds[input_name]}s, and {branch.encoder.kind} takes {takes}.'
            )
