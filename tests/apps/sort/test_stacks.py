"""Tests of `sort --split`. Most stub the splitter, because they test how its parts are filed."""

import shutil
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import fusekit
from fusekit.apps.sort.label_store import LabelStore
from fusekit.apps.sort.naming import ORIGINALS_DIRECTORY, REPLACED_DIRECTORY
from fusekit.inference.prediction import Part
from tests.apps.sort.directories import read_tree, record_snapshots, replay_snapshots
from tests.apps.split.stacks import PATCH_CODES, draw_patch_code, write_stack
from tests.factories import make_page


def write_numbered_stack(path, count):
    """Write a stack of `count` pages, whose grey levels and texts encode the page numbers."""
    return write_stack(path, [(Image.new("L", (8, 8), page), f"page {page}") for page in range(1, count + 1)])


def read_part_pages(out):
    """Return the stack's page numbers by filed part, after asserting that the sidecar matches."""
    pages_by_path = {}
    for name in sorted(name for name in read_tree(out) if name.endswith(".tif")):
        with Image.open(out / name) as image:
            pages_by_path[name] = [page.getpixel((0, 0)) for page in ImageSequence.Iterator(image)]
        assert (out / name).with_suffix(".txt").read_text() == "".join(
            f"page {n}\f" for n in pages_by_path[name]
        )
    return pages_by_path


def make_part(first, last, label="letter", **fields):
    prediction = {"label": label, "confidence": 0.9, "probabilities": {"letter": 0.9}}
    return Part(prediction, first_page=first, last_page=last, **fields)


@pytest.fixture
def sort(classifier, monkeypatch):
    def sort_with_parts(inbox, out, parts, **options):
        splitter = SimpleNamespace(split_records=lambda records: iter([parts for _ in records]))
        monkeypatch.setattr(classifier, "splitter", lambda **options: splitter)
        return fusekit.sort(classifier, inbox, out, split=True, **options)

    return sort_with_parts


def test_stack_is_cut_only_with_split_option(cli, trained, tmp_path, out):
    pages = [make_page("letter", 0), (draw_patch_code(PATCH_CODES["T"]), ""), make_page("invoice", 0)]
    original = write_stack(tmp_path / "inbox/post.pdf", pages).read_bytes()
    cli("sort", trained, tmp_path / "inbox", "--to", tmp_path / "whole")
    assert [content for name, content in read_tree(tmp_path / "whole").items() if ".pdf" in name] == [
        original
    ]
    result = cli("sort", trained, tmp_path / "inbox", "--to", out, "--split", "--move", "--min-confidence", 0)
    assert "post.pdf, page 3 -> " in result.stdout and "separator pages dropped: 2" in result.stdout
    assert (
        not read_tree(tmp_path / "inbox")
        and (out / ORIGINALS_DIRECTORY / "post.pdf").read_bytes() == original
    )
    records = fusekit.create("sources", "folder", path=out).load().records
    assert [record.id for record in records] == ["invoice/post-p003-003.pdf", "letter/post-p001-001.pdf"]
    assert [(e.original, e.first_page, e.last_page) for e in fusekit.read_sort_log(out) if e.original] == [
        (f"{ORIGINALS_DIRECTORY}/post.pdf", page, page) for page in (1, 3)
    ]


def test_dry_run_matches_real_run_and_second_sort_files_nothing(classifier, sort, tmp_path, out):
    inbox, parts = (
        write_numbered_stack(tmp_path / "inbox/post.tif", 3).parent,
        [make_part(1, 2), make_part(3, 3)],
    )
    dry_run_filings = sort(inbox, out, parts, dry_run=True, move=True)
    assert not out.exists()
    assert dry_run_filings == sort(inbox, out, parts)
    (out / ORIGINALS_DIRECTORY / "post.tif").unlink()
    repeated_filings = sort(inbox, out, [make_part(1, 1), make_part(2, 3)]) + fusekit.sort(
        classifier, inbox, out, move=True
    )
    assert [filing.earlier for filing in repeated_filings] == [True, True]
    assert list(read_part_pages(out).values()) == [[1, 2], [3]]
    assert set(read_tree(out / ORIGINALS_DIRECTORY)) == {"post.tif", "post.txt"}


def test_stack_is_filed_again_after_all_parts_are_deleted(sort, tmp_path, out):
    inbox, parts = (
        write_numbered_stack(tmp_path / "inbox/post.tif", 2).parent,
        [make_part(1, 1), make_part(2, 2)],
    )
    sort(inbox, out, parts)
    before = read_tree(out)
    shutil.rmtree(out / "letter")
    sort(inbox, out, parts, move=True)
    assert read_tree(out) == before and len(read_tree(out / ORIGINALS_DIRECTORY)) == 2


def test_extended_stack_replaces_only_changed_parts(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 1).parent
    sort(inbox, out, [make_part(1, 1)])
    write_numbered_stack(inbox / "post.tif", 3)
    sort(inbox, out, [make_part(1, 2), make_part(3, 3)])
    LabelStore(out, inbox).assign_labels({out / "letter/post-p001-002.tif": "memo"})
    whole = write_numbered_stack(inbox / "post.tif", 5).read_bytes()
    sort(inbox, out, [make_part(1, 2), make_part(3, 4), make_part(5, 5)], move=True)
    assert read_part_pages(out) == {
        "letter/post-p003-004.tif": [3, 4],
        "letter/post-p005-005.tif": [5],
        "memo/post-p001-002.tif": [1, 2],
    }
    assert [path.read_bytes() for path in (out / ORIGINALS_DIRECTORY).glob("*.tif")] == [whole]
    assert not read_tree(inbox)


def test_crash_at_any_step_loses_and_duplicates_no_page(sort, tmp_path):
    root = tmp_path / "live"
    inbox, out = root / "inbox", root / "out"
    original = write_numbered_stack(inbox / "post.tif", 3).read_bytes()
    with record_snapshots(root) as snapshots:
        sort(inbox, out, [make_part(1, 2), make_part(3, 3)], move=True)
    assert len(snapshots) >= 8
    for _ in replay_snapshots(root, snapshots):
        # A run that was trained again meanwhile may cut elsewhere.
        sort(inbox, out, [make_part(1, 1), make_part(2, 3)], move=True)
        assert list(read_part_pages(out).values()) in ([[1, 2], [3]], [[1], [2, 3]])
        assert [path.read_bytes() for path in (out / ORIGINALS_DIRECTORY).glob("*.tif")] == [original]
        assert not read_tree(inbox)


@settings(max_examples=10, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["first", "later", "separator"]), min_size=1, max_size=6), st.data())
def test_parts_partition_pages_after_any_joins_cuts_and_undos(sort, tmp_path, kinds, data):
    shutil.rmtree(root := tmp_path / "live", ignore_errors=True)
    kinds, parts, dropped = ["first", *kinds, "later"], [], []
    for page, kind in enumerate(kinds, 1):
        if kind == "separator":
            dropped.append(page)
        elif kind == "first" or dropped:
            parts.append(make_part(page, page, separators=dropped))
            dropped = []
        else:
            parts[-1]["last_page"] = page
    inbox, out = write_numbered_stack(root / "inbox/post.tif", len(kinds)).parent, root / "out"
    sort(inbox, out, parts, move=True)
    label_store, states = LabelStore(out, inbox), []
    pages = [page for page, kind in enumerate(kinds, 1) if kind != "separator"]
    for before, page in data.draw(st.lists(st.sampled_from(list(pairwise(pages))), min_size=1, max_size=4)):
        states.append(read_tree(out))
        paths_by_page = {
            number: out / name for name, numbers in read_part_pages(out).items() for number in numbers
        }
        was_cut = paths_by_page[before] != paths_by_page[page]
        label_store.join_parts(
            paths_by_page[page], paths_by_page[before]
        ) if was_cut else label_store.cut_document(paths_by_page[page], page)
        page_lists = sorted(read_part_pages(out).values())
        assert [number for numbers in page_lists for number in numbers] == pages
        assert any(numbers[0] == page for numbers in page_lists) != was_cut
        separator_pages = {
            number for document in label_store.list_documents() for number in document.entry.separators
        }
        assert sorted([*pages, *separator_pages]) == list(range(1, len(kinds) + 1))
    for state in reversed(states):
        label_store.undo_action()
        assert read_tree(out) == state


def test_doubtful_boundary_persists_until_reviewed(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 4).parent
    doubtful_fields = {"label": None, "reason": "a doubtful cut"}
    parts = [
        make_part(1, 1, doubtful_pages=[2], **doubtful_fields),
        make_part(2, 3, doubtful_pages=[2, 3], **doubtful_fields),
        make_part(4, 4),
    ]
    first, second, third = (out / filing.to for filing in sort(inbox, out, parts))
    assert (first.parent.name, second.parent.name) == ("unsure", "unsure")
    label_store = LabelStore(out, inbox)

    def list_doubtful_pages():
        return [
            document.entry.doubtful_pages
            for document in label_store.list_documents()
            if document.label is None
        ]

    with pytest.raises(fusekit.FusekitError, match="not neighbouring"):
        label_store.join_parts(first, third)
    with pytest.raises(fusekit.FusekitError, match="cannot cut"):
        label_store.cut_document(second, 2)
    label_store.confirm_boundary(first, 2)
    assert list_doubtful_pages() == [(), (3,)]
    label_store.undo_action()
    label_store.join_parts(first, second)
    assert list_doubtful_pages() == [(3,)]


@pytest.mark.parametrize("count", [2, 4])
def test_sidecar_with_different_page_count_is_not_split(sort, tmp_path, out, count):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 3).parent
    (inbox / "post.txt").write_text("some page\f" * count)
    sort(inbox, out, [make_part(1, 2), make_part(3, 3)])
    assert set(read_tree(out)) == {"letter/post-p001-002.tif", "letter/post-p003-003.tif"}


def test_part_sidecar_inherits_mode_of_stack_sidecar(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 2).parent
    (inbox / "post.txt").chmod(0o600)
    sort(inbox, out, [make_part(1, 1), make_part(2, 2)])
    assert (out / "letter/post-p001-001.txt").stat().st_mode == (inbox / "post.txt").stat().st_mode


def test_new_stack_does_not_reuse_name_of_deleted_original(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 3).parent
    sort(inbox, out, [make_part(1, 1), make_part(2, 3)], move=True)
    shutil.rmtree(out / ORIGINALS_DIRECTORY)
    write_stack(inbox / "post.tif", [(Image.new("L", (8, 8), page), f"page {page}") for page in (7, 8, 9)])
    sort(inbox, out, [make_part(1, 2), make_part(3, 3)], move=True)
    with pytest.raises(fusekit.FusekitError, match="is gone or changed"):
        LabelStore(out, inbox).cut_document(out / "letter/post-p002-003.tif", 3)
    assert sorted(read_part_pages(out).values()) == [[1], [2, 3], [7, 8], [9]]


def test_new_doubtful_boundary_moves_preceding_part_to_unsure(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 2).parent
    sort(inbox, out, [make_part(1, 1), make_part(2, 2)])
    write_numbered_stack(inbox / "post.tif", 3)
    sort(inbox, out, [make_part(1, 1), *(make_part(page, page, None, doubtful_pages=[3]) for page in (2, 3))])
    classes = {pages[0]: name.partition("/")[0] for name, pages in read_part_pages(out).items()}
    assert classes == {1: "letter", 2: "unsure", 3: "unsure"} and len(read_part_pages(out)) == 3


def test_sorting_unsure_again_skips_doubtful_parts(sort, tmp_path, out):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 2).parent
    sort(inbox, out, [make_part(page, page, None, doubtful_pages=[2]) for page in (1, 2)])
    before = read_tree(out)
    filings = sort(out / "unsure", out, [make_part(1, 1)], move=True)
    assert [filing.doubtful_pages for filing in filings] == [(2,), (2,)]
    assert read_tree(out) == before


@pytest.mark.parametrize("cuts", [[(1, 2)], [(1, 1), (2, 2)]])
def test_resorted_parts_remain_linked_to_stack(sort, tmp_path, out, cuts):
    inbox, parts = (
        write_numbered_stack(tmp_path / "inbox/post.tif", 4).parent,
        [make_part(1, 2, None), make_part(3, 4, None)],
    )
    sort(inbox, out, parts)
    for move in (False, True):
        sort(out / "unsure", out, [make_part(*pages) for pages in cuts], move=move)
    sort(inbox, out, parts)
    assert sorted(page for pages in read_part_pages(out).values() for page in pages) == [1, 2, 3, 4]
    if len(cuts) == 1:
        LabelStore(out, inbox).join_parts(*(out / name for name in read_part_pages(out)))
        assert list(read_part_pages(out).values()) == [[1, 2, 3, 4]]


def test_stack_in_unsure_is_cut_once_if_parts_are_also_unsure(sort, out):
    write_numbered_stack(out / "unsure/post.tif", 2)
    parts = [make_part(page, page, None, doubtful_pages=[2]) for page in (1, 2)]
    sort(out / "unsure", out, parts)
    assert not any(filing.error for filing in sort(out / "unsure", out, parts, move=True))
    assert list(read_part_pages(out).values()) == [[1], [2]]


@pytest.mark.parametrize("move", [False, True])
def test_extended_document_replaces_its_sidecar(sort, tmp_path, out, move):
    inbox = write_numbered_stack(tmp_path / "inbox/post.tif", 1).parent
    (inbox / "post.txt").write_text("a first reading")
    sort(inbox, out, [make_part(1, 1)])
    write_numbered_stack(inbox / "post.tif", 2)
    assert not sort(inbox, out, [make_part(1, 2)], move=move)[0].error
    assert read_part_pages(out) == {"letter/post.tif": [1, 2]}
    assert [path.read_bytes() for path in (out / REPLACED_DIRECTORY).rglob("*.txt")] == [b"a first reading"]
