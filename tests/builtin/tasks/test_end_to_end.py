"""End-to-end tests of the commands with multilabel, regression and plugin tasks."""

import csv
import io
import json
import runpy

import numpy as np
import pandas as pd
import pytest

import fusekit
from fusekit.core.registry import get_plugin_registry
from fusekit.core.scaffold import write_plugin
from tests.training.test_resume import interrupt, weights

pytestmark = pytest.mark.usefixtures("warm_cache")

TOPICS = np.array(["comedy", "drama", "horror", "western"])
FILLER = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
FUSIONS = [
    registration.entry.name
    for registration in get_plugin_registry().list_registrations("fusions")
    if registration.package == "fusekit"
]


def make_table(task, count=160, seed=0):
    """Generate rows whose labels for `task` depend on both columns. Regression targets are log-normal."""
    rng = np.random.default_rng(seed)
    has_topic = rng.random((count, 4)) < 0.4
    has_topic[~has_topic.any(1), 0] = True
    size = rng.normal(size=count).round(3)
    texts = [" ".join([*TOPICS[row], *rng.choice(FILLER, 5)]) for row in has_topic]
    labels = {
        "multilabel": [
            "; ".join([*TOPICS[row], *["long"] * int(x > 0)]) for row, x in zip(has_topic, size, strict=True)
        ],
        "regression": np.exp(3 + has_topic @ [1, -1, 0.5, 0] + 0.7 * size + rng.normal(0, 0.1, count)).round(
            2
        ),
        "grades": 1 + has_topic[:, 1] + 2 * has_topic[:, 2],
    }
    return pd.DataFrame({"text": texts, "size": size, "label": labels[task]})


def make_config(task, optimizer="lbfgs"):
    solver_options = (
        {"cross_validation": 3, "epochs": 40} if optimizer == "lbfgs" else {"epochs": 12, "lr": 0.02}
    )
    return {
        "task": {"kind": task},
        "branches": {
            "text": {
                "input": "text",
                "frozen": True,
                "encoder": {"kind": "tfidf", "width": 24},
                "adapter": {"kind": "normalize", "length": 3},
            },
            "size": {"input": "size", "frozen": optimizer == "lbfgs", "encoder": {"kind": "tabular"}},
        },
        "fusion": {"kind": "concat", "width": 16},
        "train": {"optimizer": optimizer, "precision": "float32", "modality_dropout": 0.1, **solver_options},
    }


def meets_quality_threshold(metrics):
    if "micro_f1" in metrics:
        return metrics["micro_f1"] > 0.8
    prices = make_table("regression", 2000)["label"]
    return metrics["mae"] < 0.6 * (prices - prices.median()).abs().mean()


@pytest.fixture(scope="module", params=["multilabel", "regression"])
def task(request):
    return request.param


@pytest.fixture(scope="module")
def run(task, tmp_path_factory):
    """Train a run and return its directory. `train.csv` and `fresh.csv` are in the parent directory."""
    directory = tmp_path_factory.mktemp(task)
    make_table(task).to_csv(directory / "train.csv", index=False)
    make_table(task, 300, seed=1).to_csv(directory / "fresh.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        return fusekit.train(
            make_config(task), data=directory / "train.csv", out=directory / "run"
        ).run.directory


@pytest.mark.parametrize("optimizer", ["lbfgs", "sgd"])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_every_fusion_learns_with_both_optimisers(task, fusion, optimizer, tmp_path):
    config, overrides = make_config(task, optimizer), {"fusion.kind": fusion}
    config["train"] |= {"batch_size": 32, "epochs": 10, "lr": 0.03} if optimizer == "sgd" else {"epochs": 25}
    trained = fusekit.train(config, data=make_table(task, 360), out=tmp_path / "run", overrides=overrides)
    assert meets_quality_threshold(trained.metrics["test"]), trained.metrics["test"]


def test_resumed_run_matches_uninterrupted_weights(task, tmp_path, monkeypatch):
    config, table = make_config(task, "sgd"), make_table(task)
    config["fusion"]["kind"], config["train"]["epochs"] = "cross_attention", 3
    interrupt(monkeypatch, config, table, tmp_path / "run", after=2)
    for name in ("run", "unbroken"):
        fusekit.train(config, data=table, out=tmp_path / name, resume=True)
    assert weights(tmp_path / "run") == weights(tmp_path / "unbroken")


def test_check_succeeds_and_evaluate_reports_metric(task, run, cli):
    assert cli("check", run / "config.toml", "--data", run.parent / "train.csv").exit_code == 0
    test_path = run.parent / "fresh.csv"
    metrics = json.loads(cli("evaluate", run, "--data", test_path, "--json").stdout)
    assert meets_quality_threshold(metrics)
    metric = fusekit.load(run).task.metric
    assert metric.show(metrics[metric.name]) in cli("evaluate", run, "--data", test_path).stdout
    if task == "regression":
        assert metrics["coverage"] == pytest.approx(0.9, abs=0.07)


def test_predict_formats_agree(task, run, cli):
    def run_predict(file_format):
        return cli("predict", run, run.parent / "fresh.csv", "--format", file_format).stdout

    answer, row = (
        json.loads(run_predict("jsonl").splitlines()[0]),
        next(csv.DictReader(io.StringIO(run_predict("csv")))),
    )
    assert run_predict("table").startswith(fusekit.load(run).task.describe(answer))
    if task == "multilabel":
        assert row["labels"].split("; ") == answer["labels"]
        assert float(row["p(long)"]) == pytest.approx(answer["probabilities"]["long"])
    else:
        assert [float(row[key]) for key in ("low", "high")] == pytest.approx(answer["interval"])
        assert float(row["low"]) < float(row["value"]) < float(row["high"])


@pytest.mark.parametrize("name", ["answers.csv", "answers.jsonl"])
def test_predict_resumes_truncated_output(run, cli, tmp_path, name):
    command = "predict", run, run.parent / "train.csv", "--out", tmp_path / name, "--resume"
    assert cli(*command).exit_code == 0
    complete_lines = (tmp_path / name).read_text().splitlines(keepends=True)
    (tmp_path / name).write_text("".join(complete_lines[:40]) + complete_lines[40][:20])
    assert cli(*command).exit_code == 0
    resumed = (tmp_path / name).read_text().splitlines(keepends=True)
    assert resumed[:40] == complete_lines[:40]
    assert [line.split(",")[0] for line in resumed] == [line.split(",")[0] for line in complete_lines]


def test_onnx_outputs_match_predictions(task, run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    fusekit.export_onnx(run, tmp_path / "onnx")
    classifier, rows = fusekit.load(run), make_table(task, 3, seed=2)
    session = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx")
    key = "probabilities" if task == "multilabel" else "interval"
    [actual] = session.run([key], fusekit.onnx_inputs(classifier, rows))
    expected = pd.DataFrame([answer[key] for answer in classifier.predict(rows)])
    assert actual == pytest.approx(expected.to_numpy(), rel=1e-3, abs=1e-5)


def test_embed_command_matches_api_and_skips_unreadable_file(run, cli, tmp_path):
    table, out = run.parent / "train.csv", tmp_path / "vectors.parquet"
    (tmp_path / "torn.png").write_bytes(b"no picture")
    outcome = cli("embed", run, table, tmp_path / "torn.png", "--out", out)
    assert (outcome.exit_code, "torn.png" in outcome.stderr) == (1, True)
    written, expected = pd.read_parquet(out), fusekit.load(run).embed(table)
    assert list(written["path"]) == [result.path for result in expected]
    assert np.stack(written["embedding"]) == pytest.approx(
        np.stack([result.embedding for result in expected]), abs=1e-5
    )
    assert cli("embed", run, table, "--out", out).exit_code == 2


def test_explain_attributes_label_to_word_or_rejects_regression(task, run):
    row = {"text": "one horror two three", "size": "-2"}
    if task == "regression":
        with pytest.raises(fusekit.FusekitError, match='"regression" predicts no label'):
            fusekit.explain(run, row)
    else:
        explanation = fusekit.explain(run, row)
        assert (explanation.label, explanation.strongest("word")[0].text) == ("horror", "horror")


def test_sort_rejects_task_and_moves_no_files(run, cli, scans, tmp_path):
    outcome = cli("sort", run, scans / "letter", "--to", tmp_path / "sorted")
    assert (outcome.exit_code, "single-label" in outcome.stderr) == (2, True), outcome.stderr
    assert not (tmp_path / "sorted").exists()


@pytest.mark.parametrize("file_format", ["parquet", "jsonl", "csv"])
def test_list_labels_are_parsed_and_rare_labels_are_stratified(file_format, tmp_path):
    table, path = make_table("multilabel"), tmp_path / f"rows.{file_format}"
    table["label"] = [
        [*cell.split("; "), *[f"rare {index % 5}"] * (index < 20)]
        for index, cell in enumerate(table["label"])
    ]
    if file_format == "jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        getattr(table, f"to_{file_format}")(path, index=False)
    trained = fusekit.train(make_config("multilabel"), data=path, out=tmp_path / "run")
    rare = [f"rare {number}" for number in range(5)]
    assert trained.labels == sorted([*TOPICS, "long", *rare])
    assert all(trained.metrics["test"]["per_class"][name]["count"] for name in rare)


def test_spreadsheet_total_row_is_rejected(tmp_path):
    table = make_table("regression")
    table.loc[len(table)] = ["Total", None, table["label"].sum()]
    table.to_excel(tmp_path / "prices.xlsx", index=False)
    with pytest.raises(fusekit.FusekitError, match=r"the last label.*looks like a total"):
        fusekit.train(make_config("regression"), data=tmp_path / "prices.xlsx", out=tmp_path / "run")


def test_class_weights_and_smoothing_shift_probabilities(tmp_path):
    table = make_table("grades").assign(label=["a", "b", "c", "d"] * 40)

    def compute_mean_probability(name, **options):
        config = make_config("classification")
        config["task"] |= options
        config["train"]["cross_validation"], config["data"] = 0, {"val": 0}
        answers = fusekit.train(config, data=table, out=tmp_path / name).predict(table)
        return np.mean([answer["probabilities"]["a"] for answer in answers])

    weighted = compute_mean_probability("weighted", class_weights={"a": 9})
    assert compute_mean_probability("plain") + 0.2 < weighted
    assert compute_mean_probability("smoothed", class_weights={"a": 9}, label_smoothing=0.5) < weighted - 0.05


def test_plugin_task_trains_loads_and_sweeps(tmp_path, request):
    request.addfinalizer(get_plugin_registry.cache_clear)
    write_plugin("tasks", "grades", tmp_path)
    fusekit.register(
        "tasks", "grades", runpy.run_path(tmp_path / "fusekit_grades/component.py")["GradesTask"]
    )
    config, table = make_config("grades"), make_table("grades")
    assert fusekit.train(config, data=table, out=tmp_path / "run").metrics["test"]["grade_error"] < 0.3
    [answer] = fusekit.load(tmp_path / "run").predict({"text": "drama horror one two", "size": "0"})
    assert answer["grade"] == 4
    table.to_csv(tmp_path / "rows.csv", index=False)
    vary = {"branches.text.enabled": [True, False]}
    fusekit.sweep(config, data=tmp_path / "rows.csv", out=tmp_path / "sweep", vary=vary)
    errors = sorted(
        json.loads(path.read_text())["test"]["grade_error"] for path in tmp_path.glob("sweep/**/metrics.json")
    )
    assert errors[0] < 0.3 < errors[-1]
