import base64
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import fusekit
from fusekit.evaluation import reporting
from fusekit.evaluation.reports.charts import Chart, Series, create_axis
from fusekit.evaluation.reports.rendering import redact_paths
from tests import chromium
from tests.evaluation.reports.html_parsing import (
    HTML_INJECTION,
    find_by_id,
    get_table_rows,
    get_text,
    parse_report,
)
from tests.factories import classified, frozen_config, make_page, make_scans, side_tuning_config

browser = chromium.browser


@pytest.fixture
def run_directory(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "mine")


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_test_predictions(run_directory, labels, rows, ids=None):
    """Replace the run's test split with rows of (label index, predicted index, confidence)."""
    probabilities = np.array(
        [
            [
                confidence if index == predicted else (1 - confidence) / (len(labels) - 1)
                for index in range(len(labels))
            ]
            for _, predicted, confidence in rows
        ]
    )
    true_labels = [labels[index] for index, _, _ in rows]
    ids = ids or [f"record-{index}" for index in range(len(rows))]
    extras = {"without": {"image": 0.5, "text": 0.25}, "branch_weights": {"image": 0.3, "text": 0.7}}
    update_json(run_directory / "run.json", labels=labels)
    metrics, predictions = classified(true_labels, probabilities, labels)
    update_json(run_directory / "metrics.json", test=metrics | extras)
    update_json(
        run_directory / "predictions.json",
        test={"id": ids, "identity": ids, **predictions},
    )


def test_training_report_has_run_name_and_no_paths_or_pages(trained, scans):
    body = parse_report(trained / "report.html")
    assert get_text(body.find(".//h1")) == "run"
    assert not body.findall(".//img")
    for private_text in (str(scans), str(trained.parent), "sincerely", ".partial"):
        assert private_text not in (trained / "report.html").read_text(encoding="utf-8")
    assert [row[0] for row in get_table_rows(body, "stages")] == [
        "read",
        "branch image",
        "branch text",
        "fusion and head",
    ]
    assert "L-BFGS" in get_text(find_by_id(body, "training"))
    assert len(find_by_id(body, "training").findall(".//polyline")) == 1


def test_report_metrics_match_hand_computed_values(run_directory):
    write_test_predictions(
        run_directory, ["a", "b"], [(0, 0, 0.9), (0, 0, 0.6), (0, 1, 0.7), (0, 1, 0.95), (1, 1, 0.99)]
    )
    update_json(run_directory / "run.json", threshold=0.8)
    body = parse_report(fusekit.report(run_directory))
    assert get_text(body.find(".//dd")).startswith("60.0%")
    assert get_table_rows(body, "confusion") == [["a", "2", "2"], ["b", "", "1"]]
    assert get_table_rows(body, "per-class") == [
        ["a", "", "50.0%", "100.0%", "0.67", "4"],
        ["b", "", "100.0%", "33.3%", "0.50", "1"],
    ]
    assert get_table_rows(body, "mistakes") == [
        ["record-3", "a", "b", "95.0%"],
        ["record-2", "a", "b", "70.0%"],
    ]
    assert get_table_rows(body, "without")[2] == ["without text", "", "25.0%", "−35.0"]
    assert get_table_rows(body, "weights") == [["image", "", "0.30"], ["text", "", "0.70"]]
    assert "answers 60.0% of records and is right on 66.7%" in get_text(find_by_id(body, "confidence"))


@pytest.mark.parametrize(
    ("threshold", "expected_text"), [(0.8, "is a fallback"), (0.83, "was fitted on held-out")]
)
def test_threshold_is_described_as_fitted_or_fallback(run_directory, threshold, expected_text):
    update_json(run_directory / "run.json", threshold=threshold)
    assert expected_text in get_text(find_by_id(parse_report(fusekit.report(run_directory)), "confidence"))


def test_segmentation_only_run_has_no_misprediction_section(run_directory):
    scores = json.loads((run_directory / "metrics.json").read_text())["test"]
    stacks = {"documents": 9, "multi_page": 4, "f1": 0.9, "cut_right": 0.75, "wrongly_cut": None}
    (run_directory / "metrics.json").write_text(
        json.dumps({"test": scores | {"stacks": stacks, "cut_right": 0.75}})
    )
    body = parse_report(fusekit.report(run_directory))
    assert [row[1] for row in get_table_rows(body, "splitting")] == ["0.900", "75.0%"]
    assert find_by_id(body, "mistakes") is not None
    update_json(run_directory / "run.json", metric=["cut_right", "share of documents cut right", True, True])
    assert find_by_id(parse_report(fusekit.report(run_directory)), "mistakes") is None


def test_report_handles_missing_metrics_and_history(run_directory):
    for name, content in {"metrics": "{}", "predictions": "{}", "history": "[]"}.items():
        (run_directory / f"{name}.json").write_text(content)
    body = parse_report(fusekit.report(run_directory, with_pages=True))
    assert "closed form" in get_text(find_by_id(body, "training")) and find_by_id(body, "mistakes") is None


def test_long_names_fit_mobile_viewport_in_dark_mode(browser, run_directory):
    labels = [f"Rechnungsberichtigungsschreiben of the insurance company {index}" for index in range(10)]
    write_test_predictions(
        run_directory,
        labels,
        [(index, 9 - index, 0.9) for index in range(10)],
        [f"{'x' * 120}{index}" for index in range(10)],
    )
    chromium.emulate_screen(browser, 390, "dark")
    browser.get(fusekit.report(run_directory).as_uri())
    assert chromium.get_horizontal_overflow(browser) == 0
    cells = browser.find_elements(
        "css selector", "#confusion td:last-child, #mistakes tbody tr:first-child td"
    )
    assert all(0 < cell.rect["x"] + cell.rect["width"] <= 390 for cell in cells)
    assert (
        browser.find_element("tag name", "body").value_of_css_property("background-color")
        == "rgba(20, 24, 30, 1)"
    )


def test_labels_ids_and_notes_are_escaped(run_directory):
    labels = [HTML_INJECTION, "請求書 فاتورة"]
    write_test_predictions(
        run_directory, labels, [(0, 1, 0.9), (1, 0, 0.8)], [f"a{HTML_INJECTION}", "caf\udce9.png"]
    )
    update_json(run_directory / "run.json", notes=[f"Note: {HTML_INJECTION}"])
    body = parse_report(fusekit.report(run_directory))
    assert get_table_rows(body, "mistakes") == [
        [f"a{HTML_INJECTION}", *labels, "90.0%"],
        ["caf\\udce9.png", *labels[::-1], "80.0%"],
    ]
    assert get_text(body.find(".//ul[@class='notes']")) == f"Note: {HTML_INJECTION}"


@pytest.mark.parametrize(("count", "expected"), [(50, 50), (51, 1)])
def test_confusion_matrix_is_replaced_by_list_above_class_limit(run_directory, count, expected):
    write_test_predictions(
        run_directory, [f"class {index}" for index in range(count)], [(3, 7, 0.9), (3, 7, 0.8), (4, 4, 0.7)]
    )
    table = get_table_rows(parse_report(fusekit.report(run_directory)), "confusion")
    assert len(table) == expected
    assert [cell for row in table if row[0] == "class 3" for cell in row if cell][-1] == "2"


@pytest.mark.parametrize(
    ("train", "val", "expected_text"),
    [(50, 10, "There is no test split"), (60, 0, "the accuracy is unknown")],
)
def test_report_notes_missing_test_split(scans, tmp_path, train, val, expected_text):
    config = frozen_config()
    del config["branches"]["image"]
    overrides = {"data.train": train, "data.val": val, "train.cross_validation": 0}
    fusekit.train(config, data=scans, out=tmp_path / "run", overrides=overrides)
    body = parse_report(tmp_path / "run" / "report.html")
    assert expected_text in get_text(body.find(".//ul[@class='notes']"))
    assert "Test accuracy" not in get_text(body)
    assert find_by_id(body, "modalities") is None


def test_report_plots_epochs_and_omits_zero_alpha_branch(scans, tmp_path):
    overrides = {"fusion.alphas": {"base": 0.4, "side": 0, "text": 0.6}}
    fusekit.train(side_tuning_config(), data=scans, out=tmp_path / "run", overrides=overrides)
    body = parse_report(tmp_path / "run" / "report.html")
    assert [len(line.get("points").split()) for line in find_by_id(body, "training").iter("polyline")] == [
        3,
        3,
        3,
    ]
    assert get_table_rows(body, "weights") == [["base", "", "0.40"], ["text", "", "0.60"]]
    assert [row[0] for row in get_table_rows(body, "branches")] == ["base", "text"]


def test_with_pages_embeds_excerpts_matched_by_content_hash(cli, tmp_path, cache_dir):
    data = tmp_path / "data"
    make_scans(data / "train", 6)
    make_scans(data / "test", 1, first=50)
    mislabelled, words = make_page("letter", 99)
    mislabelled.save(data / "test/invoice/mislabelled.png")
    (data / "test/invoice/mislabelled.txt").write_text(f"{HTML_INJECTION} {words}")
    report = fusekit.train(frozen_config(), data=data, out=tmp_path / "run").run.directory / "report.html"
    assert "alert(1)" not in report.read_text(encoding="utf-8")
    assert "now contains the pages" in cli("report", tmp_path / "run", "--with-pages").stderr

    moved = data.rename(tmp_path / "moved")
    for file in moved.glob("test/invoice/mislabelled.*"):
        file.rename(file.with_stem("renamed"))
    moved_result = cli("report", tmp_path / "run", "--with-pages")
    assert moved_result.exit_code == 2 and "--data" in moved_result.stderr
    train_result = cli("report", tmp_path / "run", "--with-pages", "--data", moved / "train")
    assert train_result.exit_code == 2 and "none of the run's mispredicted" in train_result.stderr

    shutil.rmtree(cache_dir)
    assert str(report) in cli("report", tmp_path / "run", "--with-pages", "--data", moved).stdout
    assert not cache_dir.exists()
    [card] = [
        element for element in parse_report(report).iter("figure") if "mislabelled.png" in get_text(element)
    ]
    assert get_text(card.find("blockquote")).startswith(HTML_INJECTION)
    thumbnail = Image.open(io.BytesIO(base64.b64decode(card.find("img").get("src").split(",")[1])))
    assert np.abs(np.asarray(thumbnail, int) - np.asarray(mislabelled)).mean() < 3

    cli("report", tmp_path / "run")
    assert not parse_report(report).findall(".//img")


def test_with_pages_message_counts_all_mispredictions(cli, run_directory, monkeypatch):
    write_test_predictions(run_directory, ["a", "b"], [(0, 1, 0.9)] * 34)
    monkeypatch.setattr(
        reporting, "find_excerpts", lambda _, identities, *__, **___: dict.fromkeys(identities)
    )
    assert "12 of the run's 34 mispredictions" in cli("report", run_directory, "--with-pages").stderr


def test_only_default_report_is_replaced_without_overwrite(cli, run_directory, tmp_path):
    existing_file = tmp_path / "mine.html"
    existing_file.write_text("mine")
    assert cli("report", run_directory, "--out", existing_file).exit_code == 2
    (run_directory / "report.html").unlink()
    (run_directory / "report.html").symlink_to(existing_file)
    assert cli("report", run_directory).exit_code == 0
    assert existing_file.read_text() == "mine"
    cli("report", run_directory, "--out", existing_file, "--overwrite")
    assert existing_file.read_bytes() == (run_directory / "report.html").read_bytes()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/A Name/scans (1), old/a.png", "…/a.png"),
        (r"C:\Users\someone\a.png", "…/a.png"),
        ("Skipped: 2 (/home/A Name/a.png, /srv/b.png).", "Skipped: 2 (…/a.png, …/b.png)."),
        ("ocr.path=/opt/x/eng, head.hidden=0", "ocr.path=…/eng, head.hidden=0"),
        *(
            (unchanged, unchanged)
            for unchanged in ("test/memo/a.png", "hf://owner/name", "a / b / c", "timm/resnet50")
        ),
    ],
)
def test_absolute_paths_are_redacted(text, expected):
    assert redact_paths(text) == expected


def test_axis_has_round_ticks_and_projects_points():
    assert [label for _, label in create_axis("", [0.83, 0.97], as_percent=True).ticks] == [
        "80%",
        "85%",
        "90%",
        "95%",
        "100%",
    ]
    assert [label for _, label in create_axis("", [1, 1], as_percent=True).ticks] == ["99%", "100%"]
    line = Series("", [(0, 0), (5, float("nan")), (10, 1)])
    chart = Chart(create_axis("", [0, 10]), create_axis("", [0, 1]), [line], width=172, height=158)
    assert chart.format_points(line) == "54.0,116.0 154.0,16.0"
