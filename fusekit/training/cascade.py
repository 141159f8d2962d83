"""Orders the branches by cost into the stages of an early-exit cascade, and fits its thresholds."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

from fusekit.data.reader import IMAGE, PAGE_IMAGE, PAGE_OPENING, PAGE_TEXT, TEXT, InputReader
from fusekit.inference.backends.torch_branch import TorchBranch
from fusekit.inference.cascade import Cascade
from fusekit.inference.postprocessing import Postprocessor
from fusekit.training.calibration import HeldOutScores, fit_exit_thresholds

# Costs are milliseconds per page on one core. They are constants, so that a model never depends on timing.
OCR_OPENING_COST, OCR_PAGE_COST = 100.0, 300.0
COST_PER_MILLION_PARAMETERS = 2.5
MIN_LARGE_PARAMETERS = 50_000_000
DISTILLED_ENCODER_KIND = "distilled"


def estimate_cost(branch: TorchBranch, reader: InputReader) -> float:
    """Return the cost of `branch` on a raw scan, or 0 if it is cheap enough to run on every page."""
    parameter_count, spec = sum(parameter.numel() for parameter in branch.parameters()), branch.input_spec
    network_cost = COST_PER_MILLION_PARAMETERS * parameter_count / 1e6
    if reader.may_ocr(spec):
        return network_cost + (OCR_OPENING_COST if spec == PAGE_OPENING else OCR_PAGE_COST)
    return network_cost if spec.takes == IMAGE and parameter_count >= MIN_LARGE_PARAMETERS else 0.0


class CascadePlanner:
    """Orders branches by their `estimate_cost`.

    Attributes:
        full_text_branches: Maps a branch that reads only a page's opening to the branch of the full text.
    """

    def __init__(
        self, branches: Sequence[TorchBranch], reader: InputReader, *, early_exit: bool = True
    ) -> None:
        self.branches, self.early_exit = {branch.name: branch for branch in branches}, early_exit
        self.costs = {branch.name: estimate_cost(branch, reader) for branch in branches}
        self.ocr_branches = [branch.name for branch in branches if reader.may_ocr(branch.input_spec)]
        full_text = next((branch.name for branch in branches if branch.input_spec == PAGE_TEXT), None)
        self.full_text_branches = {
            branch.name: full_text for branch in branches if branch.input_spec == PAGE_OPENING and full_text
        }

    def get_default_weights(self) -> dict[str, float]:
        """Return the initial branch weights: 0.5 for small image encoders, else 1. Openings are omitted."""
        weights = {}
        for name, branch in self.branches.items():
            is_small = not self.costs[name] and branch.config.encoder.kind != DISTILLED_ENCODER_KIND
            if name not in self.full_text_branches:
                weights[name] = 0.5 if is_small and branch.input_spec.takes == IMAGE else 1.0
        return weights

    def list_optional_branches(self) -> list[str]:
        """Return the branches of nonzero cost, which a solver may drop, in descending order of cost."""
        names = (name for name in self.get_default_weights() if self.costs[name])
        return sorted(names, key=lambda name: -self.costs[name])

    def list_dropped_branches(self, weights: Mapping[str, float]) -> list[str]:
        """Return the branches with `weights` of 0, followed by the openings of any text among them."""
        dropped = [name for name, weight in weights.items() if not weight]
        return dropped + [name for name, full_text in self.full_text_branches.items() if full_text in dropped]

    def list_exit_sequences(self, names: Sequence[str]) -> list[list[list[str]]]:
        """Return the subsets of `names` that may exit early, in order: for raw scans, and supplied text."""
        sequences = []
        for supplied in ([], self.ocr_branches) if self.early_exit else ():
            subsets = [
                [name for name in names if name in computed or name in supplied]
                for computed in accumulate(self._list_stages(names))
            ]
            unique = [subset for index, subset in enumerate(subsets) if subset not in subsets[:index]]
            sequences.append(
                [subset for subset in unique if len(subset) < len(names) and self._can_exit(subset)]
            )
        return sequences

    def fit_cascade(
        self,
        names: Sequence[str],
        postprocessor: Postprocessor,
        held_out: HeldOutScores | None,
        max_loss: float,
    ) -> Cascade:
        """Return the cascade over the branches `names`, whose exits lose at most `max_loss` accuracy."""
        sequences = self.list_exit_sequences(names)
        cascade = Cascade(self._list_stages(names) if any(sequences) else [])
        if held_out is None:
            return cascade
        for index, subsets in enumerate(sequences):
            thresholds = fit_exit_thresholds(postprocessor, held_out, subsets, max_loss, is_raw=index == 0)
            for subset, threshold in thresholds.items():
                # A subset that occurs in both sequences keeps the higher threshold.
                cascade.thresholds[subset] = max(threshold, cascade.thresholds.get(subset, 0))
        return cascade

    def _list_stages(self, names: Sequence[str]) -> list[list[str]]:
        """Return the branches that every early stage adds. The most expensive branch is in no early stage."""
        cheap = [name for name in names if not self.costs[name]]
        expensive = sorted((name for name in names if self.costs[name]), key=self.costs.__getitem__)
        # A branch that concatenates columns with the OCR text cannot be deferred.
        if any(len(self.branches[name].input_spec.inputs) > 1 for name in expensive):
            return []
        return [stage for stage in [cheap, *([name] for name in expensive)] if stage][:-1]

    def _can_exit(self, names: Sequence[str]) -> bool:
        """Reject a subset of only small, unvalidated image encoders, which are overconfident."""
        image_branches = {name for name, branch in self.branches.items() if branch.input_spec == PAGE_IMAGE}
        if set(names) == image_branches and any(
            self.branches[name].is_validated_on_unlabelled for name in names
        ):
            return True
        return any(self.costs[name] or self.branches[name].input_spec.takes == TEXT for name in names)
