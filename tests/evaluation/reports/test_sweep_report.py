from dataclasses import replace
from statistics import fmean

import pytest

import fusekit
from fusekit.evaluation.comparison import Difference
from fusekit.evaluation.reports.sweep_report import write_sweep_report
from tests import chromium
from tests.evaluation.reports.html_parsing import (
    HTML_INJECTION,
    find_by_id,
    get_table_rows,
    get_text,
    parse_report,
)
from tests.factories import frozen_config

pytestmark = pytest.mark.usefixtures("warm_cache")

browser = chromium.browser


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory, scans):
    directory = tmp_path_factory.mktemp("sweep")
    config = frozen_config() | {"fusion": {"kind": "alpha_sum", "width": 8}}
    config["train"] |= {"optimizer": "sgd", "epochs": 2, "cross_validation": 0}
    alphas = [{"image": 0.8, "text": 0.2}, {"image": 0.2, "text": 0.8}]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEKIT_CACHE_DIR", str(directory / "cache"))
        vary = {"fusion.alphas": alphas, "head.hidden": [0, 4]}
        fusekit.sweep(config, data=scans, out=directory / "study", vary=vary, seeds=2)
    return directory / "study"


def test_report_shows_variant_means_and_learning_curves(sweep_directory):
    body = parse_report(sweep_directory / "report.html")
    variants = fusekit.compare(sweep_directory).variants
    assert get_text(body.find(".//h1")) == "study"
    for variant, row in zip(variants, get_table_rows(body, "scores"), strict=True):
        assert row[0].startswith(variant.name)
        assert row[3].startswith(f"{fmean(run.metrics['test']['accuracy'] for run in variant.runs):.1%} ±")
    invoice_accuracy = fmean(
        run.metrics["test"]["per_class"]["invoice"]["accuracy"] for run in variants[3].runs
    )
    assert get_table_rows(body, "per-class")[3][1] == f"{100 * invoice_accuracy:.1f}"
    assert len(list(find_by_id(body, "training").iter("polyline"))) == 2 * 4
    assert str(sweep_directory.parent) not in get_text(body)


def test_alpha_chart_has_line_per_other_setting(sweep_directory, tmp_path):
    comparison = fusekit.compare(sweep_directory)
    variants = [
        replace(item, test=replace(item.test, mean=item.alphas["text"])) for item in comparison.variants
    ]
    figure = find_by_id(
        parse_report(write_sweep_report(replace(comparison, variants=variants), tmp_path / "a.html")),
        "alphas",
    )
    assert [get_text(item) for item in figure.iter("li")] == ["head.hidden=0", "head.hidden=4"]
    test_chart = figure.findall(".//svg")[1]
    assert "0.2/0.8 0.8/0.2" in get_text(test_chart)
    for line in test_chart.iter("polyline"):
        # The accuracy was set to the text's alpha, and SVG's y grows downwards.
        left, right = (float(point.split(",")[1]) for point in line.get("points").split())
        assert left < right


def test_verdicts_names_and_failures_are_escaped(sweep_directory, tmp_path):
    comparison = fusekit.compare(sweep_directory)
    worse_variant = replace(
        comparison.variants[1],
        name=HTML_INJECTION,
        alphas=None,
        difference=Difference(-0.05, (-0.08, -0.02), 0.0004, "worse"),
    )
    comparison = replace(
        comparison,
        variants=[comparison.baseline, worse_variant],
        winner=comparison.baseline,
        failed={"trial-9": HTML_INJECTION},
    )
    body = parse_report(write_sweep_report(comparison, tmp_path / "a.html"))
    assert get_table_rows(body, "differences") == [
        [HTML_INJECTION, "", "−5.0", "−8.0 to −2.0", "<0.001", "worse"]
    ]
    assert f"trial-9: {HTML_INJECTION}" in get_text(body.find(".//ul[@class='notes']"))
    assert find_by_id(body, "alphas") is None


def test_long_names_fit_mobile_viewport(browser, sweep_directory, tmp_path):
    comparison = fusekit.compare(sweep_directory)
    long_name = "branches.Rechnungsberichtigungsschreiben.encoder.model=publisher/a_model_with_a_long_name"
    variants = [
        replace(
            item,
            name=f"{long_name}{index}",
            per_class={f"{long_name} {label}": value for label, value in item.per_class.items()},
        )
        for index, item in enumerate(comparison.variants)
    ]
    comparison = replace(comparison, variants=variants, baseline=variants[0], winner=variants[1])
    chromium.emulate_screen(browser, 390)
    browser.get(write_sweep_report(comparison, tmp_path / "a.html").as_uri())
    assert chromium.get_horizontal_overflow(browser) == 0
    verdicts = browser.find_elements("css selector", "td.verdict")
    assert len(verdicts) == 3 and all(cell.rect["x"] + cell.rect["width"] <= 390 for cell in verdicts)


def test_single_run_report_has_no_difference_table(trained, tmp_path):
    body = parse_report(write_sweep_report(fusekit.compare(trained), tmp_path / "a.html"))
    assert len(get_table_rows(body, "scores")) == 1
    assert find_by_id(body, "differences") is None


def test_report_command_accepts_sweep_directory(cli, sweep_directory, tmp_path):
    assert cli("report", sweep_directory, "--out", tmp_path / "a.html").exit_code == 0
    external_report = parse_report(tmp_path / "a.html")
    assert get_table_rows(external_report, "scores") == get_table_rows(
        parse_report(sweep_directory / "report.html"), "scores"
    )
    assert find_by_id(external_report, "trials") is None
    assert "pass one of the runs" in cli("report", sweep_directory, "--with-pages").stderr
