import json
import shutil
import subprocess
import sys
from itertools import product

import pytest
from fastapi.testclient import TestClient
from PIL import Image, ImageDraw, ImageFont

import fusekit
from fusekit.apps.serve.app import create_app
from fusekit.inference.cascade import Cascade
from fusekit.inference.segmentation import splitter
from fusekit.training.solvers.ridge import RidgeSolver
from fusekit.training.solvers.ridge_tuning import RidgeHyperparameters
from tests.apps.split.stacks import (
    BLANK_PAGE,
    draw_patch_code,
    get_labelled_ranges,
    make_config,
    make_document,
    make_title_page,
    simulate_scan,
    write_stack,
)
from tests.factories import make_page

STACK_PAGES = [
    *make_document("report", 50),
    *make_document("letter", 51),
    *make_document("letter", 52),
    *make_document("invoice", 53),
]
EXPECTED_RANGES = [(1, 3, "report"), (4, 5, "letter"), (6, 7, "letter"), (8, 8, "invoice")]


@pytest.fixture
def stack_path(tmp_path):
    return write_stack(tmp_path / "post.tif", STACK_PAGES)


def test_stack_is_split_between_documents_of_the_same_class(classifier, stack_path):
    parts = classifier.split(stack_path)
    assert get_labelled_ranges(parts) == EXPECTED_RANGES
    assert {part.path for part in parts} == {str(stack_path)}
    assert all(part.reason is None and 0.5 < part.confidence <= 1 for part in parts)


def test_training_reports_segmentation_metrics(classifier):
    stacks = classifier.metrics["test"]["stacks"]
    assert (stacks["documents"], stacks["multi_page"]) == (24, 16)
    assert stacks["f1"] > 0.95
    assert stacks["cut_and_labelled_right"] > 0.9


def test_single_document_is_uncut_and_matches_predict(classifier, tmp_path):
    file = write_stack(tmp_path / "a.tif", make_document("report", 60))
    [part], [prediction] = classifier.split(file), classifier.predict(file)
    assert get_labelled_ranges([part]) == [(1, 3, "report")]
    assert part.probabilities == pytest.approx(prediction.probabilities)
    assert (prediction.label, prediction.parts) == ("report", [])


def test_predict_reports_multiple_documents_despite_a_confident_early_stage(run, tmp_path):
    classifier = fusekit.load(run)
    classifier.predictor.cascade = Cascade([["image"]], {"image": 0.0, "image + text": 0.0})
    file = write_stack(tmp_path / "a.tif", [make_page("invoice", 60), BLANK_PAGE, make_page("invoice", 61)])
    [prediction] = classifier.predict(file)
    assert prediction.reason == "several documents in one file: page 1 invoice; page 3 invoice"
    assert get_labelled_ranges(prediction.parts) == [(1, 2, "invoice"), (3, 3, "invoice")]
    assert (prediction.label, prediction["early_exit"]) == (None, False)


def test_blank_backs_stay_in_their_part_and_separators_are_listed(classifier, tmp_path):
    patch, custom_separator = (
        (simulate_scan(draw_patch_code("NWNW")), ""),
        (simulate_scan(make_title_page("NEXT DOCUMENT")), "NEXT DOCUMENT"),
    )
    letter, report = make_document("letter", 60), make_document("report", 61)
    pages = [
        BLANK_PAGE,
        letter[0],
        BLANK_PAGE,
        letter[1],
        BLANK_PAGE,
        patch,
        BLANK_PAGE,
        *report,
        custom_separator,
    ]
    make_title_page("NEXT DOCUMENT").save(example := tmp_path / "example.png")
    parts = classifier.split(write_stack(tmp_path / "a.tif", pages), separators=example)
    assert get_labelled_ranges(parts) == [(1, 5, "letter"), (8, 10, "report")]
    assert [part.separators for part in parts] == [[], [6, 7, 11]]


@pytest.mark.parametrize("content", ["print", "photo"])
def test_content_page_with_a_patch_code_starts_a_part_and_is_kept(classifier, tmp_path, content):
    page, text = Image.new("L", (850, 1100), 255), "\n".join(["results of the study and the method"] * 30)
    if content == "print":
        ImageDraw.Draw(page).multiline_text((200, 80), text, 0, ImageFont.load_default(24))
    else:
        page.paste(Image.radial_gradient("L").resize((500, 600)), (250, 200))
    parts = classifier.split(
        write_stack(tmp_path / "a.tif", [make_page("report", 60), (draw_patch_code("WNNW", page), text)])
    )
    assert [(part.pages, part.separators) for part in parts] == [(range(1, 2), []), (range(2, 3), [])]


def test_run_without_a_boundary_model_warns_and_cuts_at_class_changes(trained, tmp_path, cli):
    labels = ["letter", "letter", "invoice"]
    file = write_stack(
        tmp_path / "a.tif", [make_page(label, 60 + index) for index, label in enumerate(labels)]
    )
    result = cli("split", trained, file, "--format", "jsonl")
    assert get_labelled_ranges(map(json.loads, result.stdout.splitlines())) == [
        (1, 2, "letter"),
        (3, 3, "invoice"),
    ]
    assert "has not learned where documents start: that takes 5 training documents" in result.stderr


def test_command_writes_parts_and_continues_after_a_damaged_file(run, stack_path, tmp_path, cli):
    (broken := tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    before = stack_path.read_bytes()
    for _ in range(2):  # The second iteration lists the written parts as inputs.
        result = cli("split", run, tmp_path, "--to", tmp_path / "parts", "--format", "jsonl")
        failure, *lines = map(json.loads, result.stdout.splitlines())
        assert (result.exit_code, failure["path"], get_labelled_ranges(lines)) == (
            1,
            str(broken),
            EXPECTED_RANGES,
        )
    assert "Left out: 4 that were written" in result.stderr
    assert [Image.open(line["file"]).n_frames for line in lines] == [3, 2, 2, 1]
    assert len(list(tmp_path.glob("parts/*.tif"))) == 4
    assert stack_path.read_bytes() == before
    assert "post.tif, pages 4-5" in cli("split", run, stack_path).stdout


def test_splitting_imports_no_torch(run, stack_path, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from fusekit.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "split",
        run,
        stack_path,
        "--to",
        tmp_path / "parts",
        "--format=jsonl",
    ]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert get_labelled_ranges(map(json.loads, result.stdout.splitlines())) == EXPECTED_RANGES


def test_split_endpoint_requires_the_token_and_returns_page_ranges(classifier, stack_path):
    files = [
        ("file", (path.name, path.read_bytes())) for path in (stack_path, stack_path.with_suffix(".txt"))
    ]
    client = TestClient(create_app(classifier, token="secret"))
    assert client.post("/split", files=files).status_code == 401
    response = client.post("/split", files=files, headers={"Authorization": "Bearer secret"})
    assert (response.status_code, get_labelled_ranges(response.json())) == (200, EXPECTED_RANGES)


def test_split_task_learns_boundaries_without_classes(tmp_path, stack_path, cli):
    for seed in range(6):
        for label in ("invoice", "letter", "report"):
            write_stack(tmp_path / "plain" / f"{label}{seed}.tif", make_document(label, seed))
            write_stack(
                tmp_path / "new" / f"{label}{seed}.tif", make_document(label, 70 + seed)
            ) if seed < 2 else None
    settings = make_config() | {"task": {"kind": "split"}}
    trained = fusekit.train(settings, data=tmp_path / "plain", out=tmp_path / "run")
    assert trained.metrics["test"]["cut_right"] > 0.9
    parts = fusekit.load(tmp_path / "run").split(stack_path)
    assert get_labelled_ranges(parts) == [(first, last, None) for first, last, _ in EXPECTED_RANGES]
    assert all(part.reason is None and part.confidence > 0.5 for part in parts)
    assert (
        "Splitting stacks of 6 held-out"
        in cli("evaluate", tmp_path / "run", "--data", tmp_path / "new").stdout
    )
    assert (
        "several documents in one file: pages 1-3; pages 4-5"
        in cli("predict", tmp_path / "run", stack_path).stdout
    )


def test_split_task_rejects_single_page_data(scans, tmp_path):
    with pytest.raises(fusekit.FusekitError, match=r"cannot learn where documents start.*and it had 0"):
        fusekit.train(
            make_config() | {"task": {"kind": "split"}}, data=scans / "letter", out=tmp_path / "run"
        )


def test_document_level_text_is_not_a_boundary_feature(documents, tmp_path):
    data = shutil.copytree(documents, tmp_path / "data")
    for text in data.glob("*/*.txt"):
        text.write_text(text.read_text().replace("\f", "\n"))
    boundaries = fusekit.train(
        make_config(), data=data, out=tmp_path / "run"
    ).predictor.postprocessor.boundary_model
    assert (list(boundaries.scorers), boundaries.texts) == (["image"], [])


def test_branch_required_by_the_boundary_model_is_not_dropped(tmp_path, monkeypatch):
    # The image determines the class, and only the text distinguishes first pages.
    for label, seed in product(("invoice", "report"), range(8)):
        texts = [f"Dear customer {seed} of {label}, welcome", f"and so on to the end of part {seed} {label}"]
        write_stack(
            tmp_path / "data" / label / f"{seed}.tif",
            [(make_page(label, 2 * seed + index)[0], text) for index, text in enumerate(texts)],
        )
    monkeypatch.setattr(
        RidgeSolver,
        "tune_hyperparameters",
        lambda *_: RidgeHyperparameters({"image": 1.0, "text": 0.0}, 0.3, 1.0),
    )
    trained = fusekit.train(make_config(), data=tmp_path / "data", out=tmp_path / "run")
    assert trained.run.manifest.dropped == []
    assert trained.metrics["test"]["stacks"]["cut_and_labelled_right"] > 0.9


def test_gradient_solver_learns_boundaries_and_scores_the_test_split(documents, stack_path, tmp_path):
    settings = make_config() | {"train": {"optimizer": "adamw", "epochs": 2, "ocr_sample": 0}}
    trained = fusekit.train(settings, data=documents, out=tmp_path / "run")
    assert trained.metrics["test"]["stacks"]["documents"] == trained.metrics["test"]["count"]
    assert [part.first_page for part in trained.split(stack_path)] == [1, 4, 6, 8]


def test_pages_of_the_separator_class_are_dropped(classifier, stack_path, monkeypatch):
    monkeypatch.setattr(splitter, "SEPARATOR_CLASSES", ("invoice",))
    parts = classifier.split(stack_path)
    assert (get_labelled_ranges(parts), parts[-1].separators) == (EXPECTED_RANGES[:3], [8])


def test_sidecar_text_without_page_breaks_is_ignored(classifier, tmp_path):
    file = write_stack(tmp_path / "a.tif", [make_page("invoice", 60), make_page("invoice", 61)])
    file.with_suffix(".txt").write_text("dear sincerely regards yours")
    assert get_labelled_ranges(classifier.split(file)) == [(1, 1, "invoice"), (2, 2, "invoice")]
