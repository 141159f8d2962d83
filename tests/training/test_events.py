from importlib import import_module

import pytest

import fusekit
from fusekit.core.registry import get_plugin_registry
from tests.factories import frozen_config


def make_text_config(**train):
    config = frozen_config()
    del config["branches"]["image"]
    config["train"] |= {"epochs": 3, **train}
    return config


@pytest.fixture
def recorded_events():
    events = []

    class Listener:
        @fusekit.hookimpl
        def fusekit_training_event(self, event, values):
            events.append((event, values))

    fusekit.register_hooks(Listener())
    yield events
    get_plugin_registry.cache_clear()


@pytest.mark.parametrize("optimizer", ["sgd", "lbfgs"])
def test_hook_receives_config_epoch_metrics_and_final_metrics(recorded_events, scans, tmp_path, optimizer):
    run = fusekit.train(make_text_config(optimizer=optimizer, epochs=5), data=scans, out=tmp_path / "run").run
    assert len(run.history) >= 3
    assert recorded_events == [
        ("start", run.table),
        *(("epoch", metrics) for metrics in run.history),
        ("end", run.metrics),
    ]


def test_lbfgs_history_has_the_loss_after_every_iteration(scans, tmp_path, monkeypatch):
    lbfgs, steps = import_module("torch.optim.lbfgs"), []
    search = lbfgs._strong_wolfe

    def search_with_long_step(function, start, length, *others, **options):
        steps.append(search(function, start, 30 * length, *others, **options))
        return steps[-1]

    monkeypatch.setattr(lbfgs, "_strong_wolfe", search_with_long_step)
    config = make_text_config(epochs=60, cross_validation=0)
    history = fusekit.train(config, data=scans, out=tmp_path / "run").run.history
    assert sum(evaluation_count for *_, evaluation_count in steps) > len(steps)
    assert [metrics["loss"] for metrics in history] == [loss for loss, _, length, _ in steps if length]


def test_tensorboard_logs_match_the_history(scans, tmp_path):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = make_text_config(optimizer="sgd", trackers=["tensorboard"])
    run = fusekit.train(config, data=scans, out=tmp_path / "run").run
    logs = event_accumulator.EventAccumulator(str(run.directory / "logs")).Reload()
    for key in ("loss", "val_accuracy"):
        logged = {scalar.step: scalar.value for scalar in logs.Scalars(key)}
        assert logged == pytest.approx({metrics["epoch"]: metrics[key] for metrics in run.history})
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
