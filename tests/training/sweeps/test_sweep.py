import json
import shutil

import pytest
import tomli_w
from filelock import FileLock

import fusekit
from fusekit import ConfigError, FusekitError
from fusekit.training import plan
from tests.factories import frozen_config, make_scans

pytestmark = pytest.mark.usefixtures("warm_cache")

L2_GRID = {"train.l2": [0.1, 10]}


def make_text_config():
    config = frozen_config()
    del config["branches"]["image"]
    config["train"] |= {"cross_validation": 0, "epochs": 10}
    return config


@pytest.fixture
def started_configs():
    """Record the configs of started trainings. If `error` is set, raise it when `train.l2` is 10."""

    class ConfigLog(list):
        error = None

    class StartListener:
        @fusekit.hookimpl
        def fusekit_training_event(self, event, values):
            if event == "start":
                configs.append(values)
                if configs.error and values["train"]["l2"] == 10:
                    raise configs.error

    configs, listener = ConfigLog(), StartListener()
    fusekit.register_hooks(listener)
    yield configs
    fusekit.core.registry.get_plugin_registry().manager.unregister(listener)


@pytest.fixture
def run_sweep(scans, tmp_path):
    return lambda **options: fusekit.sweep(
        make_text_config(), **{"data": scans, "out": tmp_path / "s"} | options
    )


def test_trial_equals_run_from_train(run_sweep, scans, tmp_path):
    comparison = run_sweep(vary={"fusion.kind": ["concat", "late"]}, seeds=2, baseline="late")
    assert comparison.baseline.name == fusekit.compare(tmp_path / "s").baseline.name == "fusion.kind=late"
    overrides = {"fusion.kind": "late", "train.seed": 1}
    expected = fusekit.train(make_text_config(), data=scans, out=tmp_path / "r", overrides=overrides).run
    trial = comparison.baseline.runs[1]
    assert (trial.table, trial.predictions) == (expected.table, expected.predictions)
    assert comparison.baseline.test.by_seed[1] == expected.metrics["test"]["accuracy"]
    assert "fusion.kind=late" in (tmp_path / "s" / "report.html").read_text()


def test_mixed_solvers_use_same_training_split(run_sweep):
    overrides = {"train.cross_validation": 5, "train.epochs": 1}
    comparison = run_sweep(vary={"train.optimizer": ["auto", "adamw"]}, overrides=overrides)
    assert [variant.runs[0].manifest.cross_validated for variant in comparison.variants] == [False, False]


def test_folds_test_every_document_once(run_sweep):
    [variant] = run_sweep(folds=3).variants
    assert (variant.test.count, [run.metrics["test"]["count"] for run in variant.runs]) == (60, [20] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": ["fusion.kind=concat,gatd"]}, 'Did you mean "gated"'),
        ({"vary": ["branches.text.input=text,title"]}, 'no input "title"'),
        ({"vary": ["train.l2=1,1.0"]}, "the same config"),
        ({"vary": ["data.split_seed=0,1"]}, "different pages"),
        ({"vary": L2_GRID, "baseline": "other"}, "no unique variant"),
        ({"folds": 1}, "folds"),
    ],
)
def test_invalid_trial_fails_before_any_training(run_sweep, started_configs, tmp_path, options, message):
    with pytest.raises(FusekitError, match=message):
        run_sweep(**options)
    assert not started_configs and not (tmp_path / "s").exists()


@pytest.mark.parametrize(
    ("optimizer", "vary"),
    [
        ("auto", {"train.lr": [0.1, 0.01]}),
        ("auto", {"train.epochs": [5, 10]}),
        ("auto", {"fusion.width": [8, 16]}),
        ("lbfgs", {"train.batch_size": [4, 8]}),
        ("lbfgs", {"head.dropout": [0.1, 0.2]}),
        ("adamw", {"train.momentum": [0.5, 0.9]}),
    ],
)
def test_ineffective_key_is_rejected(scans, tmp_path, optimizer, vary):
    overrides = {"train.optimizer": optimizer, "train.cross_validation": 3}
    with pytest.raises(ConfigError, match=f"{next(iter(vary))} has no effect"):
        fusekit.sweep(make_text_config(), data=scans, out=tmp_path / "sweep", vary=vary, overrides=overrides)


def test_validation_lists_data_once(run_sweep, monkeypatch):
    datasets, identify_samples = [], plan.identify_samples
    monkeypatch.setattr(
        plan, "identify_samples", lambda dataset: datasets.append(dataset) or identify_samples(dataset)
    )
    with pytest.raises(ConfigError, match="the same config"):
        run_sweep(vary={"train.l2": [1, 2, 3, 1]}, seeds=5)
    assert len(datasets) == 4 and len(set(map(id, datasets))) == 1


def test_interrupted_sweep_resumes_and_accepts_more_seeds(run_sweep, started_configs, tmp_path):
    started_configs.error = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        run_sweep(vary=L2_GRID)
    assert "not finished" in fusekit.compare(tmp_path / "s").failed["02-l2-10-seed0"]
    started_configs.error = None
    started_configs.clear()
    assert not run_sweep(vary=L2_GRID, seeds=2).failed
    assert [(config["train"]["l2"], config["train"]["seed"]) for config in started_configs] == [
        (10, 0),
        (0.1, 1),
        (10, 1),
    ]


def test_resume_rejects_changed_config_or_data(run_sweep, scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    run_sweep(vary=L2_GRID, data=data)
    with pytest.raises(FusekitError, match=r"train\.epochs changed"):
        run_sweep(vary=L2_GRID, overrides=["train.epochs=5"])
    with pytest.raises(FusekitError, match="the list of trials changed"):
        run_sweep(vary={"train.l2": [0.1]})
    with FileLock(tmp_path / "s" / ".lock"), pytest.raises(FusekitError, match="another process"):
        run_sweep(vary=L2_GRID)
    with pytest.raises(FusekitError, match="the data changed"):
        run_sweep(vary=L2_GRID, data=make_scans(data, 1, first=50))


def test_failed_trial_is_recorded_and_retried(cli, started_configs, scans, tmp_path):
    (tmp_path / "c.toml").write_text(tomli_w.dumps(make_text_config()))
    arguments = (
        "sweep",
        tmp_path / "c.toml",
        "--data",
        scans,
        "--out",
        tmp_path / "s",
        "--vary",
        "train.l2=10,1",
    )
    started_configs.error = MemoryError("too large")
    result = cli(*arguments)
    assert result.exit_code == 1 and "MemoryError: too large" in result.stdout
    assert "train.l2=1 replaces it" in result.stdout
    errors = [trial["error"] for trial in json.loads((tmp_path / "s" / "sweep.json").read_text())["trials"]]
    assert errors == ["MemoryError: too large", None]
    started_configs.error = None
    result = cli(*arguments, "--resume")
    assert result.exit_code == 0 and "no clear difference" in result.stdout and len(started_configs) == 3


def test_record_skipped_by_one_variant_is_excluded_from_all(scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    for page in sorted((data / "letter").glob("*.png"))[:16]:
        page.write_bytes(page.read_bytes()[:300])
    comparison = fusekit.sweep(
        frozen_config(),
        data=data,
        out=tmp_path / "s",
        vary={"branches.image.enabled": [True, False]},
        overrides={"data.skip_unreadable": True, "train.cross_validation": 0},
    )
    multimodal_count, text_count = (
        variant.runs[0].metrics["test"]["count"] for variant in comparison.variants
    )
    assert [variant.test.count for variant in comparison.variants] == [
        multimodal_count,
        multimodal_count,
    ] and multimodal_count < text_count
    assert "could not read" in comparison.caveats[0]


def test_unrelated_output_directory_is_rejected(run_sweep, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(FusekitError, match="not a sweep directory"):
        run_sweep(vary=L2_GRID, out=tmp_path)
    assert (tmp_path / "report.html").read_text() == "mine"
