import base64
import io
import itertools
import json
import math
import random
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import fusekit
from fusekit.core.registry import get_plugin_registry
from fusekit.evaluation.explanation import occlusion
from fusekit.inference.cascade import Cascade
from tests import chromium
from tests.evaluation.reports.html_parsing import (
    HTML_INJECTION,
    find_by_id,
    get_table_rows,
    get_text,
    parse_report,
)
from tests.factories import COMMON_WORDS, WORDS, make_page, make_scans

browser = chromium.browser


@pytest.fixture(scope="module")
def classifier(trained):
    return fusekit.load(trained)


@pytest.fixture
def register_plugin():
    yield fusekit.register
    get_plugin_registry.cache_clear()


def predict_log_odds(classifier, label, **inputs):
    [answer] = classifier.predict(inputs, early_exit=False)
    return math.log(answer.probabilities[label] / (1 - answer.probabilities[label]))


def train_with_lbfgs(data, out, **branches):
    settings = {"optimizer": "lbfgs", "cross_validation": 0, "ocr_sample": 0, "precision": "float32"}
    return fusekit.train({"branches": branches, "train": settings}, data=data, out=out)


def test_occluding_top_regions_lowers_log_odds_more_than_random_regions(classifier):
    def occlude_regions(page, regions):
        page = page.copy()
        for region in regions:
            page.paste(
                255, [round(edge * size) for edge, size in zip(region.boxes[0], page.size * 2, strict=True)]
            )
        return page

    margins = []
    for label, seed in itertools.product(WORDS, range(100, 104)):
        page, words = make_page(label, seed)
        explanation = fusekit.explain(classifier, {"image": page, "text": words})
        # Blank tiles have zero weight, so they would be a trivial baseline.
        nonblank_regions = [item for item in explanation.evidence if item.kind == "region" and item.weight]
        selections = [
            explanation.strongest("region")[:3],
            *(random.Random(number).sample(nonblank_regions, 3) for number in range(4)),
        ]
        top_odds, *random_odds = (
            predict_log_odds(classifier, label, image=occlude_regions(page, selection), text=words)
            for selection in selections
        )
        margins.append(np.mean(random_odds) - top_odds)
    # Tiles interact, so the margin is only positive on average.
    assert np.mean(margins) > 0.1 and np.median(margins) > 0.1


def test_deleting_top_words_lowers_log_odds_more_than_random_words(classifier):
    for label in WORDS:
        page, _ = make_page(label, 100)
        words = [*WORDS[label][:4], *COMMON_WORDS, "total", "dear", "study"]
        explanation = fusekit.explain(classifier, {"image": page, "text": " ".join(words)})
        top_words = [item.text for item in explanation.strongest("word")[:3]]
        selections = [top_words, *(random.Random(seed).sample(words, 3) for seed in range(6))]
        top_odds, *random_odds = (
            predict_log_odds(
                classifier, label, image=page, text=" ".join(word for word in words if word not in selection)
            )
            for selection in selections
        )
        assert top_odds < np.mean(random_odds)
        assert set(top_words) <= set(WORDS[label])


def test_probabilities_and_word_weight_match_predict(classifier):
    page, _ = make_page("letter", 100)
    explanation = fusekit.explain(classifier, {"image": page, "text": "Dear, thank the dear"})
    [answer] = classifier.predict({"image": page, "text": "Dear, thank the dear"}, early_exit=False)
    assert explanation.probabilities == pytest.approx(answer.probabilities)
    expected_weight = predict_log_odds(classifier, "letter", image=page, text="Dear, thank the dear")
    expected_weight -= predict_log_odds(classifier, "letter", image=page, text="thank the")
    assert {item.text: item.weight for item in explanation.evidence}["dear"] == pytest.approx(
        expected_weight, abs=1e-3
    )
    assert sum(branch.share for branch in explanation.branches) == pytest.approx(1)


def test_early_exit_prediction_is_explained(trained, tmp_path):
    cascaded, (page, _) = fusekit.load(trained), make_page("letter", 100)
    cascaded.predictor.cascade = Cascade([["image"]], {"image": 0.4})
    [early], [full] = cascaded.predict(page), cascaded.predict(page, early_exit=False)
    assert early["early_exit"] and early.confidence != pytest.approx(full.confidence)
    explanation = fusekit.explain(cascaded, page)
    assert explanation.probabilities == pytest.approx(early.probabilities)
    assert explanation.summary.endswith(
        f"{early.confidence:.1%} confidence, mainly because of how the page looks."
    )
    assert {item.kind for item in explanation.evidence} == {"region"} and "skipped" in explanation.notes[0]
    body = parse_report(fusekit.write_explanation(explanation, tmp_path / "why.html"))
    assert [row[2:] for row in get_table_rows(body, "branches")] == [["100.0%", "–"], ["skipped", "–"]]
    assert fusekit.explain(cascaded, page, early_exit=False).confidence == pytest.approx(full.confidence)


def test_confidences_are_computed_over_all_pages(classifier, tmp_path):
    first, second = (make_page("letter", seed)[0] for seed in (100, 101))
    first.save(scan := tmp_path / "a.tif", save_all=True, append_images=[second])

    def predict_probability(words):
        return classifier.predict({"image": scan, "text": words})[0].probabilities["letter"]

    explanation = fusekit.explain(classifier, {"image": scan, "text": "the with\fdear sincerely regards"})
    assert explanation.page == 2 and "parts shown are those of page 2" in explanation.notes[0]
    assert explanation.confidence == pytest.approx(predict_probability("the with\fdear sincerely regards"))
    assert explanation.branches[1].confidence_without == pytest.approx(predict_probability(None))
    [dear] = [item for item in explanation.evidence if item.text == "dear"]
    assert dear.confidence_without == pytest.approx(predict_probability("the with\fsincerely regards"))


def test_blank_page_has_no_label_or_evidence(classifier, tmp_path):
    explanation = fusekit.explain(classifier, Image.new("L", (420, 480), 255))
    page = parse_report(fusekit.write_explanation(explanation, tmp_path / "why.html"))
    assert get_text(page.find("main")) == "The model gives no label, because it found only blank paper."
    assert find_by_id(page, "answer") is None and not explanation.evidence


@pytest.mark.parametrize(
    ("threshold", "expected_prefix"), [(0.4, "The model says"), (1.0, "The model is unsure")]
)
def test_report_starts_with_summary_sentence(trained, tmp_path, threshold, expected_prefix):
    classifier = fusekit.load(trained)
    classifier.run.manifest.threshold = threshold
    explanation = fusekit.explain(classifier, {"image": None, "text": "dear sincerely"})
    page = parse_report(fusekit.write_explanation(explanation, tmp_path / "why.html"))
    summary, (first, second) = get_text(page.find("main/p")), explanation.strongest("word")
    assert summary.startswith(expected_prefix) and "odds" not in get_text(page)
    assert summary.endswith(
        f"“letter” with {explanation.confidence:.1%} confidence, "
        f"mainly because of the words “{first.text}” and “{second.text}”."
    )


def test_long_names_fit_mobile_viewport(browser, classifier, tmp_path):
    page, words = make_page("letter", 100)
    explanation = fusekit.explain(classifier, {"image": page, "text": words})
    long_name = "Rechnungsberichtigungsschreiben_an_die_Versicherungsgesellschaft"
    explanation = replace(
        explanation,
        path=f"{long_name * 2}.png",
        summary=explanation.summary.replace("letter", long_name),
        probabilities={
            f"{long_name} {label}": probability for label, probability in explanation.probabilities.items()
        },
        branches=[replace(item, name=long_name) for item in explanation.branches],
        evidence=[replace(item, text=long_name) for item in explanation.evidence],
    )
    chromium.emulate_screen(browser, 390)
    browser.get(fusekit.write_explanation(explanation, tmp_path / "why.html").as_uri())
    assert chromium.get_horizontal_overflow(browser) == 0


def test_opposing_branch_has_negative_weight_and_absent_branch_zero(classifier):
    page, words = make_page("letter", 100)[0], make_page("invoice", 100)[1]
    explanation = fusekit.explain(classifier, {"image": page, "text": words})
    weights = {branch.name: branch.weight for branch in explanation.branches}
    supporting, opposing = ("image", "text") if explanation.label == "letter" else ("text", "image")
    assert weights[supporting] > 0 > weights[opposing]
    image, text_branch = fusekit.explain(classifier, {"image": None, "text": words}).branches
    assert (image.present, image.share, text_branch.share, text_branch.confidence_without) == (
        False,
        0,
        1,
        None,
    )


def test_plugin_image_encoder_is_attributed_to_its_input_region(register_plugin, tmp_path):
    class CornerEncoder(fusekit.Encoder):
        takes, width = "image", 1

        def prepare(self, value):
            return 10 - 10 * np.asarray(value, np.float32)[-40:, :40].mean(keepdims=True)[0] / 255

        def forward(self, batch):
            return batch

    register_plugin("encoders", "corner", CornerEncoder)
    data = make_scans(tmp_path / "data", 5)
    shutil.rmtree(data / "report")
    for path in data.glob("letter/*.png"):
        page = Image.open(path)
        page.paste(0, (0, 440, 40, 480))
        page.save(path)
    model = train_with_lbfgs(
        data, tmp_path / "run", image={"input": "image", "frozen": True, "encoder": {"kind": "corner"}}
    )
    explanation = fusekit.explain(model, data / "letter/0.png")
    [region] = explanation.strongest("region")
    assert (region.boxes[0][0], region.boxes[0][3]) == (0, 1)
    _, heatmap = parse_report(fusekit.write_explanation(explanation, tmp_path / "why.html")).iter("img")
    alpha = np.asarray(Image.open(io.BytesIO(base64.b64decode(heatmap.get("src").split(",")[1]))))[..., 3]
    assert alpha[-4, 4] > 100 and alpha[:-40].max() == alpha[:, 40:].max() == 0


def test_plugin_word_box_encoder_gets_evidence_with_boxes(register_plugin, tmp_path):
    class WordHeightEncoder(fusekit.Encoder):
        takes, width = "words", 1

        def prepare(self, value):
            return np.float32([sum(10 * word.box[1] - 3 for word in value if word.text == "mark")])

        def forward(self, batch):
            return batch

    class FirstInkEngine(fusekit.OcrEngine):
        def read(self, page):
            top_odds = float((np.asarray(page) < 128).any(1).argmax() / page.height)
            return [
                fusekit.Word("mark", (0.1, top_odds, 0.3, top_odds + 0.05)),
                fusekit.Word("noise", (0, 0, 0.1, 0.1)),
            ]

    register_plugin("encoders", "height", WordHeightEncoder)
    register_plugin("ocr", "first_ink", FirstInkEngine)
    data = make_scans(tmp_path / "data", 5, texts=False)
    shutil.rmtree(data / "letter")
    config = {
        "ocr": {"kind": "first_ink"},
        "branches": {"layout": {"input": "words", "frozen": True, "encoder": {"kind": "height"}}},
        "train": {"optimizer": "lbfgs", "cross_validation": 0},
    }
    explanation = fusekit.explain(
        fusekit.train(config, data=data, out=tmp_path / "run"), data / "report/0.png"
    )
    [word] = explanation.strongest("word")
    assert word.text == "mark" and word.boxes[0][1] == pytest.approx(325 / 480, abs=0.02)
    assert (
        len(
            parse_report(fusekit.write_explanation(explanation, tmp_path / "why.html")).findall(
                ".//figure/div/i"
            )
        )
        == 2
    )


def test_table_row_is_attributed_to_cells(cli, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"price": rng.normal(size=60).round(3), "noise": rng.normal(size=60).round(3)})
    table["label"] = np.where(table.price + rng.normal(0, 0.3, 60) > 0, "dear", "cheap")
    columns = {"input": ["price", "noise"], "frozen": True, "encoder": {"kind": "tabular"}}
    train_with_lbfgs(table, tmp_path / "run", columns=columns)
    (new_table := tmp_path / "new.csv").write_text("price,noise\n-1.5,0.3\n1.5,\n")
    assert "--row" in cli("explain", tmp_path / "run", new_table, "--json").stderr
    first, second = (
        json.loads(cli("explain", tmp_path / "run", new_table, "--json", "--row", number).stdout)
        for number in (1, 2)
    )
    assert (first["label"], second["label"]) == ("cheap", "dear")
    assert [item["text"] for item in first["evidence"]] == ["price = -1.5", "noise = 0.3"]
    assert first["summary"].count("“price = -1.5”") == 1
    assert [item["text"] for item in second["evidence"]] == ["price = 1.5"]


def test_long_text_has_bounded_forward_passes_and_finds_keyword(classifier, monkeypatch):
    branch, lengths = classifier.predictor.model.branches["text"], []
    prepare = branch.prepare
    monkeypatch.setattr(branch, "prepare", lambda value: lengths.append(len(value)) or prepare(value))
    words = [f"x{index:020}" for index in range(5000)]
    words[700] = "sincerely"
    explanation = fusekit.explain(classifier, {"image": None, "text": " ".join(words)})
    assert explanation.strongest("word")[0].text == "sincerely"
    assert len(lengths) < 300 and max(lengths[1:]) <= 20_000
    assert "first 20,000 characters" in explanation.notes[0]


def test_cjk_text_is_attributed_by_character():
    evidence = occlusion.attribute_words(
        "text",
        "請求書 No.7",
        lambda occlude, features: [
            occlusion.OcclusionEffect(8 - len(occlude(feature))) for feature in features
        ],
    )
    assert {item.text: item.weight for item in evidence} == {"請": 1, "求": 1, "書": 1, "no.7": 4}


def test_page_argument_selects_page(classifier, tmp_path):
    (first, first_text), (second, second_text) = make_page("letter", 100), make_page("invoice", 100)
    Image.new("L", first.size, 255).save(tmp_path / "a.tif", save_all=True, append_images=[first, second])
    (tmp_path / "a.txt").write_text(f"\f{first_text}\f{second_text}")
    explanation = fusekit.explain(classifier, tmp_path / "a.tif", page=3)
    assert (explanation.label, explanation.page, explanation.pages, explanation.texts["text"]) == (
        "invoice",
        3,
        3,
        second_text,
    )
    document_explanation = fusekit.explain(classifier, tmp_path / "a.tif")
    assert document_explanation.label == classifier.predict(tmp_path / "a.tif")[0].guess
    assert document_explanation.page == {"letter": 2, "invoice": 3}[document_explanation.label]
    with pytest.raises(fusekit.InputError, match="no page 4"):
        fusekit.explain(classifier, tmp_path / "a.tif", page=4)


def test_explain_writes_nothing_to_cache(trained, cache_dir):
    page, _ = make_page("letter", 100)
    explanation = fusekit.explain(fusekit.load(trained, cache=True), page)
    assert explanation.strongest("word")[0].text in WORDS["letter"]
    assert not [path for path in cache_dir.rglob("*") if path.is_file()]


def test_explain_command_prints_words_and_never_overwrites(cli, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_page("letter", 100)[0].save("scan.png")
    (tmp_path / "scan.txt").write_text(f"sincerely {HTML_INJECTION}")
    (existing_file := tmp_path / "scan.explanation.html").write_text("mine")
    result = cli("explain", trained, "scan.png")
    assert "scan.png: The model says “letter”" in result.stdout and "sincerely" in result.stdout
    assert "scan-2.explanation.html" in result.stderr
    page = parse_report(tmp_path / "scan-2.explanation.html")
    assert get_text(page.find(".//p[@class='marked']")) == f"sincerely {HTML_INJECTION}"
    assert cli("explain", trained, "scan.png", "--out", existing_file).exit_code == 2
    assert existing_file.read_text() == "mine"
    (tmp_path / "broken.png").write_bytes(b"not a scan")
    for name in ("broken.png", "missing.png"):
        result = cli("explain", trained, name)
        assert result.exit_code == 2 and result.stderr.splitlines()[-1].startswith(f"error: {name}: ")
