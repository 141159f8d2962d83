import pytest

from fusekit import ConfigError
from fusekit.core.config.layers import get_examples_directory, read_layers
from fusekit.core.config.resolve import resolve_config
from fusekit.evaluation.variants import find_variant_index
from fusekit.training.sweeps.trials import expand_trials, parse_vary
from tests.factories import side_tuning_config


def make_trials(table=None, vary=(), overrides=(), **settings):
    layers = read_layers(side_tuning_config() | {"sweep": table or {}})
    return expand_trials(layers, vary, overrides, settings, name="run", has_data=True)[0]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("k=concat, gated", ["concat", "gated"]),
        ("k=0,1e-3,true", [0, 0.001, True]),
        ("k=[3,4],[5]", [[3, 4], [5]]),
        ("k={a=0.5,b=[1,2]},{a=1}", [{"a": 0.5, "b": [1, 2]}, {"a": 1}]),
        ("k='a,b',it's", ["a,b", "it's"]),
    ],
)
def test_commas_inside_value_do_not_split_it(text, values):
    assert parse_vary(text) == ("k", values)


def test_variants_are_crossed_with_grid_and_seeds():
    table = {"variants": {"sum": {}, "cat": {"fusion": {"kind": "concat"}}}, "seeds": 5}
    trials = make_trials(table, ["head.hidden=0,8"], ["train.seed=10"], seeds=2)
    assert [trial.overrides["train.seed"] for trial in trials] == [10] * 4 + [11] * 4
    assert trials[3].variant == "cat, head.hidden=8"
    config = resolve_config(trials[3].layers)
    assert (config.fusion.kind, config.settings.head.hidden) == ("concat", 8)


def test_override_removes_key_from_file_grid():
    trials = make_trials(
        {"vary": {"head": {"hidden": [0, 8]}, "train.lr": [0.1, 0.2]}}, (), ["head.hidden=4"]
    )
    assert [(trial.variant, trial.layers.values["head"]["hidden"]) for trial in trials] == [
        ("train.lr=0.1", 4),
        ("train.lr=0.2", 4),
    ]


def test_listed_seeds_do_not_form_variants():
    trials = make_trials({"seeds": 3}, ["train.seed=7,9"])
    assert [(trial.variant, trial.overrides["train.seed"]) for trial in trials] == [("run", 7), ("run", 9)]


def test_directory_names_are_unique_and_safe():
    names = ["../../up", "/etc/x", "..", "C:\\x", "A", "a", "日本", "x" * 500]
    directory_names = [
        trial.directory_name for trial in make_trials({"variants": {name: {} for name in names}})
    ]
    assert len({directory_name.lower() for directory_name in directory_names}) == len(names)
    assert all(
        directory_name.replace("-", "").isalnum() and len(directory_name) < 100
        for directory_name in directory_names
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to sweep"),
        ({"vary": ["head.hidden"]}, "not KEY=V1,V2"),
        ({"vary": ["head.hidden=0,"]}, "empty value"),
        ({"vary": ["k=[1,2"]}, "not a TOML value"),
        ({"vary": ["k=1", "k=2"]}, "given twice"),
        ({"vary": ["data.fold=0,1"]}, "--folds"),
        ({"vary": ["train.seed=1,1"]}, "different whole numbers"),
        ({"vary": ["train.seed=1,2"], "seeds": 3}, "Drop one"),
        ({"seeds": 0}, "sweep.seeds"),
        ({"seeds": 10**12}, "over the limit"),
        ({"table": {"seed": 3}}, 'Did you mean "seeds"'),
        ({"table": {"vary": {"head.hidden": 8}}}, "write a list"),
    ],
)
def test_invalid_sweep_raises_config_error(arguments, message):
    with pytest.raises(ConfigError, match=message):
        make_trials(**arguments)


@pytest.mark.parametrize(
    ("name", "variants", "count"),
    [("modalities", 4, 12), ("grid", 72, 72), ("sum_vs_concat", 2, 6), ("fusions", 6, 18)],
)
def test_example_sweeps_are_valid(name, variants, count):
    layers = read_layers(get_examples_directory() / "ablations" / f"{name}.toml")
    trials, baseline = expand_trials(layers, (), (), {}, name=name, has_data=True)
    configs = {trial.variant: resolve_config(trial.layers).to_toml() for trial in trials}
    assert (len(set(configs.values())), len(trials)) == (variants, count)
    assert (
        baseline is None
        or list(configs)[find_variant_index(baseline, dict.fromkeys(configs, ()))] == baseline
    )
