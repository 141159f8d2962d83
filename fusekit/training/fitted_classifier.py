"""The in-memory model that `fit` returns, and how it is saved."""

import os
from pathlib import Path
from typing import Any

from accelerate import PartialState

from fusekit.data.reader import InputReader
from fusekit.evaluation.reports.run_report import write_run_report
from fusekit.inference.classifier import Classifier
from fusekit.inference.predictor import Predictor
from fusekit.inference.run.directory import InMemoryRun, Run
from fusekit.inference.run.weights import write_run
from fusekit.training import destination, diagnostics
from fusekit.training.distributed import isolate_accelerate_state
from fusekit.training.feature_store import FeatureStore
from fusekit.training.plan import TrainingPlan


class FittedClassifier(Classifier):
    """The result of `fusekit.fit`: a `Classifier` in memory, which `save` writes to a run directory."""

    def __init__(
        self, run: InMemoryRun, predictor: Predictor, plan: TrainingPlan, features: FeatureStore
    ) -> None:
        self._unsaved_run, self._plan, self._features = run, plan, features
        # As in a loaded run, predictions do not write to the cache. Only the diagnostics do.
        self._caching_reader = reader = predictor.reader
        read_only_reader = InputReader(
            reader.input_specs, plan.config.ocr, reader.settings, allow_remote=reader.ocr.allow_remote
        )
        super().__init__(run, run.config(), _replace_reader(predictor, read_only_reader))

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Trace the ONNX graphs, and write the run and its report. Afterwards `run` is the saved run.

        Args:
            path: The run directory to create.
            overwrite: Replace an existing run at `path`, once the new run is complete.
        """
        directory, plan = Path(path), self._plan
        destination.check_destination(directory, resume=False, overwrite=overwrite)
        with isolate_accelerate_state():
            state, identity, sources = PartialState(), plan.compute_identity(), plan.list_data_paths()
            with destination.open_staging_directory(
                directory, identity, state, resume=False, sources=sources
            ) as staging_directory:
                if state.is_main_process:
                    self.write(staging_directory)
        self.run = Run(directory)

    def write(self, directory: Path) -> None:
        """Write the run's files and report into the existing `directory`, without staging or checks."""
        run = self._unsaved_run
        run.manifest = run.manifest.model_copy(update=self._run_diagnostics())
        write_run(directory, run, self.predictor)
        write_run_report(Run(directory))

    def _run_diagnostics(self) -> dict[str, Any]:
        """Return the manifest fields that require OCR or timing measurements."""
        predictor = _replace_reader(self.predictor, self._caching_reader)
        cross_validated = self._unsaved_run.manifest.cross_validated
        return {
            "through_ocr": diagnostics.evaluate_with_ocr(predictor, self._plan, cross_validated),
            "stage_seconds": diagnostics.measure_stage_seconds(predictor, self._features),
        }


def _replace_reader(predictor: Predictor, reader: InputReader) -> Predictor:
    return Predictor(predictor.model, predictor.postprocessor, predictor.cascade, reader)
