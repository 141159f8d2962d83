"""`Classifier`, the public interface of a trained model, and `load`."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from fusekit.core.config.layers import Overrides
from fusekit.core.config.resolve import BaseConfig, Config, resolve_config
from fusekit.core.interfaces.tasks import Task
from fusekit.core.records import Dataset, Record
from fusekit.data.reader import InputReader
from fusekit.data.sources import DataLike, collect_inputs
from fusekit.inference.cascade import Cascade
from fusekit.inference.columns import resolve_date_order
from fusekit.inference.embedding import Embedding, embed_records
from fusekit.inference.input_validation import validate_dataset
from fusekit.inference.out_of_distribution import OutOfDistributionDetector
from fusekit.inference.postprocessing import Postprocessor
from fusekit.inference.prediction import Part, Prediction
from fusekit.inference.predictor import PredictOptions, Predictor
from fusekit.inference.preprocessing import collate_pages, preprocess_records
from fusekit.inference.run.directory import Run
from fusekit.inference.run.engines import Engine, load_network, require_torch
from fusekit.inference.segmentation.boundary_model import BoundaryModel
from fusekit.inference.segmentation.separators import SeparatorPaths
from fusekit.inference.segmentation.splitter import Splitter

if TYPE_CHECKING:
    from fusekit.models.fusion_model import FusionModel

logger = logging.getLogger(__name__)


class Classifier:
    """A trained model for any task, as `fit`, `train` and `load` return it. It is thread-safe.

    Attributes:
        run: The model's manifest, config, metrics and held-out predictions, from a run directory or memory.
    """

    def __init__(self, run: Run, config: BaseConfig, predictor: Predictor) -> None:
        self.run, self.config, self.predictor = run, config, predictor
        self._has_logged_missing_boundaries = False

    @property
    def task(self) -> Task:
        """The task that converts the network's outputs to answers."""
        return self.predictor.postprocessor.task

    @property
    def engine(self) -> str:
        """The backend and the device, such as `ONNX Runtime on cpu`."""
        return self.predictor.model.engine

    @property
    def labels(self) -> list[str]:
        """The names of the model's outputs, such as its classes, in order."""
        return self.run.labels

    @property
    def metrics(self) -> dict[str, Any]:
        """The metrics of each held-out split at the end of training."""
        return self.run.metrics

    @property
    def threshold(self) -> float:
        """The confidence that reached 95% precision on held-out documents, or a default if none did."""
        return self.run.manifest.threshold

    def predict(
        self, inputs: Any, *, per_page: bool = False, min_confidence: float = 0.0, early_exit: bool = True
    ) -> list[Prediction]:
        """Predict `inputs` in order. An unreadable input gets an `error` and does not affect the others.

        Args:
            inputs: The path of a file, directory or table, a DataFrame, a PIL image, a file's bytes, a dict
                of one record's inputs such as `{"text": "..."}`, or a list of these. A string is a path.
            per_page: Return one prediction per page instead of one per file.
            min_confidence: Abstain below this confidence.
            early_exit: If false, run every branch even if an early stage of the cascade is confident.
        """
        options = PredictOptions(per_page, min_confidence, early_exit)
        return list(self.predictor.stream_predictions(self.records(inputs), options))

    def stream(
        self,
        records: Sequence[Record],
        *,
        per_page: bool = False,
        min_confidence: float = 0.0,
        early_exit: bool = True,
    ) -> Iterator[Prediction]:
        """Yield the predictions for `records` in order as they complete. The options are `predict`'s."""
        return self.predictor.stream_predictions(
            records, PredictOptions(per_page, min_confidence, early_exit)
        )

    def split(
        self, inputs: Any, *, min_confidence: float = 0.0, separators: SeparatorPaths = ()
    ) -> list[Part]:
        """Segment each file of `inputs` into documents, in order. Every page is read, and no file is changed.

        Args:
            inputs: The same types as for `predict`.
            min_confidence: Abstain on parts below this confidence.
            separators: Example files of separator sheets. Sheets with a patch code need none.
        """
        splitter = self.splitter(min_confidence=min_confidence, separators=separators)
        return [part for parts in splitter.split_records(self.records(inputs)) for part in parts]

    def splitter(self, *, min_confidence: float = 0.0, separators: SeparatorPaths = ()) -> Splitter:
        """Create the `Splitter` that `split` uses. Log once if the model has no boundary model."""
        if self.predictor.postprocessor.boundary_model is None and not self._has_logged_missing_boundaries:
            self._has_logged_missing_boundaries = True
            prefix = f"{self.run.directory}: " if self.run.is_saved else ""
            logger.info("%s%s", prefix, self.run.manifest.describe_missing_boundary_model())
        return Splitter(self.predictor, min_confidence, separators)

    def embed(self, inputs: Any) -> list[Embedding]:
        """Return the fusion's output for each document of `inputs`, which has `predict`'s types, in order."""
        return list(embed_records(self.predictor, self.records(inputs)))

    def evaluate(self, data: DataLike) -> dict[str, Any]:
        """Compute metrics on labelled `data`, or on its test split if it has one, excluding training data."""
        from fusekit.inference.scoring import evaluate_run  # It imports SciPy, which is slow to load.

        return evaluate_run(self.run, self.config, self.predictor, data)

    def records(self, inputs: Any) -> list[Record]:
        """Convert `inputs`, which has `predict`'s types, to records without reading their files."""
        datasets = collect_inputs(inputs, self.config.source)
        return [record for dataset in datasets for record in self.admit(dataset)]

    def admit(self, dataset: Dataset) -> list[Record]:
        """Validate that `dataset` has the model's inputs, and return its records."""
        records = validate_dataset(dataset, self.run.manifest, self.predictor.reader)
        return resolve_date_order(records, self.predictor.model.branches.values())

    def to_module(self) -> "FusionModel":
        """Return a copy of the network on the CPU, in evaluation mode. Its outputs are uncalibrated."""
        require_torch("to_module()")
        from fusekit.inference.backends.torch_network import TorchNetwork
        from fusekit.inference.run.weights import copy_model, load_model

        config = self.config if isinstance(self.config, Config) else resolve_config(self.config.layers)
        if isinstance(self.predictor.model, TorchNetwork):
            return copy_model(self.predictor.model, config, self.task).to_module()
        states = self.run.read_fitted_state()["branches"]
        return load_model(self.run, config, states, self.task, "cpu").to_module()

    def preprocess(self, inputs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Convert `inputs` to the `inputs` and `present` tensors of `to_module()`, with one row per page."""
        require_torch("preprocess()")
        import torch

        pages, batch, present = preprocess_records(self.predictor, self.records(inputs)), {}, {}
        for name, branch in self.predictor.model.branches.items():
            arrays, mask = collate_pages(branch, pages)
            tensors = {key: torch.from_numpy(array) for key, array in arrays.items()}
            batch[name], present[name] = tensors.get("", tensors), torch.from_numpy(mask)
        return batch, present


def load(
    run: str | os.PathLike[str],
    *,
    engine: Engine = "auto",
    device: str = "auto",
    cache: bool = False,
    allow_remote: bool = False,
    overrides: Overrides = (),
) -> Classifier:
    """Load a run directory for prediction. Nothing is downloaded.

    Args:
        run: The run directory.
        engine: `onnx` or `torch`. `auto` selects ONNX Runtime on a CPU if the run has graphs.
        device: `cpu`, `cuda` or `mps`. `auto` selects CUDA if it is available, and the CPU otherwise.
        cache: Write the text and encodings of predicted inputs to the content cache.
        allow_remote: Allow an OCR engine that sends pages to another machine.
        overrides: Config keys to change, such as `{"documents.max_pages": 50}`.
    """
    saved_run = Run(run)
    config, state = saved_run.config(overrides), saved_run.read_fitted_state()
    task: Task = config.task.build()
    task.setup(state["task"])
    network = load_network(saved_run, config, state["branches"], task, engine, device)
    postprocessor = Postprocessor(
        task,
        state["calibrations"],
        OutOfDistributionDetector.from_state(state["novelty"]),
        BoundaryModel.from_state(state["boundaries"]) if state.get("boundaries") else None,
    )
    if task.single_label and not postprocessor.is_calibrated:
        logger.info(
            "%s had too few labelled examples to calibrate on, so confidence only ranks its answers.", run
        )
    cascade = Cascade(saved_run.manifest.stages, saved_run.manifest.exit_thresholds)
    specs = [branch.input_spec for branch in network.branches.values()]
    reader = InputReader(specs, config.ocr, config.settings.documents, cache=cache, allow_remote=allow_remote)
    return Classifier(saved_run, config, Predictor(network, postprocessor, cascade, reader))
