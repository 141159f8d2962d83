import shutil

import numpy as np
import pytest

import fusekit
from fusekit.apps.review import quality
from fusekit.apps.sort.label_store import LabelStore
from fusekit.builtin.encoders.timm import Timm
from fusekit.training import incremental
from tests.apps.review.conftest import TEXT_ONLY_CONFIG
from tests.factories import TINY_IMAGE, WORDS, frozen_config, make_page


def get_true_label(document):
    return document["name"].partition("/")[0]


def read_directory(directory):
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def assign_true_labels(client, documents):
    for label in WORDS:
        if matches := [document for document in documents if get_true_label(document) == label]:
            client.label_documents(matches, label)


def test_quality_reports_accuracy_and_coverage_at_the_threshold():
    outcomes = [(1 - index / 100, index < 15 or index % 2 == 0) for index in range(40)]
    metrics = quality.estimate_quality(outcomes, threshold=0.855)
    assert (metrics["accuracy"]["share"], metrics["filed"]["share"]) == (27 / 40, 15 / 40)
    assert quality.estimate_quality(outcomes, threshold=1.01)["filed"]["share"] == 0
    assert quality.estimate_quality(outcomes[:19], threshold=0.5) is None


@pytest.mark.parametrize("label_count", [6, 24], ids=["with pseudo-labels", "labels only"])
def test_suggestions_and_quality_equal_those_of_the_saved_run(
    start_review, inbox, tmp_path, monkeypatch, label_count
):
    monkeypatch.setattr(quality, "MIN_SAMPLE_SIZE", 4)
    client = start_review(config=frozen_config() | {"train": TEXT_ONLY_CONFIG["train"]}, out=tmp_path / "run")
    client.wait_until_idle()
    sample = client.list_documents(view="sample")[:label_count]
    for index, label in enumerate(["invoice", "letter"]):  # Arbitrary labels keep the confidences below 1.
        client.label_documents(sample[index:4:2], label)
    assign_true_labels(client, sample[4:])
    state = client.wait_until_idle()
    unlabelled = client.list_documents()
    labelled = [document for label in WORDS for document in client.list_documents(view="class", label=label)]
    client.post("finish")
    assert "result" in (status := client.wait_until_idle()["finishing"]), status

    classifier = fusekit.load(tmp_path / "run")
    assert bool(classifier.config.settings.data.unlabelled) == (label_count == 6)
    assert len(unlabelled) == 30 - label_count
    for document in unlabelled:
        [expected] = classifier.predict(inbox / document["name"], early_exit=False)
        assert document["guess"] == {
            "label": expected.guess,
            "confidence": pytest.approx(expected.confidence, abs=1e-4),
        }
    saved = classifier.run.predictions["cross_validation"]
    held_out = dict(zip(saved["identity"], saved["confidence"], strict=True))
    actual = {
        fusekit.File(inbox / document["name"]).digest[:32]: document["guess"]["confidence"]
        for document in labelled
    }
    assert {identity: actual[identity] for identity in held_out} == pytest.approx(held_out, abs=1e-4)
    assert state["quality"]["count"] == label_count
    if len(held_out) == label_count:  # The run does not score a class with a single example.
        metrics = classifier.metrics["cross_validation"]
        assert state["quality"]["accuracy"] == {
            "share": metrics["accuracy"],
            "bounds": pytest.approx(metrics["accuracy_bounds"]),
        }
        coverage = np.mean(np.array(saved["confidence"]) >= classifier.threshold - 1e-9)
        assert state["quality"]["filed"]["share"] == coverage
    else:
        assert label_count == 6


def test_refit_reuses_the_features_while_the_fitting_documents_are_unchanged(start_review, monkeypatch):
    client = start_review()
    client.wait_until_idle()
    monkeypatch.setattr(incremental, "extract_features", None)
    examples = {get_true_label(document): document for document in client.list_documents()}
    assign_true_labels(client, examples.values())
    assert {group["guess"]["label"] for group in client.wait_until_idle()["groups"]} == set(WORDS)


def test_label_does_not_leak_into_the_suggestion_for_its_document_or_a_duplicate(start_review, inbox):
    for suffix in (".png", ".txt"):
        shutil.copy(inbox / f"letter/30{suffix}", inbox / f"letter/copy{suffix}")
    client = start_review()
    documents = client.list_documents()
    copies = [document for document in documents if document["name"] in ("letter/30.png", "letter/copy.png")]
    assign_true_labels(client, [document for document in documents if document not in copies])
    client.label_documents(copies, "invoice")
    groups = client.wait_until_idle(view="doubted")["groups"]
    assert {group["documents"][0]["id"]: group["guess"]["label"] for group in groups} == {
        document["id"]: "letter" for document in copies
    }


def test_new_class_leaves_the_suggestions_for_the_classes_of_the_run_unchanged(start_review, trained):
    client = start_review(run=trained)
    letters = [document for document in client.list_documents() if get_true_label(document) == "letter"]
    client.label_documents(letters[:4], "memo")
    client.wait_until_idle()
    others = [document for document in client.list_documents() if get_true_label(document) != "letter"]
    assert len(others) == 20
    assert [document["guess"]["label"] for document in others] == list(map(get_true_label, others))


def test_gradient_config_gets_probe_suggestions_and_no_quality_estimate(start_review):
    branches = {"text": TEXT_ONLY_CONFIG["branches"]["text"] | {"frozen": False}}
    client = start_review(config=TEXT_ONLY_CONFIG | {"branches": branches, "train": {"optimizer": "adamw"}})
    assign_true_labels(client, client.list_documents(view="sample")[:24])
    state = client.wait_until_idle()
    assert (state["is_probe"], state["quality"]) == (True, None)
    assert [group["guess"]["label"] for group in state["groups"]] == [
        get_true_label(group["documents"][0]) for group in state["groups"]
    ]


def test_review_of_an_unlabelled_inbox_saves_a_run_and_files_the_rest(start_review, inbox, tmp_path):
    (inbox / "bad.png").write_bytes(b"no image")
    before, first = read_directory(inbox), start_review()
    groups = first.wait_until_idle()["groups"]
    assert all(len({get_true_label(document) for document in group["documents"]}) == 1 for group in groups)
    assert len(groups) < 20
    first.post("finish")
    assert "two classes" in first.wait_until_idle()["finishing"]["error"]

    sample = first.list_documents(view="sample")
    assign_true_labels(first, sample[1:22])
    state = first.wait_until_idle()
    assert state["counts"]["to_check"] == 1
    assert state["quality"] is None  # The first document of the sampling order is unlabelled.
    assert all(group["guess"]["label"] == get_true_label(group["documents"][0]) for group in state["groups"])
    first.label_documents(
        sample[:1], wrong := next(label for label in WORDS if label != get_true_label(sample[0]))
    )
    state = first.wait_until_idle(view="doubted")
    assert state["quality"]["count"] == 22
    assert 0.8 < state["quality"]["accuracy"]["share"] < 1  # An in-sample score would be 1.
    doubted = state["groups"][0]
    assert (doubted["documents"][0]["id"], doubted["guess"]["label"]) == (
        sample[0]["id"],
        get_true_label(sample[0]),
    )
    first.label_documents(doubted["documents"], wrong)  # Confirms the label.
    assert sample[0]["id"] not in [document["id"] for document in first.list_documents(view="doubted")]
    assign_true_labels(
        first,
        [
            document
            for document in first.list_documents(view="class", label=wrong)
            if get_true_label(document) != wrong
        ],
    )

    deselected = sample[22]
    same_class = next(
        document for document in first.list_documents(view="class", label=get_true_label(deselected))
    )
    first.label_documents([same_class], get_true_label(deselected), unticked=[deselected["id"], "gone"])
    assign_true_labels(first, sample[-2:])

    # A new session has only the sorted directory as its state.
    second = start_review(move=True, out=tmp_path / "run", classes=["memo"])
    assert second.wait_until_idle()["quality"]["accuracy"]["share"] == 1
    assert read_directory(inbox) == before
    make_page("letter", 99)[0].save(inbox / "late.png")
    second.post("finish")
    state = second.wait_until_idle()
    result = state["finishing"]["result"]
    assert (result["filed"] + result["unsure"], result["failed"]) == (6, 1)
    assert result["filed"] > 0
    [entry] = [
        entry for entry in fusekit.read_sort_log(tmp_path / "sorted") if entry.name == deselected["name"]
    ]
    assert (entry.folder, entry.reason) == ("unsure", f"you left it out of {get_true_label(deselected)}")
    assert not fusekit.Run(tmp_path / "run").table["data"]["unlabelled"]  # Too few for pseudo-labels.
    assert (state["counts"]["decided"], state["quality"]["count"]) == (24, 22)
    assert "does not know memo" in result["warning"]
    assert sorted(read_directory(inbox)) == ["bad.png", "late.png"]
    (inbox / "late.png").unlink()
    origins = {content: name.partition("/")[0] for name, content in before.items()}
    filed = read_directory(tmp_path / "sorted")
    assert len(filed) == 60
    assert all(name.partition("/")[0] in (origins[content], "unsure") for name, content in filed.items())
    metrics = fusekit.Run(tmp_path / "run").metrics
    assert (metrics["cross_validation"]["count"], metrics["picked"]["count"]) == (22, 2)

    while last := second.post("state")["last"]:
        second.post("undo", action=last["id"])
    assert read_directory(inbox) == before
    assert not read_directory(tmp_path / "sorted")


def test_class_names_alone_allow_repeated_finalization(start_review, inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(Timm, "describe", lambda self, texts: np.eye(len(texts), 8, dtype=np.float32))
    for path in inbox.glob("*/3[2-9].*"):
        path.unlink()
    config = {"branches": {"image": {"input": "image", "frozen": True, "encoder": TINY_IMAGE}}}
    client = start_review(
        config=TEXT_ONLY_CONFIG | config, classes=["oak", "elm"], move=True, out=tmp_path / "run"
    )
    for labels in (["elm", "oak"], ["ash", "elm"]):  # The second time, the inbox is empty.
        client.post("finish")
        assert "result" in (finishing := client.wait_until_idle()["finishing"]), finishing
        assert (fusekit.Run(tmp_path / "run").labels, read_directory(inbox)) == (labels, {})
        client.post("rename", old=labels[1], name="ash")


def test_documents_filed_by_a_run_get_suggestions_and_count_as_unlabelled(
    start_review, inbox, trained, tmp_path
):
    fusekit.sort(trained, inbox, tmp_path / "sorted", move=True, min_confidence=0)
    make_page("letter", 99)[0].save(inbox / "letter/30.png")  # Reuses a filed name.
    (inbox / "letter/30.txt").write_text(make_page("letter", 99)[1])
    client = start_review(run=None)
    state = client.wait_until_idle()
    assert (state["counts"]["total"], state["counts"]["decided"], state["quality"]) == (31, 0, None)
    assert all(group["guess"]["label"] == get_true_label(group["documents"][0]) for group in state["groups"])
    client.post("rename", old="report", name="study")
    state = client.wait_until_idle()
    assert [row["name"] for row in state["classes"]] == ["invoice", "letter", "study"]
    assert {group["guess"]["label"] for group in state["groups"]} == {"invoice", "letter", "study"}


def test_classes_keep_their_order_and_merge_case_insensitively(start_review, tmp_path):
    client = start_review(classes=["b", "a"])
    first_document, second_document, *_ = client.list_documents()
    client.label_documents([first_document], "A")
    client.label_documents([second_document], "c")
    assert "already" in client.post("add", 409, name="C")["detail"]
    state = client.post("rename", old="c", name="B")
    assert [(row["name"], row["person"]) for row in state["classes"]] == [("b", 1), ("a", 1)]


def test_stale_client_cannot_label_or_undo(start_review):
    client = start_review()
    first_document, second_document, *_ = client.list_documents()
    old = client.label_documents([first_document], "a")["last"]["id"]
    assert (
        "labelled elsewhere" in client.label_documents([first_document, second_document], "b", 409)["detail"]
    )
    client.label_documents([second_document], None)
    client.post("undo", 409, action=old)
    assert [document["id"] for document in client.list_documents(view="aside")] == [second_document["id"]]
    assert [document["id"] for document in client.list_documents(view="class", label="a")] == [
        first_document["id"]
    ]


def test_external_file_move_is_detected(start_review, tmp_path):
    client = start_review()
    first_document, second_document, *_ = client.list_documents()
    client.label_documents([first_document], "a")
    client.label_documents([second_document], "b")
    for path in (tmp_path / "sorted/a").iterdir():
        shutil.move(path, tmp_path / "sorted/b")
    assert {document["id"] for document in client.list_documents(view="class", label="b")} == {
        first_document["id"],
        second_document["id"],
    }


def test_api_enforces_host_origin_and_token_checks(start_review):
    local_client, token_client = start_review().client, start_review(token="secret").client
    assert (
        local_client.post("/api/state", json={}, headers={"Origin": "http://other.example"}).status_code
        == 403
    )
    assert local_client.get("/", headers={"Host": "other.example"}).status_code == 403
    assert token_client.post("/api/state", json={}).status_code == 401
    assert token_client.get("/api/thumbnails/0").status_code == 401
    assert (
        token_client.post("/api/state", json={}, headers={"Authorization": "Bearer secret"}).status_code
        == 200
    )


def test_invalid_arguments_are_rejected_at_startup(cli, inbox, trained, tmp_path):
    (tmp_path / "empty").mkdir()
    for arguments, expected in [
        ([tmp_path / "absent", "--to", tmp_path / "s"], "not a directory"),
        ([tmp_path / "empty", "--to", tmp_path / "s"], "holds no documents"),
        ([inbox, "--to", inbox], "another directory"),
        ([inbox, "--to", tmp_path / "s", "--out", trained], "already holds a run"),
    ]:
        result = cli("review", *arguments, "--port", 0)
        assert (result.exit_code, expected in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "s").exists()


def test_text_only_document_is_served_as_text(start_review, inbox):
    shutil.rmtree(inbox)
    inbox.mkdir()
    (inbox / "note.txt").write_text("<b>Dear all</b>")
    client = start_review(classes=["a", "b"])
    [[document]] = [group["documents"] for group in client.wait_until_idle()["groups"]]
    response = client.client.get(f"/api/thumbnails/{document['id']}")
    assert (response.text, response.headers["content-type"]) == (
        "<b>Dear all</b>",
        "text/plain; charset=utf-8",
    )


@pytest.mark.slow
def test_new_run_with_a_missing_class_neither_files_nor_overwrites(start_review, trained, scans, tmp_path):
    config = shutil.copytree(trained, tmp_path / "old") / "config.toml"
    config.write_text(config.read_text().replace(scans.name, "gone"))
    client = start_review(run=tmp_path / "old", out=tmp_path / "old", overwrite=True)
    assign_true_labels(
        client, [document for document in client.list_documents() if get_true_label(document) != "report"]
    )
    client.post("finish")
    assert "lacks report" in client.wait_until_idle()["finishing"]["result"]["warning"]
    assert "report" in fusekit.Run(tmp_path / "old").labels
    labels = [path.parent.name for path in tmp_path.glob("sorted/*/*.png")]
    assert (labels.count("invoice"), labels.count("letter"), len(labels)) == (10, 10, 30)


def test_sorted_directory_inherits_the_permissions_of_the_inbox(start_review, inbox, tmp_path):
    inbox.chmod(0o700)
    start_review()
    assert (tmp_path / "sorted").stat().st_mode & 0o777 == 0o700


def test_labelling_reads_the_action_list_once(start_review, monkeypatch):
    client, calls, list_actions = start_review(), [], LabelStore.list_actions
    monkeypatch.setattr(quality, "MIN_SAMPLE_SIZE", 1)
    monkeypatch.setattr(LabelStore, "list_actions", lambda self: calls.append(self) or list_actions(self))
    client.label_documents(client.list_documents(view="sample")[:1], "letter")
    assert len(calls) == 1
