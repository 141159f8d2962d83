"""Contract check for adapters."""

from collections.abc import Sequence
from typing import Any

import torch

from fusekit.testing.modules import ModuleChecker, check_gradient
from fusekit.testing.under_test import ComponentUnderTest

IN_WIDTH = 12


def check_adapter(component: str | type, /, **options: Any) -> None:
    """Check an adapter with `fit`, as after a frozen encoder, and without, as after a trainable one.

    Args:
        component: A registered name, or the class.
        **options: The adapter's options.
    """
    subject = ComponentUnderTest("adapters", component, options)
    _check_configuration(subject, out_width=8, fit=True)
    _check_configuration(subject, out_width=None, fit=False)


def _check_configuration(subject: ComponentUnderTest, out_width: int | None, fit: bool) -> None:
    encodings = torch.randn(6, IN_WIDTH, generator=torch.Generator().manual_seed(0)) + 1
    # Include a constant feature, and a zero row such as an empty text may produce.
    encodings[:, 0] = encodings[-1] = 0
    encodings.requires_grad_()

    def build_for_training() -> Any:
        adapter = subject.spec.build(in_width=IN_WIDTH, out_width=out_width)
        if fit:
            adapter.fit(encodings.detach().clone())
        return adapter

    def build_for_loading() -> Any:
        return subject.saved.build(in_width=IN_WIDTH, out_width=out_width)

    def forward(adapter: Any, indices: Sequence[int]) -> Any:
        batch = encodings[list(indices)]
        output = adapter(batch)
        is_unchanged = torch.equal(batch, encodings[list(indices)])
        subject.assert_true(is_unchanged, "`forward` modifies its input in place.")
        return output

    ModuleChecker(subject, build_for_training, build_for_loading, forward, len(encodings)).run_checks()
    check_gradient(subject, encodings, "the encoding")
