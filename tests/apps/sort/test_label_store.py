import pytest

import fusekit
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort.directories import read_tree, record_snapshots, replay_snapshots, write_scan
from tests.factories import frozen_config, make_scans


@pytest.fixture
def label_store(out, inbox):
    return LabelStore(out, inbox)


def list_provenance(label_store):
    return {
        document.relative_path: (document.label, document.labeller)
        for document in label_store.list_documents()
    }


def list_guesses(out):
    records = fusekit.create("sources", "folder", path=out).load().records
    return {record.id: record.label for record in records if record.train_only}


def test_labelled_file_is_copied_with_sidecar_and_not_filed_again(classifier, label_store, inbox, out):
    before = read_tree(inbox)
    label_store.assign_labels({inbox / "letter.png": "a/b", inbox / "report.png": None})
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    fusekit.sort(classifier, out / "unsure", out, min_confidence=0, move=True)
    assert read_tree(inbox) == before
    assert sorted(read_tree(out).values()) == sorted(before.values())
    assert list_provenance(label_store) == {
        "a_b/letter.png": ("a/b", "person"),
        "invoice/invoice.png": ("invoice", "model"),
        "unsure/report.png": (None, "person"),
    }
    assert list_guesses(out) == {"invoice/invoice.png": "invoice"}


def test_file_labelled_during_inference_is_not_duplicated(classifier, label_store, inbox, out):
    def label_last_file(filing):
        label_store.assign_labels({inbox / "report.png": "memo"})

    fusekit.sort(classifier, inbox, out, min_confidence=0, on_filing=label_last_file)
    assert {name for name in read_tree(out) if "report" in name} == {"memo/report.png", "memo/report.txt"}


def test_confirmed_prediction_is_manual_label_until_undone(classifier, label_store, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    label_store.assign_labels({out / "letter/letter.png": "letter", inbox / "report.png": "Report "})
    label_store.assign_labels({inbox / "letter.png": "letter"})
    assert set(list_guesses(out)) == {"invoice/invoice.png"}
    assert [document.entry.confirmations for document in label_store.list_documents()] == [0, 2, 1]
    for _ in range(2):
        LabelStore(out, inbox).undo_action()
    assert len(list_guesses(out)) == 3
    with pytest.raises(fusekit.FusekitError, match="nothing to undo"):
        label_store.undo_action()


def test_manual_move_has_person_provenance(classifier, label_store, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    (out / "letter/letter.png").rename(out / "report/mine.png")
    assert list_provenance(label_store)["report/mine.png"] == ("report", "person")
    label_store.assign_labels({inbox / "letter.png": "invoice"})
    assert {"invoice/mine.png", "invoice/invoice.png", "report/report.png"} == set(
        list_provenance(label_store)
    )


def test_undo_restores_exact_state_after_every_action(classifier, label_store, inbox, out):
    write_scan(out / "old/own.png", "letter", 3)
    write_scan(out / "older/own.png", "letter", 4)
    steps = [
        lambda: label_store.add_class("memo"),
        lambda: label_store.assign_labels({inbox / "letter.png": "memo"}),
        lambda: label_store.file_predictions(
            classifier.predict([inbox, out / "memo"]), classifier.run.directory
        ),
        lambda: label_store.assign_labels({out / "report/report.png": "invoice"}),
        lambda: label_store.rename_class("invoice", "bill"),
        lambda: label_store.rename_class("bill", "Bill"),
        lambda: label_store.rename_class("older", "old"),
    ]
    states = []
    for step in steps:
        states.append(
            (read_tree(inbox), read_tree(out), list_provenance(label_store), label_store.list_classes())
        )
        step()
    assert list_provenance(label_store) == {
        "memo/letter.png": ("memo", "person"),
        "bill/invoice.png": ("Bill", "model"),
        "bill/report.png": ("Bill", "person"),
        "old/own.png": ("old", "person"),
        "old/own-2.png": ("old", "person"),
    }
    for state in reversed(states):
        label_store.undo_action()
        assert (
            read_tree(inbox),
            read_tree(out),
            list_provenance(label_store),
            label_store.list_classes(),
        ) == state


def test_old_run_files_into_renamed_class(classifier, label_store, inbox, out):
    label_store.add_class("letter")
    label_store.rename_class("letter", "post")
    label_store.rename_class("post", "mail")
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    assert label_store.list_classes() == ["mail", "invoice", "report"]
    assert list_provenance(label_store)["mail/letter.png"] == ("mail", "model")


def test_action_is_atomic_under_crash(tmp_path):
    root = tmp_path / "live"
    inbox, out = root / "inbox", root / "out"
    for seed in range(2):
        write_scan(inbox / f"{seed}.png", "letter", seed)
    label_store, contents, states = LabelStore(out, inbox), set(read_tree(inbox).values()), [({}, {})]
    steps = [
        lambda: label_store.assign_labels({inbox / "0.png": "a", inbox / "1.png": "a"}),
        lambda: label_store.rename_class("a", "b"),
        label_store.undo_action,
        label_store.undo_action,
    ]
    with record_snapshots(root) as snapshots:
        for step in steps:
            step()
            states.append((list_provenance(label_store), read_tree(out)))
    assert len(snapshots) > 20
    for _ in replay_snapshots(root, snapshots):
        assert (list_provenance(LabelStore(out, inbox)), read_tree(out)) in states
        assert {*read_tree(inbox).values(), *read_tree(out).values()} >= contents


def test_rejected_action_changes_nothing(label_store, inbox, out):
    label_store.assign_labels({inbox / "letter.png": "a"})
    label_store.assign_labels({inbox / "letter.png": "b"})
    before = read_tree(out)
    with pytest.raises(fusekit.FusekitError, match="no longer there"):
        label_store.assign_labels({inbox / "report.png": "a", inbox / "gone.png": "a"})
    with pytest.raises(fusekit.FusekitError, match="Undo later steps first"):
        label_store.undo_action(label_store.list_actions()[0].id)
    with pytest.raises(fusekit.FusekitError, match="needs a name"):
        label_store.rename_class("b", " ")
    assert read_tree(out) == before and len(label_store.list_actions()) == 2


def test_training_scores_review_labels_and_excludes_guesses(classifier, tmp_path, out):
    inbox = make_scans(tmp_path / "pile", 5)
    label_store, scans = LabelStore(out, inbox), sorted(inbox.glob("*/*.png"))
    label_store.file_predictions(classifier.predict(scans), tmp_path / "no-run")
    label_store.assign_labels({path: path.parent.name for path in scans[1:]})
    run = fusekit.train(frozen_config(), data=out, out=tmp_path / "run").run
    assert len(run.split) == len(scans) - 1 and run.metrics


def test_training_applies_class_renames_to_earlier_examples(trained, inbox, out, tmp_path):
    label_store = LabelStore(out, inbox, trained)
    label_store.assign_labels({inbox / "letter.png": "letter"})
    label_store.rename_class("letter", "mail")
    assert fusekit.train(data=out, out=tmp_path / "run").labels == ["invoice", "mail", "report"]
