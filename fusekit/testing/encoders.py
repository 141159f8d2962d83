"""Contract check for encoders."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fusekit.core.interfaces.networks import Encoder
from fusekit.core.preparation_loader import load_preparation
from fusekit.models.tokens import TokenEncoder
from fusekit.testing import samples
from fusekit.testing.modules import ModuleChecker, is_close
from fusekit.testing.under_test import ComponentUnderTest, is_identical

TOKEN_COUNT = 4
# Larger parameter noise makes a deep network's activations overflow.
NOISE_SCALE = 1e-3
SAMPLE_FACTORIES: dict[str, Callable[[], Sequence[Any]]] = {
    "text": lambda: samples.TEXTS,
    "image": samples.create_pages,
    "words": lambda: [samples.layout_words(text) for text in samples.TEXTS],
}


def check_encoder(component: str | type, values: Sequence[Any] | None = None, /, **options: Any) -> None:
    """Check an encoder from `fit` through a reload that calls neither `fit` nor `load_pretrained`.

    Args:
        component: A registered name, or the class.
        values: Two or more arguments for `prepare`, preferably of different sizes. The defaults for text,
            images and words each include an empty input.
        **options: The encoder's options.
    """
    subject = ComponentUnderTest("encoders", component, options)
    assert_true, round_trip = subject.assert_true, subject.round_trip_value
    with subject.report_errors("construction"):
        encoder = subject.spec.build()
        encoder.check()
    if values is None:
        assert_true(
            encoder.takes in SAMPLE_FACTORIES, f'it takes "{encoder.takes}", so pass sample `values`.'
        )
        values = SAMPLE_FACTORIES[encoder.takes]()
    assert_true(len(values) > 1, "pass at least two sample `values`.")
    state = subject.check_fit(values)

    def build_for_training() -> Any:
        encoder = subject.spec.build()
        encoder.setup(round_trip(encoder.fit(values), "fit"))
        encoder.load_pretrained()
        return encoder

    def build_for_loading() -> Any:
        encoder = subject.saved.build()
        encoder.setup(state)
        return encoder

    def prepare_sample(encoder: Any, index: int) -> Any:
        with subject.report_errors(f"`prepare` of sample {index}"):
            first, second = (round_trip(encoder.prepare(values[index]), "prepare") for _ in range(2))
        assert_true(is_identical(first, second), "`prepare` is cached, so move its randomness to `augment`.")
        if not encoder.training:
            return first
        augmented = [
            round_trip(encoder.augment(first, np.random.default_rng(0)), "augment") for _ in range(2)
        ]
        assert_true(is_identical(first, second), "`augment` modifies its input in place.")
        assert_true(is_identical(*augmented), "`augment` must draw only from its `rng` argument.")
        return augmented[0]

    def forward(encoder: Any, indices: Sequence[int]) -> Any:
        return encoder(encoder.collate([prepare_sample(encoder, index) for index in indices]))

    checker = ModuleChecker(
        subject, build_for_training, build_for_loading, forward, len(values), noise_scale=NOISE_SCALE
    )
    encoder = checker.run_checks()

    if encoder.token_width:
        _check_tokens(subject, encoder, [prepare_sample(encoder, index) for index in range(len(values))])
        checker.build_for_training = lambda: TokenEncoder(build_for_training(), TOKEN_COUNT)
        checker.build_for_loading = lambda: TokenEncoder(build_for_loading(), TOKEN_COUNT)
        checker.run_checks()

    if subject.saved.registration.entry.preparation:
        with subject.report_errors("building its preparation from the saved options and state"):
            preparation: Any = load_preparation(subject.saved.to_dict(), state, Path())
            actual = round_trip(preparation.collate(list(map(preparation.prepare, values))), "collate")
        encoder = build_for_loading()
        expected = round_trip(encoder.collate(list(map(encoder.prepare, values))), "collate")
        assert_true(is_identical(actual, expected), "the `Entry`'s preparation returns different arrays.")


@torch.no_grad()
def _check_tokens(subject: ComponentUnderTest, encoder: Encoder, prepared: list[Any]) -> None:
    assert_true = subject.assert_true
    batch = encoder.collate(prepared)
    with subject.report_errors("`forward_tokens`, which an encoder with a `token_width` needs"):
        pooled, tokens = encoder.forward_tokens(batch)
        shape, mask = list(tokens.values.shape), tokens.mask
    expected = encoder(batch)
    is_equal = pooled.shape == expected.shape and is_close(pooled, expected)
    assert_true(is_equal, "`forward_tokens` must return the same encoding as `forward`.")
    expected_shape = [len(prepared), *shape[1:2], encoder.token_width]
    assert_true(
        shape == expected_shape, f"its tokens have the shape {shape}, not [batch, tokens, token_width]."
    )
    is_valid_mask = mask.dtype == torch.bool and list(mask.shape) == shape[:2]
    assert_true(is_valid_mask, "the mask of its tokens must be a boolean [batch, tokens].")
    assert_true(mask.any(), "the mask hides every token. It must be true for a token and false for padding.")
