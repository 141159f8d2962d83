"""Export of a run's network to ONNX, verified on real pages."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusekit.core.errors import FusekitError, InputError
from fusekit.core.options import configure_component
from fusekit.core.storage.atomic import create_directory_atomically
from fusekit.data.sources import DataLike
from fusekit.inference.backends import tracing
from fusekit.inference.backends.onnx_session import create_session, import_onnxruntime, verify_outputs
from fusekit.inference.classifier import Classifier, load
from fusekit.inference.export.description import describe_export
from fusekit.inference.export.feed import Feed, build_feed
from fusekit.inference.export.modules import wrap_branch, wrap_network
from fusekit.inference.postprocessing import format_branch_subset
from fusekit.inference.prediction import strip_label_names
from fusekit.inference.predictor import Predictor
from fusekit.inference.preprocessing import PreparedPage, preprocess_record
from fusekit.inference.run.directory import write_json

MODEL_FILE = "model.onnx"
DESCRIPTION_FILE = "model.json"
SAMPLE_PAGE_COUNT, MAX_SAMPLED_RECORDS = 5, 200
TOLERANCE = 1e-3


def export_onnx(
    run: str | os.PathLike[str],
    to: str | os.PathLike[str],
    *,
    data: DataLike = None,
    allow_remote: bool = False,
) -> dict[str, Any]:
    """Write `model.onnx` and `model.json` if ONNX Runtime reproduces PyTorch, and return the description.

    Args:
        run: The run directory.
        to: A new or empty directory.
        data: Pages to verify on, of the types that `Classifier.predict` takes. Defaults to the training data.
        allow_remote: Allow an OCR engine that sends pages to another machine.
    """
    import_onnxruntime()  # Fails before the export if the result cannot be verified.
    with create_directory_atomically(to, sources=[run]) as staging_directory:
        classifier = load(run, engine="torch", device="cpu", allow_remote=allow_remote)
        predictor, model = classifier.predictor, classifier.predictor.model
        output_keys = list(classifier.task.export(torch.zeros(1, len(classifier.labels)), {}))
        pages = _sample_pages(classifier, data)
        batches = [pages, pages[:1]]
        batches += [
            [pages[0] | dict.fromkeys(names), *pages[-2:]] for names in model.group_modalities().values()
        ]
        expected = [_compute_expected_outputs(predictor, batch, output_keys) for batch in batches]
        exporter = _Exporter(model.branches, pages, batches, staging_directory / MODEL_FILE)
        try:
            traceable = wrap_network(model, predictor.postprocessor, exporter.input_names)
            session, max_error = exporter.export_module(traceable, ["logits", *output_keys], expected)
        except OSError:
            raise
        except Exception as error:
            component, cause = _find_failing_component(classifier, exporter, error)
            raise FusekitError(
                f"{component} cannot be exported to ONNX: {tracing.describe_root_cause(cause)}. "
                "Train with another component, or use `fusekit serve`."
            ) from cause
        description = describe_export(classifier, session, exporter.input_names)
        description["check"] = {
            "pages": len(pages),
            "batch_sizes": sorted(set(map(len, batches))),
            "largest_difference": max_error,
        }
        write_json(staging_directory / DESCRIPTION_FILE, description)
    return description


class _Exporter:
    """Exports modules to `path`, tracing them on `pages` and verifying them on `batches`."""

    def __init__(
        self,
        branches: Mapping[str, Any],
        pages: Sequence[PreparedPage],
        batches: Sequence[Sequence[PreparedPage]],
        path: Path,
    ) -> None:
        self.path, self.feeds = path, [build_feed(branches.values(), batch) for batch in batches]
        self.example: Feed = {}
        self.input_names: dict[str, list[str]] = {}
        self.dynamic_axes: dict[str, list[int]] = {}
        for name, branch in branches.items():
            # Two rows padded to the maximum length, because the exporter treats an axis of size 1 as static.
            example = {key: array[:2] for key, array in build_feed([branch], [*pages, *pages]).items()}
            page_feeds = [build_feed([branch], [page]) for page in pages if page[name] is not None]
            axes = tracing.find_dynamic_axes([example, *page_feeds], is_sequence=branch.takes_sequences)
            self.example |= example
            self.input_names[name] = list(example)
            self.dynamic_axes |= {key: [0, *axes[key]] for key in example}

    def export_module(
        self,
        traceable: tracing.TraceableModule,
        output_names: Sequence[str],
        expected: Sequence[Sequence[np.ndarray]],
    ) -> tuple[Any, float]:
        """Export `traceable`, verify the `expected` outputs per batch, and return the session and error."""
        with tracing.enter_export_mode(traceable):
            program = tracing.export_with_dynamo(
                traceable, self.example, self.dynamic_axes, output_names=output_names
            )
            program.save(self.path)
        session = create_session(self.path)
        errors = []
        for feed, references in zip(self.feeds, expected, strict=True):
            outputs = session.run(None, {node.name: feed[node.name] for node in session.get_inputs()})
            errors.append(verify_outputs(outputs, references, TOLERANCE, min_norm=1))
        return session, max(errors)


def _sample_pages(classifier: Classifier, data: DataLike) -> list[dict[str, Any]]:
    """Sample prepared pages from `data` or the training data, until every branch is present in one."""
    remedy = "Pass pages to verify the export on, with --data."
    if data is not None:
        records = classifier.records(data)
    elif source := classifier.run.table["data"].get("source"):
        try:
            records = classifier.admit(configure_component("sources", source).build().load())
        except FusekitError as error:
            raise FusekitError(f"the run's data.source cannot be loaded ({error}) {remedy}") from None
    else:
        raise FusekitError(f"the run's config has no data.source. {remedy}")
    pages: list[dict[str, Any]] = []
    missing_branches, last_error = set(classifier.predictor.model.branches), ""
    for index in np.random.default_rng(0).permutation(len(records))[:MAX_SAMPLED_RECORDS]:
        try:
            for page in islice(preprocess_record(classifier.predictor, records[index]), SAMPLE_PAGE_COUNT):
                present_branches = {name for name, prepared in page.items() if prepared is not None}
                if len(pages) < SAMPLE_PAGE_COUNT or present_branches & missing_branches:
                    pages.append(dict(page))
                    missing_branches -= present_branches
        except InputError as error:
            last_error = f" ({records[index].id}: {error})"
        if len(pages) >= SAMPLE_PAGE_COUNT and not missing_branches:
            break
    if missing_branches:
        raise FusekitError(
            f"no page has an input for the branch {min(missing_branches)}{last_error}. {remedy}"
        )
    return pages


def _compute_expected_outputs(
    predictor: Predictor, pages: Sequence[PreparedPage], output_keys: Sequence[str]
) -> list[np.ndarray]:
    """Compute the logits and `output_keys` page by page on the prediction path, without `wrap_network`."""
    rows = []
    for page in pages:
        encodings, present = {}, {}
        for name, branch in predictor.model.branches.items():
            is_present = page[name] is not None
            encodings[name] = (
                branch.encode_inputs([page[name]]) if is_present else branch.stack_encodings([None])
            )
            present[name] = np.array([is_present])
        [logits] = predictor.model.score_encodings(encodings, present).outputs
        subset = format_branch_subset(name for name in present if present[name][0])
        answer = predictor.postprocessor.compute_answer(logits, subset)
        rows.append([logits, *(strip_label_names(answer[key]) for key in output_keys)])
    return [np.array(column) for column in zip(*rows, strict=True)]


def _find_failing_component(
    classifier: Classifier, exporter: _Exporter, error: Exception
) -> tuple[str, Exception]:
    """Return the first encoder or adapter that fails to export alone and its error, or else the fusion."""
    model = classifier.predictor.model
    for name, branch in model.branches.items():
        for role, spec, adapter in (
            ("encoder", branch.config.encoder, torch.nn.Identity()),
            ("adapter", branch.config.adapter, model.top.get_adapter(name)),
        ):
            if spec is None:
                continue
            traceable = wrap_branch(branch, exporter.input_names[name], adapter)
            try:
                expected = [traceable.compute_outputs(feed) for feed in exporter.feeds]
                exporter.export_module(traceable, ["encoding"], expected)
            except Exception as component_error:
                return f'the {role} "{spec.kind}" of the branch {name}', component_error
    return f'the fusion "{classifier.run.table["fusion"]["kind"]}"', error
