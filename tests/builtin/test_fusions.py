import math

import pytest
import torch
from torch.testing import assert_close

import fusekit
from fusekit.builtin.fusions.alpha_sum import AlphaSum
from fusekit.core.registry import get_plugin_registry

PAPER_ALPHAS = {"base": 0.2, "side": 0.3, "text": 0.5}
ROWS = {"base": [1.0, 2.0], "side": [10.0, 20.0], "text": [100.0, 200.0]}


def create_fusion(kind, branches=ROWS, **options):
    return fusekit.create("fusions", kind, widths=dict.fromkeys(branches, 2), classes=2, **options)


def make_batch(*masks):
    """Build one sample per presence mask in `masks`. In "b-t", the `side` branch is absent."""
    present = {name: torch.tensor([name[0] in mask for mask in masks]) for name in ROWS}
    return {name: torch.tensor(row) * present[name][:, None] for name, row in ROWS.items()}, present


def test_alpha_sum_matches_hand_computed_sums_and_renormalizes():
    fused = create_fusion("alpha_sum", alphas=PAPER_ALPHAS)(*make_batch("bst", "bs-", "--t", "---"))
    assert_close(fused.output, torch.tensor([[53.2, 106.4], [6.4, 12.8], [100, 200], [0, 0]]))
    assert_close(fused.weights["side"], torch.tensor([0.3, 0.6, 0, 0]))


def test_alpha_sum_defaults_to_parameter_free_mean():
    plain = create_fusion("alpha_sum")
    assert_close(plain(*make_batch("bst")).output, torch.tensor([[37.0, 74.0]]))
    assert not list(plain.parameters())


@pytest.mark.parametrize("branch", ROWS)
def test_alpha_of_one_selects_single_branch_exactly(branch):
    alphas = {name: float(name == branch) for name in ROWS}
    assert AlphaSum.uses(list(ROWS), {"alphas": alphas}) == [branch]
    assert create_fusion("alpha_sum", [branch], alphas=alphas)(*make_batch("bst")).output.tolist() == [
        ROWS[branch]
    ]


@pytest.mark.parametrize(
    ("alphas", "message"),
    [
        ({"base": 1, "side": 1, "text": 2}, r"sum to 1, not 4\. .*base = 0.25, side = 0.25, text = 0.5"),
        ({"base": 0, "side": 0, "text": 0}, r"not 0\. .*base = 0.3333"),
        ({"base": 0.2, "side": 0.3, "txt": 0.5}, '"txt", which is not a branch.*base, side, text'),
        ({"base": 0.5, "side": 0.5}, 'omits the branch "text"'),
        ({"base": -0.5, "side": 0.5, "text": 1}, "greater than or equal to 0"),
    ],
)
def test_invalid_alphas_error_includes_remedy(alphas, message):
    with pytest.raises(fusekit.ConfigError, match=message):
        create_fusion("alpha_sum", alphas=alphas)


def test_learned_alphas_start_at_configured_values_and_stay_on_simplex():
    module = create_fusion("alpha_sum", alphas=PAPER_ALPHAS, learn=True)
    assert_close(module(*make_batch("bst")).weights["base"], torch.tensor([0.2]))
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
    for _ in range(30):
        optimizer.zero_grad()
        module(*make_batch("bst")).output.sum().backward()
        optimizer.step()
    alphas = torch.cat(list(module(*make_batch("bst")).weights.values())).detach()
    assert alphas[0] > 0.5 and alphas.min() >= 0
    assert_close(alphas.sum(), torch.tensor(1.0))


def test_concat_uses_configured_branch_order():
    encodings, present = make_batch("b-t")
    assert create_fusion("concat")(dict(reversed(encodings.items())), present).tolist() == [
        [1, 2, 0, 0, 100, 200]
    ]


def test_gated_weights_depend_on_sample():
    gated = create_fusion("gated", temperature=2)
    with torch.no_grad():
        # The score of `base` is 2 log 3 if `side` is present.
        gated.gate.weight[0, 2] = 2 * math.log(3) / 10
    fused = gated(*make_batch("bst", "b-t"))
    assert_close(fused.weights["base"], torch.tensor([0.6, 0.5]))
    assert_close(fused.output[:, 0], torch.tensor([0.6 + 2 + 20, 50.5]))


def test_attention_matches_torch_over_present_branches():
    torch.manual_seed(0)
    attention = create_fusion("attention", heads=2, head_width=3)
    torch.nn.init.normal_(attention.score.weight)
    encodings, present = make_batch("b-t")
    encodings = {name: rows / 100 for name, rows in encodings.items()}
    rows = torch.cat([encodings["base"], encodings["text"]])
    projected = torch.stack([attention.projections[0](rows[0]), attention.projections[2](rows[1])])
    heads = [part.reshape(2, 2, 3).transpose(0, 1) for part in projected.chunk(3, dim=1)]
    attended = torch.nn.functional.scaled_dot_product_attention(*heads)
    rows = rows + attention.update(attended.transpose(0, 1).reshape(2, 6))
    assert_close(attention(encodings, present).output, attention.score(rows).T.softmax(1) @ rows)


def test_late_averages_logits_and_masks_branch_losses():
    late = create_fusion("late", ["base", "side"], branch_loss=4)
    for classifier in late.classifiers:
        torch.nn.init.eye_(classifier.weight)
        torch.nn.init.zeros_(classifier.bias)
    fused = late(*make_batch("bs", "-s"))
    assert_close(fused.output, torch.tensor([[5.5, 11], [10, 20]]))
    # The factors cancel: 1/2 of the samples, 1/2 of the branches, and branch_loss=4.
    assert fused.losses["base"](torch.tensor([0, 0])).item() == pytest.approx(math.log(1 + math.e))


@pytest.mark.parametrize(
    "kind", [registration.entry.name for registration in get_plugin_registry().list_registrations("fusions")]
)
def test_branch_names_may_equal_module_attributes(kind):
    names = ["values", "train", "page.1"]
    module = create_fusion(kind, names)
    result = module(dict.fromkeys(names, torch.ones(1, 2)), dict.fromkeys(names, torch.tensor([True])))
    assert getattr(result, "output", result).shape == (1, module.width)
