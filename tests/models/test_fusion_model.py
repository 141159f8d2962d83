"""`FusionModel`, built from modules and from a config."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fusekit
from fusekit.core.config.layers import get_examples_directory
from fusekit.core.config.resolve import load_config
from fusekit.core.registry import get_plugin_registry
from fusekit.models.builder import build_fusion_head
from tests.factories import side_tuning_config

ENCODER_DIMS = {"a": 4, "values": 6}
BUILTIN_FUSIONS = [
    registration.entry.name
    for registration in get_plugin_registry().list_registrations("fusions")
    if registration.package == "fusekit"
]


def build_model(fusion="concat", output_dim=3):
    torch.manual_seed(0)
    encoders = {"a": nn.Linear(2, 4), "values": nn.Linear(5, 6)}
    return fusekit.FusionModel(encoders, encoder_dims=ENCODER_DIMS, fusion=fusion, output_dim=output_dim)


@pytest.fixture
def inputs():
    return {"a": torch.randn(7, 2), "values": torch.randn(7, 5)}


def test_concat_model_equals_linear_layer_over_encodings(inputs):
    model = build_model()
    encodings = torch.cat([model.encoders[0](inputs["a"]), model.encoders[1](inputs["values"])], dim=1)
    torch.testing.assert_close(model(inputs), model.heads["default"](encodings))


@pytest.mark.parametrize("fusion", BUILTIN_FUSIONS)
def test_registered_fusion_backpropagates_to_every_encoder(fusion, inputs):
    model = build_model(fusion)
    logits = model(inputs)
    logits.square().sum().backward()
    assert logits.shape == (7, 3)
    assert all(encoder.weight.grad.any() for encoder in model.encoders)


def test_fusion_module_needs_no_base_class_or_width(inputs):
    class FirstColumns(nn.Module):
        def forward(self, encodings, present):
            return encodings["a"] * encodings["values"][:, :4]

    assert build_model(FirstColumns())(inputs).shape == (7, 3)


def test_masked_rows_equal_omitted_branch(inputs):
    model, mask = build_model("gated"), torch.arange(7) < 3
    expected = torch.cat([model(inputs)[:3], model({"a": inputs["a"]})[3:]])
    with_nan = torch.where(mask[:, None], inputs["values"], torch.nan)
    for rows in (with_nan, inputs["values"][:3]):
        torch.testing.assert_close(model(inputs | {"values": rows}, {"values": mask}), expected)


def test_precomputed_encodings_skip_encoder(inputs):
    model = build_model()
    encodings = {"a": model.encoders[0](inputs["a"]).detach().numpy()}
    torch.testing.assert_close(model({"values": inputs["values"]}, encodings=encodings), model(inputs))


def test_named_heads_return_logits_by_name(inputs):
    model = build_model(output_dim={"label": 3, "price": 1})
    logits, fused = model(inputs), model(inputs, return_fused=True).fused.output
    assert list(logits) == list(model.heads) == ["label", "price"]
    for name, head in model.heads.items():
        torch.testing.assert_close(logits[name], head(fused))


def test_invalid_arguments_are_named_in_errors(inputs):
    with pytest.raises(fusekit.ConfigError, match='Did you mean "concat"'):
        build_model("concatt")
    with pytest.raises(ValueError, match="output_dim=0"):
        build_model(output_dim=0)
    with pytest.raises(ValueError, match="returns logits"):
        build_model("late", {"label": 3, "price": 1})
    with pytest.raises(ValueError, match=r"unknown branches \['c'\]"):
        build_model()(inputs | {"c": inputs["a"]})
    with pytest.raises(ValueError, match="encoder_dims has"):
        fusekit.FusionModel({"a": nn.Identity()}, encoder_dims={"b": 2}, fusion="concat", output_dim=1)
    model = fusekit.FusionModel({"a": nn.Identity()}, encoder_dims={"a": 9}, fusion="concat", output_dim=1)
    with pytest.raises(ValueError, match=r"requires \[batch, 9\]"):
        model({"a": inputs["a"]})


@pytest.mark.parametrize(("hidden", "expected"), [(0, 6_048_778), (512, 6_696_970), (1024, 7_357_962)])
def test_trainable_parameter_count_matches_paper(hidden, expected):
    config_path = get_examples_directory() / "tobacco_sidetune.toml"
    result = fusekit.check(config_path, overrides={"head.hidden": hidden})
    assert result.trainable == expected
    assert [branch["width"] for branch in result.branches] == [1280, 1280, 1536]


def test_builder_projects_only_branch_with_different_width():
    config = load_config(side_tuning_config(), {"head.hidden": 0})
    task = fusekit.Classification()
    task.setup(task.fit(["a", "b"]))
    widths = {"base": 2, "side": 2, "text": 3}
    head = build_fusion_head(config, {name: SimpleNamespace(width=dim) for name, dim in widths.items()}, task)
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.copy_(
                torch.eye(*parameter.shape) if parameter.ndim > 1 else torch.zeros_like(parameter)
            )
    encodings = {"base": [[1.0, 2.0]] * 2, "side": [[10.0, 20.0]] * 2, "text": [[100.0, 200.0, 7.0]] * 2}
    present = {"base": [True, True], "side": [True, True], "text": [True, False]}
    arguments = ({name: torch.tensor(rows) for name, rows in table.items()} for table in (encodings, present))
    assert head(*arguments).outputs.flatten().tolist() == pytest.approx([53.2, 106.4, 6.4, 12.8])
    assert sum(parameter.numel() for parameter in head.parameters()) == (3 * 2 + 2) + (2 * 2 + 2)
