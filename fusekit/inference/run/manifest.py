"""Schema of `run.json`."""

from typing import Any

from pydantic import BaseModel

from fusekit.core.hooks import RegistryName
from fusekit.core.interfaces.tasks import Metric

RUN_FORMAT = 3


class RunManifest(BaseModel):
    """The metadata of a run. The field names are the keys of `run.json`.

    Attributes:
        format: The run format that the files are stored in.
        fusekit: The package version that saved the run.
        labels: The names of the head's outputs.
        columns: The subset of `inputs` that were table columns in training.
        components: The registry, name and package of each component.
        origins: The `Component.origin` of each pretrained or trained component, by its config key.
        is_bundle: Whether `export --bundle` wrote the run, omitting record ids, labels and predictions.
        threshold: The confidence below which `sort` abstains.
        stages: The branches that each early stage of the cascade adds.
        exit_thresholds: The minimum confidence for an early exit, by branch subset.
        dropped: The configured branches that training pruned.
        closed_form: Whether ridge regression solved the head.
        calibrated: Whether enough records were held out for calibration.
        no_boundaries: Why fitting the boundary model failed, if it did.
        skipped: The error message of each unreadable record, by id.
        identity: A hash of the data and its split.
        text_sources: The number of pages per text source.
        through_ocr: The metric on held-out scans with supplied and with OCR text, or a `reason` for none.
        stage_seconds: The median latency of each pipeline step for one page.
    """

    format: int = RUN_FORMAT
    fusekit: str
    labels: list[str]
    metric: Metric
    inputs: list[str]
    columns: list[str]
    components: list[tuple[RegistryName, str, str]]
    origins: dict[str, str] = {}
    is_bundle: bool = False
    threshold: float
    stages: list[list[str]] = []
    exit_thresholds: dict[str, float] = {}
    dropped: list[str] = []
    closed_form: bool = False
    calibrated: bool = True
    no_boundaries: str | None = None
    parameters: dict[str, int]
    hardware: str
    notes: list[str]
    skipped: dict[str, str]
    identity: str
    text_sources: dict[str, int]
    cross_validated: bool
    best_epoch: int | None = None
    seconds: dict[str, float] = {}
    through_ocr: dict[str, Any] | None = None
    stage_seconds: dict[str, float] = {}

    def describe_missing_boundary_model(self) -> str:
        """Return the user-facing message for a run without a boundary model."""
        cause = f": {self.no_boundaries}" if self.no_boundaries else ""
        return (
            f"The run has not learned where documents start{cause}. It cuts a stack only at separator "
            "sheets and sure changes of class."
        )
