"""Maps a config to its solver."""

from fusekit.core.config.resolve import Config
from fusekit.core.interfaces.tasks import Task
from fusekit.models.ridge_head import has_closed_form
from fusekit.training.solvers.base import Solver
from fusekit.training.solvers.gradient import GradientSolver
from fusekit.training.solvers.lbfgs import LbfgsSolver
from fusekit.training.solvers.ridge import RidgeSolver


def select_solver(config: Config, task: Task) -> type[Solver]:
    """Return the solver for `train.optimizer`. `"auto"` is ridge regression if it applies, else L-BFGS."""
    if has_closed_form(config, task):
        return RidgeSolver
    return LbfgsSolver if config.settings.train.optimizer in ("lbfgs", "auto") else GradientSolver
