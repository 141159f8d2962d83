import tomllib

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

from fusekit import ConfigError
from fusekit.core.config.layers import ConfigLayers, read_layers
from fusekit.core.config.resolve import build_layers

names = st.sampled_from(["a", "b", "c"])
leaves = st.integers(-9, 9) | st.booleans() | st.text('xy ,="é', max_size=4) | st.lists(st.integers(0, 3))
tables = st.dictionaries(names, st.recursive(leaves, lambda inner: st.dictionaries(names, inner, min_size=1)))


def flatten_table(table, key=()):
    if not isinstance(table, dict):
        return {key: table}
    return {
        path: leaf
        for name, value in table.items()
        for path, leaf in flatten_table(value, (*key, name)).items()
    }


@settings(derandomize=True, deadline=None)
@given(tables, tables)
def test_merge_overrides_given_keys_and_preserves_others(base, layer):
    layers = ConfigLayers()
    layers.merge(base, None)
    layers.merge(layer, None)
    overridden = flatten_table(layer)
    preserved = {
        path: leaf
        for path, leaf in flatten_table(base).items()
        if not any(path[: len(key)] == key[: len(path)] for key in overridden)
    }
    assert flatten_table(layers.values) == preserved | overridden


@settings(derandomize=True, deadline=None)
@given(tables, st.lists(names, min_size=1, max_size=3), leaves)
def test_override_equals_same_key_in_file(base, key, value):
    line = f"{'.'.join(key)} = {tomli_w.dumps({'v': value})[4:]}"
    by_override, by_file = ConfigLayers(), ConfigLayers()
    by_override.merge(base, None)
    by_override.apply_overrides([line])
    by_file.merge(base, None)
    by_file.merge(tomllib.loads(line), None)
    assert by_override.values == by_file.values


@pytest.mark.parametrize(
    "overrides", [["fusion.kind=gated", "fusion.t=2"], ["fusion.t=2", "fusion.kind=gated"]]
)
def test_changing_kind_removes_only_its_options(overrides):
    layers = build_layers({"fusion": {"kind": "alpha_sum", "alphas": {"a": 1}, "width": 8}}, overrides)
    assert layers.values["fusion"] == {"kind": "gated", "t": 2, "width": 8}


def test_table_override_replaces_existing_table():
    layers = build_layers({"fusion": {"alphas": {"a": 0.5, "b": 0.5}}}, ["fusion.alphas={a=1}"])
    assert layers.values["fusion"]["alphas"] == {"a": 1}


def test_paths_resolve_against_their_config_file(tmp_path, monkeypatch):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/a.toml").write_text('[data.source]\npath = "x"\ntexts = "y"\n')
    (tmp_path / "b.toml").write_text('extends = "base/a.toml"\ndata.source.texts = "z"\n')
    monkeypatch.chdir(tmp_path / "base")
    layers = build_layers(tmp_path / "b.toml", ["data.source.extra=w"])
    directories = [
        layers.resolve_path(("data", "source", name), type(tmp_path)()) for name in ("path", "texts", "extra")
    ]
    assert directories == [tmp_path / "base", tmp_path, tmp_path / "base"]


def test_without_data_table_has_lower_priority_than_data_and_overrides():
    config = {"train": {"epochs": 100}, "without_data": {"train": {"epochs": 2}}}
    assert build_layers(config, has_data=False).values["train"]["epochs"] == 2
    assert build_layers(config, has_data=True).values["train"]["epochs"] == 100
    assert build_layers(config, ["train.epochs=7"], has_data=False).values["train"]["epochs"] == 7


def test_config_with_bom_and_crlf_is_parsed(tmp_path):
    (tmp_path / "a.toml").write_bytes("[train]\r\nepochs = 3\r\n".encode("utf-8-sig"))
    assert read_layers(tmp_path / "a.toml").values == {"train": {"epochs": 3}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a = 1".encode("utf-16"), "not UTF-8"),
        ("a = “b”".encode(), "line 1.*straight quotes"),
        (b'extends = "a.toml"', "circular"),
        (b'extends = "gone.toml"', "extends: there is no config file"),
    ],
)
def test_invalid_config_file_error_names_cause(tmp_path, content, message):
    (tmp_path / "a.toml").write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_layers(tmp_path / "a.toml")
