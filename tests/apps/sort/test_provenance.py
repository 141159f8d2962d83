"""Training, sorting and review agree on the provenance of every file."""

import json
import os
import shutil
import time
from collections import Counter
from pathlib import Path

import pikepdf
import pytest
from PIL import Image, ImageDraw

import fusekit
from fusekit.apps.sort import fingerprints
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort.directories import read_tree, write_scan
from tests.apps.split.stacks import PATCH_CODES, draw_patch_code, write_stack
from tests.factories import make_page, make_scans

RELEASED = Path(__file__).with_name("released")


def load_dataset(directory):
    return fusekit.create("sources", "folder", path=directory).load()


def get_labels(directory):
    """Return by record id the label, and whether a person assigned it."""
    return {record.id: (record.label, not record.train_only) for record in load_dataset(directory).records}


def get_person_paths(directory, inbox):
    """Return the files that a person labelled, after checking that training and review agree."""
    paths = {path for path, (_, is_person) in get_labels(directory).items() if is_person}
    assert paths == {
        file.relative_path
        for file in LabelStore(directory, inbox).list_documents()
        if file.labeller == "person"
    }
    return paths


def list_documents(directory):
    return sorted(name for name in read_tree(directory) if not name.endswith(".txt"))


def annotate_file(path):
    """Draw on an image, or add a note to a PDF and save the whole file again."""
    if path.suffix != ".pdf":
        with Image.open(path) as page:
            ImageDraw.Draw(page).line((380, 440, 400, 460), fill=0, width=2)
            page.save(path)
        return
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        note = pikepdf.Dictionary(Subtype=pikepdf.Name.Text, Rect=[9, 9, 40, 40], Contents="paid")
        pdf.pages[0].Annots = pdf.make_indirect([pdf.make_indirect(note)])
        pdf.attachments["note.txt"] = b"paid in March"
        pdf.save(path)


@pytest.fixture
def sort(classifier, inbox, out):
    return lambda **options: fusekit.sort(classifier, inbox, out, **{"min_confidence": 0} | options)


def test_renamed_directory_is_a_renamed_class(sort, inbox, out):
    sort()
    (out / "invoice").rename(out / "bills")
    log_before = (out / fusekit.SORT_LOG).read_bytes()
    write_scan(inbox / "new.png", "invoice", 1)
    assert get_labels(out)["bills/invoice.png"] == ("bills", False)
    assert sort(dry_run=True)[-1].to == "bills/new.png"
    assert (out / fusekit.SORT_LOG).read_bytes() == log_before
    assert sort()[-1].label == "bills"
    assert not (out / "invoice").exists() and not get_person_paths(out, inbox)
    (out / "bills").rename(out / "invoice")
    write_scan(inbox / "newer.png", "invoice", 2)
    assert sort()[-1].to == "invoice/newer.png"


def test_review_follows_and_can_undo_a_renamed_directory(sort, inbox, out):
    sort()
    before, label_store = read_tree(out), LabelStore(out, inbox)
    (out / "invoice").rename(out / "bills")
    assert label_store.list_classes() == ["bills", "letter", "report"]
    assert label_store.get_class_renames() == {"invoice": "bills"}
    label_store.undo_action()
    assert read_tree(out) == before and label_store.list_classes() == ["invoice", "letter", "report"]


def test_directory_renamed_during_a_sort_is_not_created_again(sort, inbox, out):
    write_scan(inbox / "z.png", "invoice", 1)
    sort(on_filing=lambda filing: filing.label == "invoice" and (out / "invoice").rename(out / "bills"))
    assert list_documents(out / "bills") == ["invoice.png", "z.png"]


@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize("name", ["Bills", "Invoice"])
def test_retraining_after_a_rename_has_one_class_for_both_names(sort, inbox, out, tmp_path, name):
    sort()
    (out / "invoice").rename(out / name)
    second = fusekit.train(data=out, out=tmp_path / "second").run
    assert sorted(second.labels) == [name, "letter", "report"]
    assert len(second.split) == 60
    new_inbox = make_scans(tmp_path / "new", 2, first=30) / "invoice"
    assert [filing.label for filing in fusekit.sort(second.directory, new_inbox, out)] == [name, name]


@pytest.mark.parametrize("destination", ["letter", "report"])
def test_emptying_a_directory_into_another_class_is_a_correction(sort, inbox, out, destination):
    sort()
    shutil.rmtree(out / "report")
    shutil.copytree(out / "invoice", out / destination, dirs_exist_ok=True)
    shutil.rmtree(out / "invoice")
    assert get_person_paths(out, inbox) == {f"{destination}/invoice.png"}
    assert LabelStore(out, inbox).get_class_renames() == {}


@pytest.mark.usefixtures("warm_cache")
def test_reused_name_in_another_class_does_not_check_the_guesses(sort, inbox, out, tmp_path):
    sort()
    write_scan(out / "letter/invoice.png", "letter", 40)
    [file] = [
        file for file in LabelStore(out, inbox).list_documents() if file.relative_path == "letter/invoice.png"
    ]
    assert (file.labeller, file.entry) == ("person", None)
    shutil.rmtree(inbox)
    write_scan(inbox / "fresh.png", "report", 41)
    sort()
    second = fusekit.train(data=out, out=tmp_path / "second").run
    assert [row["id"] for row in second.split if row["id"].startswith("out/")] == ["out/letter/invoice.png"]


def test_guess_renamed_to_confirmed_file_name_remains_guess(sort, inbox, out):
    write_scan(inbox / "other.png", "letter", 1)
    sort()
    LabelStore(out, inbox).assign_labels({out / "letter/letter.png": "letter"})
    (out / "letter/letter.png").rename(out / "letter/confirmed.png")
    (out / "letter/other.png").rename(out / "letter/letter.png")
    assert get_person_paths(out, inbox) == {"letter/confirmed.png"}


@pytest.mark.parametrize("directory", ["letter", "mail"])
def test_edited_guess_stays_a_guess(sort, inbox, out, directory):
    write_scan(inbox / "scan.pdf", "letter", 1)
    write_scan(inbox / "other.png", "letter", 2)
    sort(move=True)
    annotate_file(out / "letter/scan.pdf")
    annotate_file(out / "letter/letter.png")
    (out / "letter/scan.pdf").rename(out / "letter/from the bank.pdf")
    (out / "letter").rename(out / directory)
    assert not get_person_paths(out, inbox)


@pytest.mark.parametrize("move", [False, True])
@pytest.mark.parametrize(("name", "new_name"), [("scan.pdf", "paid.pdf"), ("scan.png", "scan.png")])
def test_annotated_and_moved_file_is_filed_once(sort, inbox, out, move, name, new_name):
    write_scan(inbox / name, "letter", 1)
    original = (inbox / name).read_bytes()
    sort()
    annotate_file(out / "letter" / name)
    (out / "letter" / name).rename(out / "report" / new_name)
    before = read_tree(out)
    filing = sort(move=move)[-1]
    assert (filing.to, filing.earlier) == (f"report/{new_name}", True)
    assert read_tree(out) == before and (inbox / name).exists() != move
    assert [path.read_bytes() for path in out.glob(f".fusekit-replaced/*/{name}")] == [original] * move
    assert get_person_paths(out, inbox) == {f"report/{new_name}"}


@pytest.mark.parametrize("name", ["scan.pdf", "scan.png"])
def test_different_document_with_same_name_is_not_edited_copy(sort, inbox, out, name):
    write_scan(inbox / name, "letter", 1)
    sort()
    (out / "letter" / name).unlink()
    write_scan(out / "report" / name, "letter", 2)
    assert not sort()[-1].earlier


def test_annotated_and_moved_part_keeps_its_stack(sort, inbox, out):
    write_stack(
        inbox / "post.pdf",
        [make_page("letter", 1), (draw_patch_code(PATCH_CODES["T"]), ""), make_page("invoice", 1)],
    )
    sort(split=True, move=True)
    annotate_file(part := out / "letter/post-p001-001.pdf")
    part.rename(out / "report/paid.pdf")
    provenance = fusekit.read_provenance(out).get_provenance("report/paid.pdf")
    assert (provenance.labeller, provenance.entry.name, provenance.entry.first_page) == (
        "person",
        "post.pdf",
        1,
    )


def test_file_renamed_in_the_inbox_is_not_copied_again(sort, inbox, out):
    sort()
    before = read_tree(out)
    for suffix in (".png", ".txt"):
        (inbox / f"letter{suffix}").rename(inbox / f"renamed{suffix}")
    assert all(filing.earlier for filing in sort() + sort(move=True))
    assert read_tree(out) == before


@pytest.mark.parametrize("extra", ["attachment", "metadata"])
def test_shorter_file_is_kept_when_a_longer_one_is_filed(sort, inbox, out, extra):
    write_scan(scan := inbox / "scan.pdf", "letter", 1)
    with pikepdf.open(scan, allow_overwriting_input=True) as pdf:
        if extra == "attachment":
            pdf.attachments["invoice.xml"] = b"<total>12</total>"
        else:
            pdf.docinfo["/Keywords"] = "paid"
        pdf.save(scan)
    shorter = scan.read_bytes()
    sort(move=True)
    make_page("letter", 1)[0].save(scan, save_all=True, append_images=[make_page("letter", 2)[0]])
    scan.with_suffix(".txt").write_text(make_page("letter", 1)[1] + "\fdear sir")
    longer = scan.read_bytes()
    sort(move=True)
    assert longer in read_tree(out).values()
    assert sorted(path.read_bytes() for path in out.rglob("*.pdf")) == sorted([shorter, longer])


@pytest.mark.parametrize("evidence", ["log", "marker"])
@pytest.mark.parametrize("relative_path", ["inbox", "incoming/scans"])
def test_inbox_nested_in_sorted_directory_is_not_class(classifier, inbox, out, relative_path, evidence):
    shutil.copytree(inbox, out / relative_path)
    fusekit.sort(classifier, out / relative_path, out, min_confidence=0)
    write_scan(out / relative_path / "waiting.png", "letter", 1)
    if evidence == "log":  # Earlier releases wrote no marker.
        (out / relative_path / ".fusekit-inbox").unlink(missing_ok=True)
    else:
        out = out.rename(out.with_name("archive"))
    assert sorted(get_labels(out).values()) == [("invoice", False), ("letter", False), ("report", False)]
    for source_directory in (inbox, out / relative_path):
        assert LabelStore(out, source_directory).list_classes() == ["invoice", "letter", "report"]


DAMAGES = {
    "garbage": lambda lines: [*lines[:4], "\0\0\0\n", *lines[5:]],
    "truncated line": lambda lines: [*lines[:4], lines[4][:40] + "\n", *lines[5:]],
    "truncated file": lambda lines: [*lines[:4], lines[4][:-30]],
    "missing key": lambda lines: [*lines[:4], lines[4].replace("sha256", "sha25"), *lines[5:]],
    "wrong directory": lambda lines: [
        *lines[:4],
        lines[4].replace('"folder": "l', '"folder": "x'),
        *lines[5:],
    ],
    "every line": lambda lines: ["garbage\n"],
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("is_resorted", [False, True])
def test_damaged_log_is_reported_and_promotes_nothing(
    classifier, sort, inbox, out, capsys, damage, is_resorted
):
    log = out / fusekit.SORT_LOG
    if is_resorted:  # Without its last line, a file seems to have been moved out of `unsure` by hand.
        sort(min_confidence=1)
        fusekit.sort(classifier, out / "unsure", out, move=True, min_confidence=0)
    else:
        sort()
        log.write_text("\n\n\n" + log.read_text())
    log.write_text("".join(DAMAGES[damage](log.read_text().splitlines(keepends=True))))
    before = read_tree(out)
    assert any("is damaged at line" in note for note in load_dataset(out).notes)
    assert all(filing.earlier for filing in sort()) and read_tree(out) == before
    assert "is damaged at line" in capsys.readouterr().err
    assert not get_person_paths(out, inbox)
    LabelStore(out, inbox).assign_labels({out / "letter/letter.png": "letter"})
    assert get_person_paths(out, inbox) == {"letter/letter.png"}


def test_repeated_interrupted_write_is_not_reported_as_damage(sort, out):
    sort()
    log = out / fusekit.SORT_LOG
    log.write_text(log.read_text()[:-30])
    shutil.rmtree(out / "report")
    sort()
    write_scan(out / "letter/own.png", "letter", 1)
    assert not load_dataset(out).notes
    assert get_labels(out)["letter/own.png"] == ("letter", True)


def test_reading_a_log_with_one_repeated_name_is_linear(tmp_path):
    def measure_seconds(get_name):
        entry = {"to": "a/scan.png", "folder": "a", "label": "a"}
        lines = (
            entry | {"from": f"/{get_name(n)}", "name": get_name(n), "sha256": str(n)} for n in range(20_000)
        )
        (tmp_path / fusekit.SORT_LOG).write_text("".join(json.dumps(line) + "\n" for line in lines))
        start = time.process_time()
        assert len(fusekit.read_sort_log(tmp_path)) == 20_000
        return time.process_time() - start

    assert measure_seconds(lambda n: "scan.png") < 3 * measure_seconds(lambda n: f"{n}.png")


@pytest.mark.usefixtures("warm_cache")
def test_stray_pdf_does_not_block_text_inbox(tmp_path, inbox, out):
    for image in [*make_scans(tmp_path / "texts", 6).rglob("*.png"), *inbox.glob("*.png")]:
        image.unlink()
    config = {
        "branches": {"text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf", "width": 8}}},
        "fusion": {"kind": "concat", "width": 8},
        "train": {"optimizer": "lbfgs", "cross_validation": 3},
    }
    run = fusekit.train(config, data=tmp_path / "texts", out=tmp_path / "run").run
    (inbox / "broken.pdf").write_bytes(b"%PDF-1.4")
    assert len(fusekit.sort(run.directory, inbox, out, min_confidence=0, move=True)) == 4
    (inbox / "last.txt").write_text(make_page("letter", 9)[1])
    fusekit.sort(run.directory, inbox, out, min_confidence=0, move=True)
    assert list(read_tree(inbox)) == ["broken.pdf"]
    write_scan(out / "letter/stray.pdf", "letter", 8)
    assert len(get_labels(out)) == 4 and len(LabelStore(out, inbox).list_documents()) == 5


def test_directory_written_by_previous_release_is_read_unchanged(tmp_path):
    """`expected.json` contains what that release read from the directory."""
    out = shutil.copytree(RELEASED / "sorted", tmp_path / "sorted")
    label_store = LabelStore(out, tmp_path / "inbox")
    assert json.loads((RELEASED / "expected.json").read_text()) == {
        "records": [[r.id, r.label, r.train_only] for r in load_dataset(out).records],
        "files": [
            [f.relative_path, f.label, f.labeller, f.entry and f.entry.name]
            for f in label_store.list_documents()
        ],
        "classes": label_store.list_classes(),
        "renamed": label_store.get_class_renames(),
        "actions": [action.kind for action in label_store.list_actions()],
    }
    assert (out / fusekit.SORT_LOG).read_bytes() == (RELEASED / "sorted" / fusekit.SORT_LOG).read_bytes()


def test_directory_renamed_back_restores_the_class(sort, inbox, out):
    sort()
    (out / "invoice").rename(out / "bills")
    sort()
    (out / "bills").rename(out / "invoice")
    write_scan(inbox / "new.png", "invoice", 1)
    assert "invoice/new.png" in [filing.to for filing in sort()]
    assert not get_person_paths(out, inbox)


def test_file_moved_back_after_review_has_person_provenance(sort, inbox, out):
    sort()
    LabelStore(out, inbox).assign_labels({out / "letter/letter.png": "report"})
    (out / "report/letter.png").rename(out / "letter/letter.png")
    assert get_person_paths(out, inbox) == {"letter/letter.png"}


@pytest.mark.parametrize("directory", ["letter", "report"])
@pytest.mark.parametrize("name", ["scan.png", "scan.tif"])
def test_annotated_and_renamed_image_keeps_its_provenance(sort, inbox, out, name, directory):
    write_scan(inbox / name, "letter", 1)
    sort()
    annotate_file(out / "letter" / name)
    (out / "letter" / name).rename(out / directory / f"paid-{name}")
    write_scan(out / "letter" / f"own-{name}", "letter", 2)
    assert all(filing.earlier for filing in sort())
    assert get_person_paths(out, inbox) == {f"letter/own-{name}", f"{directory}/paid-{name}"} - {
        f"letter/paid-{name}"
    }


def stamp_or_rotate(path):
    """Write a stamp into a PDF's page content, as tools that flatten do, or rotate an image."""
    if path.suffix != ".pdf":
        with Image.open(path) as page:
            page.rotate(90, expand=True).save(path)
        return
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        font = pikepdf.Dictionary(Subtype=pikepdf.Name.Type1, BaseFont=pikepdf.Name.Helvetica)
        font_name = pdf.pages[0].add_resource(font, pikepdf.Name.Font)
        pdf.pages[0].contents_add(f" BT {font_name} 14 Tf 300 10 Td (PAID) Tj ET".encode())
        pdf.save(path)


@pytest.mark.parametrize("name", ["scan.pdf", "scan.png"])
def test_stamped_or_rotated_and_moved_scan_is_filed_once(sort, inbox, out, name):
    write_scan(inbox / name, "letter", 1)
    sort()
    stamp_or_rotate(out / "letter" / name)
    (out / "letter" / name).rename(out / "report" / name)
    assert all(filing.earlier for filing in sort())
    assert get_person_paths(out, inbox) == {f"report/{name}"}


@pytest.mark.parametrize("directory", ["letter", "report"])
@pytest.mark.parametrize("edit_file", [annotate_file, stamp_or_rotate])
@pytest.mark.parametrize("name", ["scan.png", "scan.jpg"])
def test_edited_and_renamed_image_is_matched_without_its_source(sort, inbox, out, name, edit_file, directory):
    write_scan(inbox / name, "letter", 1)
    sort(move=True)
    edit_file(out / "letter" / name)
    (out / "letter" / name).rename(out / directory / f"paid-{name}")
    write_scan(out / "letter" / f"own-{name}", "letter", 2)
    index = fusekit.read_provenance(out)
    provenance = index.get_provenance(f"{directory}/paid-{name}")
    assert provenance.entry.name == name
    assert provenance.labeller == ("model" if directory == "letter" else "person")
    assert index.get_provenance(f"letter/own-{name}").entry is None


@pytest.mark.usefixtures("warm_cache")
def test_rename_chains_after_training_on_the_first_rename(sort, out, tmp_path):
    sort()
    (out / "invoice").rename(out / "bills")
    second = fusekit.train(data=out, out=tmp_path / "second")
    (out / "bills").rename(out / "payables")
    new_inbox = make_scans(tmp_path / "new", 1, first=30) / "invoice"
    assert [filing.to for filing in fusekit.sort(second, new_inbox, out, min_confidence=0)] == [
        "payables/30.png"
    ]


@pytest.fixture
def extended_attributes(tmp_path):
    try:
        os.setxattr(tmp_path, "user.test", b"1")
    except (AttributeError, OSError):
        pytest.skip("the file system has no extended attributes")


@pytest.mark.usefixtures("warm_cache")
@pytest.mark.parametrize("sorts_between", [False, True])
def test_class_renamed_to_former_name_of_another_stays_distinct(
    sort, inbox, out, tmp_path, request, sorts_between
):
    sort()
    (out / "letter").rename(out / "mail")
    sort() if sorts_between else request.getfixturevalue("extended_attributes")
    (out / "invoice").rename(out / "letter")
    assert not get_person_paths(out, inbox)
    for label in ("invoice", "letter"):
        write_scan(inbox / f"new-{label}.png", label, 1)
    assert {x.to for x in sort() if not x.earlier} == {"letter/new-invoice.png", "mail/new-letter.png"}
    second = fusekit.train(data=out, out=tmp_path / "second")
    assert Counter(row["label"] for row in second.run.split) == {"letter": 20, "mail": 20, "report": 20}
    new_inbox = make_scans(tmp_path / "new", 1, first=30) / "invoice"
    assert [filing.label for filing in fusekit.sort(second, new_inbox, out, min_confidence=0)] == ["letter"]


@pytest.mark.usefixtures("extended_attributes")
@pytest.mark.parametrize("is_created_by_sort", [False, True])
def test_renamed_directory_with_only_moved_files_is_renamed_class(sort, inbox, out, is_created_by_sort):
    sort(min_confidence=1)
    if is_created_by_sort:
        write_scan(inbox / "deleted.png", "invoice", 1)
        sort(move=True)
        for path in out.glob("invoice/*"):
            path.unlink()
    (out / "invoice").mkdir(exist_ok=True)
    (out / "unsure/invoice.png").rename(out / "invoice/invoice.png")
    if not is_created_by_sort:
        sort()
    (out / "invoice").rename(out / "bills")
    write_scan(inbox / "new.png", "invoice", 2)
    assert [filing.to for filing in sort() if not filing.earlier] == ["bills/new.png"]
    assert get_person_paths(out, inbox) == {"bills/invoice.png"}


def test_new_directory_beside_deleted_class_is_no_rename(sort, inbox, out):
    sort()
    shutil.rmtree(out / "invoice")
    write_scan(out / "memo/own.png", "invoice", 1)
    assert LabelStore(out, inbox).get_class_renames() == {}


def test_sort_hashes_no_unrelated_filed_document(sort, inbox, out, monkeypatch):
    """BMP files of equal dimensions have equal sizes, so a size filter alone would hash all of them."""
    for seed in range(1, 4):
        write_scan(inbox / f"{seed}.bmp", "letter", seed)
    sort(move=True)
    (out / "letter/1.bmp").unlink()
    write_scan(out / "letter/own.png", "letter", 5)
    write_scan(inbox / "1.bmp", "letter", 1)
    write_scan(inbox / "2.bmp", "letter", 6)
    hashed_paths, compute_digest = set(), fingerprints._compute_digest
    monkeypatch.setattr(fingerprints, "_compute_digest", lambda x: hashed_paths.add(x) or compute_digest(x))
    unrelated_paths = {out / "letter/3.bmp", *out.glob("invoice/*"), *out.glob("report/*")}
    assert [filing.earlier for filing in sort(move=True)] == [False, False]
    assert hashed_paths and hashed_paths.isdisjoint(unrelated_paths)
