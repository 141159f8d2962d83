"""A user's edit to a filed document survives every action that replaces or removes the document."""

import shutil

import pikepdf
import pytest

import fusekit
from fusekit.apps.sort.growth import is_continuation
from fusekit.apps.sort.label_store import LabelStore
from tests.apps.sort import test_stacks
from tests.apps.sort.directories import record_snapshots, replay_snapshots, write_scan
from tests.apps.sort.test_stacks import make_part, read_part_pages, write_numbered_stack
from tests.apps.split.stacks import write_stack
from tests.factories import make_page

sort = test_stacks.sort


def write_pdf(path, page_count):
    return write_stack(path, [make_page("letter", seed) for seed in range(page_count)])


def annotate_pdf(path, page_index=0, text="paid"):
    """Add a comment that changes no pixel, and return the file's new content."""
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        note = pikepdf.Dictionary(Subtype=pikepdf.Name.Text, Rect=[0, 0, 0, 0], F=2, Contents=text)
        pdf.pages[page_index].Annots = [pdf.make_indirect(note)]
        pdf.save()
    return path.read_bytes()


def read_comments(path):
    with pikepdf.open(path) as pdf:
        return [[str(note.Contents) for note in page.get("/Annots", [])] for page in pdf.pages]


def read_all_files(directory):
    return {path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def label_store(sort, tmp_path, out):
    inbox = write_pdf(tmp_path / "inbox/post.pdf", 4).parent
    sort(inbox, out, [make_part(1, 1), make_part(2, 4)], move=True)
    return LabelStore(out, inbox)


@pytest.mark.parametrize("action", ["cut", "join"])
def test_undo_keeps_an_annotated_part_and_its_edited_text(label_store, out, capsys, action):
    first, second = sorted(out.glob("letter/*.pdf"))
    label_store.cut_document(second, 3) if action == "cut" else label_store.join_parts(first, second)
    new_part = min(out.glob("unsure/*.pdf"))
    annotated = annotate_pdf(new_part)
    new_part.with_suffix(".txt").write_text("corrected")
    label_store.undo_action()
    assert {annotated, b"corrected"} <= read_all_files(out)
    assert sorted(out.glob("[!.]*/*.pdf")) == [first, second]
    [kept] = out.glob(f".fusekit-replaced/*/unsure/{new_part.name}")
    assert str(kept) in capsys.readouterr().err


def test_join_keeps_an_annotated_part_and_undo_restores_it(label_store, out, capsys):
    first, second = sorted(out.glob("letter/*.pdf"))
    annotated = annotate_pdf(second)
    label_store.join_parts(first, second)
    message = capsys.readouterr().err
    assert annotated in read_all_files(out) and second.name in message and first.name not in message
    label_store.undo_action()
    assert second.read_bytes() == annotated


def test_cut_carries_annotations_and_text_edits_into_the_new_parts(label_store, out):
    annotate_pdf(out / "letter/post-p002-004.pdf", page_index=2)
    (out / "letter/post-p002-004.txt").write_text("two\fthree\ffour\f")
    label_store.cut_document(out / "letter/post-p002-004.pdf", 3)
    assert read_comments(out / "unsure/post-p003-004.pdf") == [[], ["paid"]]
    label_store.cut_document(out / "unsure/post-p003-004.pdf", 4)
    assert read_comments(out / "unsure/post-p004-004.pdf") == [["paid"]]
    assert (out / "unsure/post-p004-004.txt").read_text() == "four\f"


def test_cut_refuses_a_part_whose_page_count_was_changed(label_store, out):
    edited = write_pdf(out / "letter/post-p002-004.pdf", 2).read_bytes()
    with pytest.raises(fusekit.FusekitError, match="has 2 pages, but was filed with 3"):
        label_store.cut_document(out / "letter/post-p002-004.pdf", 3)
    assert (out / "letter/post-p002-004.pdf").read_bytes() == edited


def test_annotated_document_can_be_cut_and_joined_again(tmp_path, out):
    source = write_pdf(tmp_path / "inbox/post.pdf", 2)
    label_store = LabelStore(out, source.parent)
    label_store.assign_labels({source: "letter"})
    annotate_pdf(out / "letter/post.pdf", page_index=1)
    label_store.cut_document(out / "letter/post.pdf", 2)
    label_store.join_parts(*out.glob("unsure/*.pdf"))
    assert read_comments(out / "unsure/post-p001-002.pdf") == [[], ["paid"]]


def test_longer_stack_keeps_the_edited_parts_that_it_replaces(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 2).parent
    sort(inbox, out, [make_part(1, 1), make_part(2, 2)])
    edited = (out / "letter/post-p002-002.tif").read_bytes() + b"edit"
    (out / "letter/post-p002-002.tif").write_bytes(edited)
    write_numbered_stack(inbox / "post.tif", 3)
    sort(inbox, out, [make_part(1, 1), make_part(2, 3)])
    assert list(read_part_pages(out).values()) == [[1], [2, 3]] and edited in read_all_files(out)


def test_edit_made_while_an_undo_is_interrupted_is_kept(tmp_path):
    root = tmp_path / "live"
    inbox, out = root / "inbox", root / "out"
    write_scan(inbox / "scan.png", "letter")
    label_store = LabelStore(out, inbox)
    label_store.assign_labels({inbox / "scan.png": "letter"})
    with record_snapshots(root) as snapshots:
        label_store.undo_action()
    edit_count = 0
    for _ in replay_snapshots(root, snapshots):
        if (out / "letter/scan.txt").exists():
            (out / "letter/scan.txt").write_text("corrected")
            LabelStore(out, inbox).list_documents()
            assert b"corrected" in read_all_files(root)
            edit_count += 1
    assert edit_count > 1


def test_new_part_is_kept_if_its_name_is_taken_while_a_cut_is_interrupted(sort, tmp_path):
    root = tmp_path / "live"
    inbox, out = write_numbered_stack(root / "inbox/post.tif", 3).parent, root / "out"
    sort(inbox, out, [make_part(1, 1), make_part(2, 3)], move=True)
    with record_snapshots(root) as snapshots:
        LabelStore(out, inbox).cut_document(out / "letter/post-p002-003.tif", 3)
    target = out / "unsure/post-p003-003.tif"
    expected = target.read_bytes()
    for _ in replay_snapshots(root, snapshots):
        if not target.exists():
            target.parent.mkdir(exist_ok=True)
            target.write_bytes(b"another file")
            if LabelStore(out, inbox).list_actions():
                assert {expected, b"another file"} <= read_all_files(out)


def test_undo_keeps_a_document_whose_source_became_a_link_to_it(inbox, out):
    label_store, expected = LabelStore(out, inbox), (inbox / "letter.png").read_bytes()
    label_store.assign_labels({inbox / "letter.png": "letter"})
    (inbox / "letter.png").unlink()
    (inbox / "letter.png").symlink_to(out / "letter/letter.png")
    label_store.undo_action()
    assert expected in read_all_files(inbox)


@pytest.mark.parametrize("edit", ["attachment", "comment"])
def test_longer_pdf_is_continuation_only_with_same_invisible_content(tmp_path, edit):
    shorter, longer = write_pdf(tmp_path / "shorter.pdf", 1), write_pdf(tmp_path / "longer.pdf", 2)
    plain = shutil.copy(longer, tmp_path / "plain.pdf")
    if edit == "comment":  # A page with any annotation is rendered by another method.
        annotate_pdf(plain, text="another comment")
    for path in (shorter, longer):
        if edit == "comment":
            annotate_pdf(path)
        else:
            with pikepdf.open(path, allow_overwriting_input=True) as pdf:
                pdf.attachments["invoice.xml"] = b"<invoice/>"
                pdf.save()
    assert is_continuation(longer, shorter) and not is_continuation(plain, shorter)


@pytest.mark.parametrize("move", [False, True])
def test_source_of_an_annotated_and_cut_document_is_not_filed_again(classifier, tmp_path, out, move):
    source = write_pdf(tmp_path / "inbox/post.pdf", 2)
    original, label_store = source.read_bytes(), LabelStore(out, source.parent)
    label_store.assign_labels({source: "letter"})
    annotated = annotate_pdf(out / "letter/post.pdf")
    label_store.cut_document(out / "letter/post.pdf", 2)
    [filing] = fusekit.sort(classifier, source.parent, out, move=move)
    assert filing.earlier and not filing.error and source.exists() != move
    assert len(label_store.list_documents()) == 2 and {original, annotated} <= read_all_files(tmp_path)


def test_reason_of_joined_part_names_archived_edit(label_store, out):
    first, second = sorted(out.glob("letter/*.pdf"))
    annotated = annotate_pdf(second)
    label_store.join_parts(first, second)
    [joined] = label_store.list_documents()
    assert (out / joined.entry.reason.split()[-1]).read_bytes() == annotated


def append_page(path, label):
    """Add a page as a scanner does, without rewriting the earlier ones."""
    page, text = make_page(label, 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    page.save(path, append=path.exists())
    with path.with_suffix(".txt").open("a") as stream:
        stream.write(text + "\f")


def test_prefix_versions_of_appended_scan_are_not_archived(classifier, tmp_path, out):
    for _ in range(3):
        append_page(scan := tmp_path / "inbox/scan.pdf", "letter")
        fusekit.sort(classifier, scan.parent, out)
    assert [path.read_bytes() for path in out.rglob("*.pdf")] == [scan.read_bytes()]


def test_extended_file_remains_guess_after_crash_during_class_change(classifier, tmp_path):
    root = tmp_path / "live"
    inbox, out = root / "inbox", root / "out"
    append_page(inbox / "scan.pdf", "letter")
    assert fusekit.sort(classifier, inbox, out, min_confidence=1)[0].to == "unsure/scan.pdf"
    append_page(inbox / "scan.pdf", "letter")
    with record_snapshots(root) as snapshots:
        fusekit.sort(classifier, inbox, out, min_confidence=0)
    for _ in replay_snapshots(root, snapshots):
        assert [file.labeller for file in LabelStore(out, inbox).list_documents()] == ["model"]
        fusekit.sort(classifier, inbox, out, min_confidence=0)
        [file] = LabelStore(out, inbox).list_documents()
        assert (file.relative_path, file.labeller, file.entry.label) == ("letter/scan.pdf", "model", "letter")
