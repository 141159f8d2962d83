"""Rescore a document with branches masked, or with one page's input occluded."""

from collections.abc import Callable, Collection, Sequence
from itertools import batched, chain, compress, permutations
from typing import Any

import numpy as np

from fusekit.core.console import progress
from fusekit.core.parallel import map_parallel
from fusekit.data.reader import InputSpec
from fusekit.evaluation.explanation.occlusion import OcclusionEffect
from fusekit.evaluation.explanation.results import BranchShare
from fusekit.inference.encoding import EncodedDocument
from fusekit.inference.postprocessing import format_branch_subset
from fusekit.inference.predictor import Predictor

MAX_EXACT_SHAPLEY_BRANCHES = 6
SAMPLED_PERMUTATION_COUNT = 200


class AblationScorer:
    """Measure ablations of `document` in log-odds of `label`, which do not saturate near probability 1."""

    def __init__(self, predictor: Predictor, document: EncodedDocument, label: str) -> None:
        self.model, self.postprocessor, self.label = predictor.model, predictor.postprocessor, label
        self.task, branches = self.postprocessor.task, self.model.branches
        self.loaded_branches = [branch for branch in branches.values() if branch.name in document.items]
        self.encodings: dict[str, np.ndarray] = {}
        self.masks: dict[str, np.ndarray] = {}
        for name, branch in branches.items():
            self.encodings[name], self.masks[name] = document.stack_encodings(branch)
        self.present_names = [name for name, mask in self.masks.items() if mask.any()]

    def compute_shapley_values(self) -> list[BranchShare]:
        """Average the marginal log-odds of every branch over permutations of the present branches."""
        names, rng = self.present_names, np.random.default_rng(0)
        orders = (
            list(permutations(names))
            if len(names) <= MAX_EXACT_SHAPLEY_BRANCHES
            else [tuple(rng.permutation(names).tolist()) for _ in range(SAMPLED_PERMUTATION_COUNT)]
        )
        subsets = dict.fromkeys(frozenset(order[:size]) for order in orders for size in range(len(names) + 1))
        outputs = list(map(self._score_document, subsets))
        log_odds = dict(zip(subsets, self._compute_log_odds(outputs), strict=True))
        weights = dict.fromkeys(self.model.branches, 0.0)
        for order in orders:
            for index, name in enumerate(order):
                gain = log_odds[frozenset(order[: index + 1])] - log_odds[frozenset(order[:index])]
                weights[name] += gain / len(orders)
        total = sum(max(weight, 0) for weight in weights.values()) or 1.0
        return [
            BranchShare(
                name=name,
                present=name in names,
                skipped=self.model.branches[name] not in self.loaded_branches,
                weight=weight,
                share=max(weight, 0) / total,
                confidence_without=self._compute_masked_confidence(name) if name in names else None,
            )
            for name, weight in weights.items()
        ]

    def compute_occlusion_effects(
        self, page_row: int, input_spec: InputSpec, occlude: Callable[[Any], Any], features: Sequence[Any]
    ) -> list[OcclusionEffect]:
        """Rescore the document with `occlude(feature)` as the `input_spec` input of page `page_row`."""
        affected_branches = [branch for branch in self.loaded_branches if branch.input_spec == input_spec]
        on_other_pages = {name for name, mask in self.masks.items() if np.delete(mask, page_row).any()}
        page_outputs = self._score_pages(self.present_names)

        def score_batch(batch: Sequence[Any]) -> list[tuple[float, float | None]]:
            rows = [page_row] * len(batch)
            encodings = {name: array[rows] for name, array in self.encodings.items()}
            masks = {name: mask[rows] for name, mask in self.masks.items()}
            inputs = list(map(occlude, batch))
            for branch in affected_branches:
                mask = masks[branch.name] = np.array([value is not None for value in inputs])
                encodings[branch.name][:] = 0
                if prepared := [branch.prepare(value) for value in inputs if value is not None]:
                    encodings[branch.name][mask] = branch.encode_inputs(prepared)
            outputs = [
                self.task.pool(np.vstack([page_outputs[:page_row], output, page_outputs[page_row + 1 :]]))
                for output in self.model.score_encodings(encodings, masks).outputs.astype(np.float64)
            ]
            subsets = (
                on_other_pages.union(compress(masks, row)) for row in zip(*masks.values(), strict=True)
            )
            confidences = map(self._compute_confidence, outputs, subsets)
            return list(zip(self._compute_log_odds(outputs), confidences, strict=True))

        batches = list(batched([(), *features], self.model.batch_size))
        title = f"Occluding {', '.join(input_spec.inputs)}"
        results = progress(map_parallel(score_batch, batches), title, len(batches))
        (reference, _), *rest = chain.from_iterable(results)
        # Rounding removes batch-dependent floating-point noise from features that have no effect.
        return [OcclusionEffect(round(reference - value, 4) + 0.0, confidence) for value, confidence in rest]

    def _score_pages(self, branch_names: Collection[str]) -> np.ndarray:
        """Return the [pages, outputs] network outputs with only `branch_names` unmasked."""
        encodings = {name: array * (name in branch_names) for name, array in self.encodings.items()}
        masks = {name: mask & (name in branch_names) for name, mask in self.masks.items()}
        return self.model.score_encodings(encodings, masks).outputs.astype(np.float64)

    def _score_document(self, branch_names: Collection[str]) -> np.ndarray:
        return self.task.pool(self._score_pages(branch_names))

    def _compute_log_odds(self, outputs: Sequence[np.ndarray]) -> list[float]:
        # All ablations use the same calibration, or a temperature change would be attributed to the feature.
        calibration = self.postprocessor.get_calibration(format_branch_subset(self.present_names))
        return self.task.log_odds(np.stack(outputs), self.label, calibration).tolist()

    def _compute_confidence(self, outputs: np.ndarray, branch_names: Collection[str]) -> float | None:
        if not branch_names:
            return None
        answer = self.postprocessor.compute_answer(outputs, format_branch_subset(branch_names))
        return answer["probabilities"][self.label]

    def _compute_masked_confidence(self, masked_name: str) -> float | None:
        branch_names = set(self.present_names) - {masked_name}
        return self._compute_confidence(self._score_document(branch_names), branch_names)
