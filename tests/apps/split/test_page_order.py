import pytest

import fusekit
from tests.apps.split.stacks import BLANK_PAGE, make_document, write_stack

NUMBERINGS = ["Page {} of {}", "Seite {} von {}", "Страница {} из {}", "{}/{}", "- {} -", "{}"]
ORDERS = {
    "reversed": lambda pages: pages[::-1],
    "fronts, then backs reversed": lambda pages: pages[::2] + pages[1::2][::-1],
    "fronts, then backs": lambda pages: pages[::2] + pages[1::2],
    "backs, then fronts": lambda pages: pages[1::2] + pages[::2],
}


def build_numbered(label, seed, numbering=NUMBERINGS[0]):
    pages = make_document(label, seed)
    return [
        (image, f"{text}\n{numbering.format(number, len(pages))}")
        for number, (image, text) in enumerate(pages, 1)
    ]


def build_letters(count, numbering=NUMBERINGS[0]):
    return [page for seed in range(count) for page in build_numbered("letter", 70 + seed, numbering)]


def get_confident_ranges(parts):
    return [(part.first_page, part.last_page) for part in parts if part.label]


@pytest.mark.parametrize("numbering", NUMBERINGS)
@pytest.mark.parametrize("order", ORDERS)
def test_misordered_stack_has_no_confident_part(classifier, tmp_path, order, numbering):
    parts = classifier.split(write_stack(tmp_path / "stack.tif", ORDERS[order](build_letters(3, numbering))))
    assert get_confident_ranges(parts) == []
    assert all(part.reason.startswith("pages out of order") and part.confidence == 0 for part in parts)


@pytest.mark.parametrize("order", ORDERS)
def test_misordered_stack_is_detected_with_blank_backs_and_unnumbered_documents(classifier, tmp_path, order):
    pages = [*make_document("letter", 80), *build_numbered("report", 81), BLANK_PAGE, *build_letters(2)]
    assert (
        get_confident_ranges(classifier.split(write_stack(tmp_path / "stack.tif", ORDERS[order](pages))))
        == []
    )


def test_number_in_a_header_block_is_used_by_a_run_without_boundaries(trained, tmp_path):
    documents = [make_document("invoice", 70), make_document("letter", 71)[:1]]
    pages = [
        (image, f"{text}\n" * 7 + f"Seite {number} von 2\n" + f"{text}\n" * 4)
        for number in (1, 2)
        for [(image, text)] in documents
    ]
    parts = fusekit.load(trained).split(write_stack(tmp_path / "stack.tif", pages))
    assert [part.reason.partition(":")[0] for part in parts] == ["pages out of order"] * 4


def test_single_reversed_document_leaves_distant_parts_confident(classifier, tmp_path):
    pages = [*build_letters(2), *build_numbered("report", 80)[::-1], *build_letters(2)]
    confident_ranges = get_confident_ranges(classifier.split(write_stack(tmp_path / "stack.tif", pages)))
    assert {(1, 2), (10, 11)} <= set(confident_ranges) <= {(1, 2), (3, 4), (8, 9), (10, 11)}


def test_ordered_stack_is_accepted_with_omitted_pages_and_missing_numbers(classifier, tmp_path):
    first, second = build_numbered("letter", 80), make_document("letter", 80)
    pages = [first[0], second[1], *build_letters(1), first[0], second[0], first[1]]
    parts = classifier.split(write_stack(tmp_path / "stack.tif", pages))
    assert not any("out of order" in (part.reason or "") for part in parts)
    assert (3, 4) in get_confident_ranges(parts)


def test_reversed_stack_is_detected_if_first_pages_are_unnumbered(classifier, tmp_path):
    pages = [
        page
        for seed in (70, 71)
        for page in (make_document("letter", seed)[0], build_numbered("letter", seed, "Page {}")[1])
    ]
    parts = classifier.split(write_stack(tmp_path / "stack.tif", pages[::-1]))
    assert all((part.reason or "").startswith("pages out of order") for part in parts)


def test_isolated_numbers_are_not_page_numbers(classifier, tmp_path):
    pages = [page for seed in (70, 71, 72) for page in make_document("letter", seed)]
    for index, number in [(0, 2), (3, 1)]:
        pages[index] = (pages[index][0], f"{pages[index][1]}\n{number}")
    parts = classifier.split(write_stack(tmp_path / "stack.tif", pages))
    assert get_confident_ranges(parts) == [(1, 2), (3, 4), (5, 6)]
