import tomllib

import pytest

from fusekit.core.config import examples
from fusekit.core.config.layers import get_examples_directory
from fusekit.core.config.resolve import load_config

PAPER_CONFIG = get_examples_directory() / "tobacco_sidetune.toml"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", 'train.epoch: unknown key. Did you mean "epochs"?'),
        ("fusion.kind=alphasum", 'fusion.kind: no fusion named "alphasum". Did you mean "alpha_sum"?'),
        (
            "branches.text.encoder.filter=3",
            'branches.text.encoder.filter: unknown key. Did you mean "filters"?',
        ),
        ("branches.text.frozn=true", 'branches.text.frozn: unknown key. Did you mean "frozen"?'),
        ("branches.base.encoder.model=mobilenetv9", 'branches.base.encoder: timm has no model "mobilenetv9"'),
        (
            "branches.text.input=txet",
            'branches.text.input: the data has no input "txet". Did you mean "text"?',
        ),
        ("branches.text.input=label", "never fed to an encoder"),
        ("branches.text.encoder.vectors.path=gone.bin", "gone.bin"),
        ("fusion.alphas.text=0.6", "sum"),
        ("fusion.alphas={base=0.2, side=0.3, txt=0.5}", "txt"),
        ("train.lr=-1", "train.lr: input should be greater than 0, not -1."),
        ("train.optimizer=lbfgs", "needs every branch frozen"),
        ("data.train=5000", "data.train and data.val ask for 5000"),
        ("ocr.languages", "is not KEY=VALUE"),
    ],
)
def test_invalid_config_exits_with_code_2_before_writing(cli, scans, tmp_path, cache_dir, override, message):
    result = cli("train", PAPER_CONFIG, "--data", scans, "--out", tmp_path / "run", "--set", override)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not [*tmp_path.iterdir(), *cache_dir.iterdir()]


def test_error_names_file_that_set_key(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my.toml").write_text('extends = "recommended"\n[head]\nhiden = 3\n')
    assert cli("train", "my.toml").stderr.startswith("error: my.toml: head.hiden: unknown key.")


def test_source_options_combine_with_data_option(cli, tmp_path):
    rows = "".join(f"café {word} {index},{word}\n" for word in ("noir", "crème") for index in range(6))
    (tmp_path / "t.csv").write_text(f"text,kind\n{rows}", encoding="cp1252")
    options = ["--data", tmp_path / "t.csv", "--set", "data.source.encoding=cp1252"]
    assert cli("train", *options, "--set", "data.source.label=kind", "--out", tmp_path / "run").exit_code == 0
    (tmp_path / "new.csv").write_text("text\ncafé crème\n", encoding="utf-8")
    assert cli("predict", tmp_path / "run", tmp_path / "new.csv").stdout.startswith("crème")


def test_resolved_config_includes_defaults_and_round_trips():
    saved = tomllib.loads(load_config(PAPER_CONFIG).to_toml())
    assert saved["branches"]["text"]["encoder"]["vectors"]["dim"] == 300
    assert load_config(saved).to_dict() == saved


def test_disabled_branch_is_inactive_even_if_alphas_reference_it():
    config = load_config(PAPER_CONFIG, ["branches.text.enabled=false"])
    assert (
        list(config.get_active_branches())
        == list(load_config(config.to_dict()).get_active_branches())
        == ["base", "side"]
    )


@pytest.mark.parametrize("name", examples.list_examples())
def test_example_is_valid_and_equivalent_after_init(cli, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = cli("init", name).stdout.split()[0]
    expected, actual = load_config(get_examples_directory() / f"{name}.toml"), load_config(written)
    assert (actual.settings, actual.fusion.to_dict()) == (expected.settings, expected.fusion.to_dict())


def test_init_does_not_overwrite_modified_file(cli, tmp_path):
    (tmp_path / "my.toml").write_text("mine")
    assert cli("init", tmp_path / "my.toml").exit_code == 2
    assert (tmp_path / "my.toml").read_text() == "mine"
