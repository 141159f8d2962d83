import csv
import io
import subprocess
import sys
from statistics import fmean

import numpy as np
import pandas as pd
import pytest

import fusekit
from fusekit import FusekitError, Metric, Task
from fusekit.core.registry import get_plugin_registry
from fusekit.evaluation.reports.comparison_tables import format_comparison
from tests.evaluation.reports.html_parsing import find_by_id, get_table_rows, get_text, parse_report

pytestmark = pytest.mark.usefixtures("warm_cache")

METRICS = {"regression": "mae", "multilabel": "micro_f1", "angle": "degrees"}


class AngleTask(Task):
    """A minimal plugin task with a custom metric."""

    metric = Metric("degrees", "error in degrees", higher_is_better=False)
    outputs = ("angle",)

    def targets(self, labels):
        return np.array(labels, np.float32) / 10

    def loss(self, outputs, targets):
        return (outputs[:, 0] - targets) ** 2

    def answer(self, outputs, calibration):
        return {"angle": 10 * float(outputs[0])}

    def scores(self, answers, labels):
        return np.abs([answer["angle"] for answer in answers] - np.array(labels, float))


def make_table(kind):
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2, 200))
    labels = {
        "regression": np.exp(1.5 * signal + 0.1 * rng.normal(size=200) - 9),
        "angle": (10 * signal + rng.normal(size=200)).round(1),
        "multilabel": ["low" if x < 0 else "high" if x < 0.6 else "high; top" for x in signal],
    }
    return pd.DataFrame({"signal": signal, "noise": noise, "label": labels[kind]})


def make_config(kind):
    return {
        "task": {"kind": kind},
        "data": {"train": 100, "val": 30},
        "branches": {"cells": {"input": "noise", "encoder": {"kind": "tabular"}}},
        "fusion": {"kind": "concat"},
        "train": {"optimizer": "adamw", "epochs": 4, "lr": 0.02},
    }


@pytest.fixture(scope="module")
def sweep_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tasks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(get_plugin_registry(), "registrations", list(get_plugin_registry().registrations))
        fusekit.register("tasks", "angle", AngleTask)
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        for kind in METRICS:
            vary = {"branches.cells.input": ["noise", "signal"]}
            fusekit.sweep(make_config(kind), data=make_table(kind), out=directory / kind, vary=vary)
    return directory


@pytest.mark.parametrize("kind", METRICS)
def test_informative_variant_wins_by_task_metric(sweep_root, kind):
    comparison = fusekit.compare(sweep_root / kind)
    noise_score, signal_score = (
        fmean(run.metrics["test"][METRICS[kind]] for run in item.runs) for item in comparison.variants
    )
    assert comparison.winner is comparison.variants[1] and comparison.winner.difference.verdict == "better"
    assert comparison.winner.difference.mean == pytest.approx(signal_score - noise_score)
    assert comparison.winner.test.interval[0] < signal_score < comparison.winner.test.interval[1]
    [_, row] = csv.DictReader(io.StringIO(format_comparison(comparison, "csv")))
    assert float(row[f"test_{METRICS[kind]}"]) == pytest.approx(signal_score)
    for output_format in ("terminal", "markdown", "latex"):
        assert "ccuracy" not in format_comparison(comparison, output_format)
    assert "ccuracy" not in get_text(parse_report(sweep_root / kind / "report.html"))

    reversed_comparison = fusekit.compare(sweep_root / kind, baseline="signal")
    assert reversed_comparison.variants[0].difference.verdict == "worse"
    assert "the baseline. On test: better than the runner-up" in reversed_comparison.conclusion


def test_small_error_keeps_significant_digits(sweep_root):
    mean = fusekit.compare(sweep_root / "regression").baseline.test.mean
    formatted = get_table_rows(parse_report(sweep_root / "regression/report.html"), "scores")[0][3]
    assert mean < 0.001 and float(formatted) == pytest.approx(mean, rel=1e-3)


def test_per_class_uses_f1_for_multilabel_and_rejects_regression(sweep_root):
    comparison = fusekit.compare(sweep_root / "multilabel")
    [_, row] = csv.DictReader(io.StringIO(format_comparison(comparison, "csv", per_class=True)))
    assert float(row["f1(top)"]) == pytest.approx(
        comparison.winner.runs[0].metrics["test"]["per_class"]["top"]["f1"]
    )
    with pytest.raises(FusekitError, match="no MAE by class"):
        format_comparison(fusekit.compare(sweep_root / "regression"), per_class=True)


def test_run_report_sections_follow_task_metrics(sweep_root):
    runs = {kind: fusekit.compare(sweep_root / kind).winner.runs[0] for kind in METRICS}
    pages = {kind: parse_report(run.directory / "report.html") for kind, run in runs.items()}
    sections = {kind: [item.get("id") for item in page.iter("section")][:-2] for kind, page in pages.items()}
    assert sections == {
        "regression": ["values", "mistakes"],
        "multilabel": ["classes", "mistakes"],
        "angle": ["mistakes"],
    }
    assert [row[0] for row in get_table_rows(pages["multilabel"], "per-class")] == ["high", "low", "top"]
    assert len(list(find_by_id(pages["regression"], "values").iter("circle"))) == 70
    assert f"Coverage{runs['regression'].metrics['test']['coverage']:.1%}" in get_text(pages["regression"])
    errors = [float(row[-1]) for row in get_table_rows(pages["angle"], "mistakes")]
    assert errors == pytest.approx(sorted(runs["angle"].predictions["test"]["score"])[:-13:-1], abs=0.001)


def test_different_metrics_are_rejected_before_training(sweep_root, tmp_path):
    with pytest.raises(FusekitError, match=r"scored by MAE and .* by micro F1"):
        fusekit.compare([sweep_root / "regression", sweep_root / "multilabel"])
    data = make_table("angle").assign(label=[1, 2] * 100)
    with pytest.raises(FusekitError, match=r"scored by MAE and .* by accuracy"):
        vary = {"task.kind": ["regression", "classification"]}
        fusekit.sweep(make_config("regression"), data=data, out=tmp_path / "sweep", vary=vary)
    assert not (tmp_path / "sweep").exists()


def test_reports_require_neither_torch_nor_task_plugin(sweep_root, tmp_path):
    [trial, _] = sorted((sweep_root / "angle/trials").iterdir())
    code = "import sys, fusekit; list(map(fusekit.report, sys.argv[1:])); assert 'torch' not in sys.modules"
    (trial / "report.html").unlink()
    subprocess.run([sys.executable, "-c", code, sweep_root / "angle", trial], check=True)
    assert "Test error in degrees" in get_text(parse_report(trial / "report.html"))


def test_sweep_report_links_to_trial_reports(sweep_root):
    links = [item.get("href") for item in parse_report(sweep_root / "angle/report.html").iter("a")]
    assert len(set(links)) == 2 and all((sweep_root / "angle" / link).is_file() for link in links)
