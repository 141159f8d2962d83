import copy
import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from markdown import markdown

import fusekit
from fusekit import FusekitError
from fusekit.evaluation.reports.comparison_tables import format_comparison

VERSION_1 = Path(__file__).parents[1] / "runs/version_1"


def make_predictions(split, is_correct, start_index=0, group_size=1, labels=("a", "b")):
    indices = range(start_index, start_index + len(is_correct))
    return {
        "identity": [f"{split}{index}" for index in indices],
        "group": [f"{split}{index // group_size}" for index in indices],
        "label": [labels[index % 2] for index in indices],
        "confidence": [1.0] * len(is_correct),
        "score": list(map(float, is_correct)),
        "probabilities": [
            [1, 0] if (index % 2 == 0) == correct else [0, 1]
            for index, correct in zip(indices, is_correct, strict=True)
        ],
    }


@pytest.fixture
def write_run(tmp_path):
    """Return a factory for minimal run directories with `val` and `test` correct predictions of 100."""

    def write_directory(kind, val=80, test=80, *, seed=0, fold=0, data="d", fusion=(), history=(), **options):
        directory = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        directory.mkdir()
        config = {
            "data": {"fold": fold, "source": {"path": str(directory)}},
            "fusion": {"kind": kind, **dict(fusion)},
            "train": {"seed": seed},
        }
        info = json.loads((VERSION_1 / "frozen/run.json").read_text()) | {
            "labels": options.get("labels", ["a", "b"]),
            "identity": f"{data}{fold}",
            "parameters": {"trainable": 1234, "frozen": 5},
            "seconds": {"prepare": 100.0, "train": 2.0},
            "stage_seconds": {"read": 0.01, "fusion and head": 0.02},
            "cross_validated": False,
            "hardware": "cpu",
            "skipped": {},
        }
        correct_counts = {
            split: count for split, count in {"val": val, "test": test}.items() if count is not None
        }
        predictions = {
            split: make_predictions(split, np.arange(100) < count, **options)
            for split, count in correct_counts.items()
        }
        (directory / "config.toml").write_text(tomli_w.dumps(config))
        for name, value in {"run": info, "predictions": predictions, "history": list(history)}.items():
            (directory / f"{name}.json").write_text(json.dumps(value))
        return directory

    return write_directory


def test_runs_differing_only_in_seed_form_one_variant(write_run):
    runs = [write_run("concat", test=70 + 2 * seed, seed=seed) for seed in range(3)]
    runs += [write_run("gated", 90, 95, seed=seed, fusion={"temperature": 1.0}) for seed in range(3)]
    comparison = fusekit.compare(runs)
    concat, gated = comparison.variants
    assert (concat.name, gated.name) == ("fusion.kind=concat", "fusion.kind=gated")
    assert gated.settings == {"fusion.kind": "gated", "fusion.temperature": 1.0}
    assert (concat.test.mean, concat.test.spread) == pytest.approx((0.72, 0.02))
    assert (gated.difference.mean, gated.difference.verdict) == (pytest.approx(0.23), "better")
    assert gated.per_class == pytest.approx({"a": 48 / 50, "b": 47 / 50})
    assert (gated.parameters, gated.train_seconds, gated.predict_seconds) == (1234, 2, pytest.approx(0.03))
    assert comparison.winner is gated and not comparison.caveats


def test_winner_is_selected_on_validation_and_tested_on_test(write_run):
    comparison = fusekit.compare(
        [write_run("concat", 70, 80), write_run("gated", 90, 78), write_run("late", 80, 100)]
    )
    assert comparison.winner.name == "fusion.kind=gated"
    assert "no clear difference from fusion.kind=concat" in comparison.conclusion
    assert "compares runs, not methods" in comparison.caveats[0]


def test_p_value_is_corrected_for_multiple_comparisons(write_run):
    runs = [write_run("concat", test=80), write_run("gated", test=86)]
    single = fusekit.compare(runs).variants[1].difference
    multiple = fusekit.compare([*runs, write_run("late"), write_run("attention")]).variants[1].difference
    assert multiple.p == pytest.approx(3 * single.p)
    assert (single.verdict, multiple.verdict) == ("better", "no clear difference")


def test_repeated_seed_counts_as_one_seed(write_run):
    comparison = fusekit.compare(
        [write_run("concat", test=70), write_run("concat", test=80), write_run("gated")]
    )
    assert comparison.baseline.test.by_seed == {0: 0.75} and comparison.baseline.test.spread is None
    assert any("One seed" in caveat for caveat in comparison.caveats)


def test_grouped_documents_are_treated_as_correlated(write_run):
    def get_verdict(size):
        runs = [write_run("concat", test=80, group_size=size), write_run("gated", test=100, group_size=size)]
        return fusekit.compare(runs).variants[1].difference.verdict

    assert (get_verdict(1), get_verdict(10)) == ("better", "no clear difference")


def test_folds_are_pooled_and_must_match(write_run):
    runs = [
        write_run(kind, test=60 + 20 * fold, fold=fold, start_index=100 * fold)
        for kind in "xy"
        for fold in (0, 1)
    ]
    score = fusekit.compare(runs).baseline.test
    assert (score.count, score.by_seed) == (200, {0: pytest.approx(0.7)})
    with pytest.raises(FusekitError, match="different pages"):
        fusekit.compare(runs[:3])


@pytest.mark.parametrize("options", [{"start_index": 2}, {"labels": ("b", "a")}, {"test": None}])
def test_runs_scored_on_different_documents_are_rejected(write_run, cli, options):
    result = cli("compare", write_run("concat"), write_run("gated", **options))
    assert result.exit_code == 2 and "scored on different pages" in result.stderr


def test_different_training_data_forms_separate_variant(write_run):
    comparison = fusekit.compare([write_run("concat"), write_run("concat", data="more")])
    assert [variant.name for variant in comparison.variants] == ["data=1", "data=2"]


def test_missing_split_is_reported(write_run):
    assert "no test split" in format_comparison(
        fusekit.compare([write_run("x", test=None), write_run("y", test=None)])
    )
    assert fusekit.compare([write_run("x", val=None), write_run("y", val=None)]).winner is None


def test_resumed_run_time_includes_all_epochs(write_run):
    assert fusekit.compare(write_run("x", history=[{"seconds": 3}] * 4)).baseline.train_seconds == 12


def test_baseline_matches_name_value_or_directory(write_run):
    runs = [write_run("concat"), write_run("gated")]
    for baseline in ("fusion.kind=gated", "gated", str(runs[1])):
        assert fusekit.compare(runs, baseline=baseline).baseline.name == "fusion.kind=gated"
    with pytest.raises(FusekitError, match=r"Variants: fusion\.kind=concat, fusion\.kind=gated"):
        fusekit.compare(runs, baseline="late")


def test_false_positive_rate_under_seed_variance_is_at_most_five_percent(write_run):
    runs = [fusekit.Run(write_run(kind, seed=seed)) for kind in "xyz" for seed in range(3)]
    rng, is_significant = np.random.default_rng(0), []
    for _ in range(200):
        latent_scores = {split: rng.normal(1, 1, 100) for split in ("val", "test")}
        for item in runs:
            seed_effect = rng.normal(0, 0.4)
            item.predictions = {
                split: make_predictions(split, (latent_scores[split] + seed_effect > 0).tolist())
                for split in latent_scores
            }
        comparison = fusekit.compare(map(copy.copy, runs))
        is_significant.append(
            any(item.difference.verdict != "no clear difference" for item in comparison.variants[1:])
        )
    assert 0 < np.mean(is_significant) <= 0.05


def test_names_are_escaped_in_every_format(write_run):
    labels = ("=1+1", "[a](b)|<i>_x_ 5% & \\input{y}\x1b\n")
    comparison = fusekit.compare([write_run("x", labels=labels), write_run("y", labels=labels)])
    object.__setattr__(comparison.variants[1], "name", "@SUM(A1)")
    [_, row] = csv.DictReader(io.StringIO(format_comparison(comparison, "csv", per_class=True)))
    assert (row["variant"], float(row["test_accuracy"])) == ("'@SUM(A1)", 0.8)
    assert float(row[f"accuracy({labels[1]})"]) == 0.8
    html = markdown(format_comparison(comparison, "markdown", per_class=True), extensions=["tables"])
    assert html.count("<table>") == 3 and not any(tag in html for tag in ("<a ", "<i>", "<em>"))
    assert (
        r"{[}a{]}(b)\textbar{}\textless{}i\textgreater{}\_x\_ 5\% \& \textbackslash{}input\{y\}"
        in format_comparison(comparison, "latex", per_class=True)
    )
    assert "\x1b" not in format_comparison(comparison, per_class=True)


def test_csv_output_excludes_caveats_and_imports_no_torch(write_run):
    code = "import sys; sys.modules['torch'] = None; from fusekit.cli import main; main()"
    arguments = ["compare", write_run("x"), write_run("y"), "--format", "csv"]
    result = subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=True
    )
    assert [row["verdict"] for row in csv.DictReader(io.StringIO(result.stdout))] == [
        "baseline",
        "no clear difference",
    ]
    assert "One seed" in result.stderr
