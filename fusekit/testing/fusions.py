"""Contract check for fusions."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fusekit.core.interfaces.networks import TokenLimits, Tokens
from fusekit.testing.modules import ModuleChecker, check_gradient, is_close
from fusekit.testing.under_test import ComponentUnderTest

DEFAULT_WIDTHS = {"image": 8, "text": 12, "layout": 5, "price": 3}
CLASS_COUNT = 3


def check_fusion(component: str | type, widths: Mapping[str, int] | None = None, /, **options: Any) -> None:
    """Check a fusion with every subset of its inputs absent, including all of them.

    If it requests tokens, every branch except the second has them.

    Args:
        component: A registered name, or the class.
        widths: The width of each branch. By default, the first one to four of `image`, `text`, `layout` and
            `price` are tried, skipping the sets that `uses` rejects.
        **options: The fusion's options.
    """
    subject = ComponentUnderTest("fusions", component, options)
    defaults = [dict(list(DEFAULT_WIDTHS.items())[:count]) for count in (1, 2, 3, 4)]
    layouts = [dict(widths)] if widths else defaults
    errors = []
    for layout in layouts:
        with subject.report_errors("`uses`"):
            try:
                active = list(subject.spec.component.uses(list(layout), subject.spec.options))
            except ValueError as error:
                errors.append(error)
                continue
        is_subset = active and set(active) <= set(layout)
        subject.assert_true(is_subset, f"`uses` must return a subset of {list(layout)}, not {active}.")
        equal_widths = subject.spec.component.equal_widths
        _check_layout(subject, {branch: layout[active[0] if equal_widths else branch] for branch in active})
    if len(errors) == len(layouts):
        subject.assert_true(False, f"`uses` rejected the branches. Pass widths that it accepts. {errors[0]}")


def _generate_tokens(limits: TokenLimits, present: Tensor, generator: torch.Generator) -> Tokens:
    """Generate normalized, zero-padded sequences of random lengths, empty where `present` is false."""
    lengths = torch.randint(1, limits.tokens + 1, present.shape, generator=generator) * present
    mask = torch.arange(limits.tokens) < lengths[:, None]
    values = functional.normalize(torch.randn(*mask.shape, limits.width, generator=generator), dim=2)
    return Tokens((values * mask[..., None]).requires_grad_(), mask)


def _select_rows(tensors: Mapping[str, Tensor], indices: Sequence[int]) -> dict[str, Tensor]:
    return {branch: tensor[list(indices)] for branch, tensor in tensors.items()}


def _check_layout(subject: ComponentUnderTest, widths: dict[str, int]) -> None:
    assert_true = subject.assert_true
    presence = torch.tensor(list(product([True, False], repeat=len(widths))) * 2)
    present, sample_count = dict(zip(widths, presence.T, strict=True)), len(presence)
    generator = torch.Generator().manual_seed(0)
    encodings = {
        branch: (
            torch.randn(sample_count, width, generator=generator) * present[branch][:, None]
        ).requires_grad_()
        for branch, width in widths.items()
    }
    limits = subject.spec.component.token_limits(subject.spec.options)
    token_branches = [branch for index, branch in enumerate(widths) if limits and index != 1]
    tokens = {branch: _generate_tokens(limits, present[branch], generator) for branch in token_branches}
    arguments = {
        "widths": widths,
        "token_widths": {branch: sequence.values.shape[2] for branch, sequence in tokens.items()},
        "classes": CLASS_COUNT,
        "loss": partial(functional.cross_entropy, reduction="none"),
    }

    def forward(fusion: Any, indices: Sequence[int]) -> Any:
        batch, rows = _select_rows(encodings, indices), list(indices)
        sequences = {branch: Tokens(values[rows], mask[rows]) for branch, (values, mask) in tokens.items()}
        output = fusion(batch, _select_rows(present, indices), *([sequences] if limits else []))
        is_unchanged = all(map(torch.equal, batch.values(), _select_rows(encodings, indices).values()))
        assert_true(is_unchanged, "`forward` modifies its input in place.")
        return output

    builders = partial(subject.spec.build, **arguments), partial(subject.saved.build, **arguments)
    checker = ModuleChecker(subject, *builders, forward, sample_count, CLASS_COUNT)
    fusion = checker.run_checks()
    predict = partial(checker.run_forward, fusion, range(sample_count), "prediction")
    for branch, encoding in encodings.items():
        check_gradient(subject, encoding, f'the branch "{branch}"')
    if limits and len(widths) > 1:
        for branch, (values, _) in tokens.items():
            check_gradient(subject, values, f'the tokens of "{branch}"')
        with torch.no_grad():
            expected = predict().output
            for values, mask in tokens.values():
                values[~mask] = 1
            actual = predict().output
        assert_true(is_close(actual, expected), "padding changes its output. Use the mask of the tokens.")
    if fusion.gives_logits:
        assert_true(fusion.width == CLASS_COUNT, "it sets `gives_logits`, so `self.width` must be `classes`.")
    for branch, weight in predict().weights.items():
        assert_true(branch in widths, f'it returns a weight for "{branch}", which is not a branch.')
        assert_true(weight.shape == (sample_count,), f'the weight of "{branch}" must have the shape [batch].')
        assert_true(weight.isfinite().all(), f'the weight of "{branch}" is not finite.')
        # The weights of a sample with no branch present are unconstrained.
        absent = ~present[branch] & presence.any(dim=1)
        assert_true((weight[absent].abs() < 1e-6).all(), f'"{branch}" has a weight where it is absent.')
