import pytest
import torch
from sklearn.preprocessing import StandardScaler, normalize
from torch.testing import assert_close

import fusekit


def fit_normalize(encodings, **options):
    adapter = fusekit.create("adapters", "normalize", in_width=encodings.shape[1], **options)
    adapter.fit(encodings)
    return adapter


@pytest.fixture
def encodings():
    noise = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
    return noise * torch.tensor([1, 2, 5, 1000]) + torch.tensor([0, -3, 20, 1])


@pytest.mark.parametrize("kind", ["linear", "mlp"])
@pytest.mark.parametrize(("width", "out_width", "expected"), [(3, 5, 3), (None, 5, 5), (None, None, 7)])
def test_width_defaults_to_out_width_then_in_width(kind, width, out_width, expected):
    adapter = fusekit.create("adapters", kind, in_width=7, out_width=out_width, width=width)
    assert adapter(torch.ones(2, 7)).shape == (2, expected) == (2, adapter.width)


def test_linear_parameter_count_matches_paper():
    adapter = fusekit.create("adapters", "linear", in_width=1536, out_width=1280)
    assert sum(parameter.numel() for parameter in adapter.parameters()) == 1536 * 1280 + 1280


def test_mlp_is_not_linear():
    torch.manual_seed(0)
    mlp, rows = fusekit.create("adapters", "mlp", in_width=4).eval(), torch.ones(1, 4)
    assert not torch.allclose(mlp(rows) + mlp(-rows), 2 * mlp(0 * rows), atol=1e-3)


def test_identity_ignores_out_width(encodings):
    assert torch.equal(fusekit.create("adapters", "identity", in_width=4, out_width=9)(encodings), encodings)


def test_normalize_matches_scikit_learn(encodings):
    standard = StandardScaler().fit_transform(encodings.numpy())
    assert_close(fit_normalize(encodings, length=3)(encodings).numpy(), 3 * normalize(standard))
    assert_close(fit_normalize(encodings, length=0)(encodings).numpy(), standard)
    assert_close(fit_normalize(encodings, standardize=False)(encodings).numpy(), normalize(encodings.numpy()))
    assert not list(fit_normalize(encodings).parameters())


@pytest.mark.parametrize("level", [0, 1, 1e4])
def test_rounding_noise_in_a_constant_feature_stays_small(encodings, level):
    encodings[:, 0] = level + encodings[:, 0] * 1e-7 * max(level, 1)
    assert fit_normalize(encodings)(encodings)[:, 0].abs().max() < 1e-3


def test_rounding_noise_in_identical_rows_is_not_amplified(encodings):
    rows = 5 + encodings / encodings.std(dim=0) * 5e-7
    assert fit_normalize(rows)(rows).norm(dim=1).max() < 0.05


@pytest.mark.parametrize("row_count", [0, 1])
def test_normalize_only_scales_without_enough_training_rows(encodings, row_count):
    rows = torch.tensor([[30.0, 0, 40, 0], [0, 0, 0, 0]])
    assert_close(fit_normalize(encodings[:row_count])(rows), rows / 50)
