"""The interface that all solvers implement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from accelerate import Accelerator

from fusekit.core.config.schema import TrainSection
from fusekit.core.interfaces.tasks import Task
from fusekit.inference.backends.torch_network import TorchNetwork
from fusekit.training.feature_store import FeatureStore
from fusekit.training.loop import EpochMetrics
from fusekit.training.scoring import BranchSubsets, SampleScores


@dataclass(frozen=True)
class SolverContext:
    """Optional services for iterative solvers.

    Attributes:
        accelerator: Shares training steps between processes. With `None`, the solver creates its own.
        checkpoint_path: The file to resume from and to write after every epoch. `None` disables both.
        on_epoch: Called with the metrics of every epoch or iteration.
    """

    accelerator: Accelerator | None = None
    checkpoint_path: Path | None = None
    on_epoch: Callable[[EpochMetrics], None] = field(default=lambda metrics: None)


@dataclass(frozen=True)
class SolverResult:
    """The held-out predictions and training history of a solver.

    Attributes:
        out_of_fold: Scores of the train and validation samples, from fits that excluded their group.
        class_held_out: Scores of the same samples, from fits that excluded their whole class.
    """

    out_of_fold: SampleScores | None = None
    class_held_out: SampleScores | None = None
    history: list[EpochMetrics] = field(default_factory=list)
    best_epoch: int | None = None


class Solver(ABC):
    """Fits a model's weights to `features`, and returns out-of-fold predictions if it has any.

    Attributes:
        fitting_splits: The splits that encoders and the task are fitted on. The solver accepts
            unlabelled data only if they include `UNLABELLED`.
        leave_one_out: Every group is scored by a fit that excluded only that group, so a small data set
            needs no test split.
    """

    name: ClassVar[str]
    fitting_splits: ClassVar[tuple[str, ...]] = ("train",)
    leave_one_out: ClassVar[bool] = False

    def __init__(
        self, task: Task, features: FeatureStore, settings: TrainSection, context: SolverContext
    ) -> None:
        self.task, self.features, self.settings, self.context = task, features, settings, context

    def fit_branch_weights(
        self,
        model: TorchNetwork,
        default_weights: Mapping[str, float],
        optional_branches: Sequence[str],
        select_required: Callable[[list[str]], list[str]],
    ) -> dict[str, float]:
        """Return branch weights that sum to 1, or `{}` if the solver does not weight branches.

        The caller removes the branches of weight 0 from the model that it then passes to `solve`.

        Args:
            default_weights: The starting point of the search.
            optional_branches: The branches that may get weight 0, in descending order of cost.
            select_required: Given the branches of weight 0, returns those that must be kept anyway.
        """
        return {}

    @abstractmethod
    def solve(self, model: TorchNetwork, branch_subsets: BranchSubsets) -> SolverResult:
        """Fit `model` in place. Held-out scores cover every subset in `branch_subsets`."""
