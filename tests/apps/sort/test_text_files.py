"""Which `.txt` files are documents, in an inbox and in training data."""

import pytest

import fusekit
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.session import ReviewSession
from tests.apps.review.conftest import TEXT_ONLY_CONFIG
from tests.factories import make_page, make_scans


def create_files(directory, text_count, pdf_count, label="letter"):
    directory.mkdir(parents=True)
    for seed in range(text_count):
        (directory / f"text{seed}.txt").write_text(make_page(label, 20 + seed)[1])
    for seed in range(pdf_count):
        page, text = make_page(label, 40 + seed)
        page.save(directory / f"scan{seed}.pdf")
        (directory / f"scan{seed}.txt").write_text(text)
    return directory


def count_records(directory):
    """Return the numbers of text-only records and of scans."""
    records = fusekit.create("sources", "folder", path=directory).load().records
    scan_count = sum("image" in record.inputs for record in records)
    return len(records) - scan_count, scan_count


@pytest.fixture(scope="module")
def text_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("texts")
    for image in make_scans(directory / "data", 6).rglob("*.png"):
        image.unlink()
    return fusekit.train(TEXT_ONLY_CONFIG, data=directory / "data", out=directory / "run").run.directory


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ([(5, 2), (5, 2)], (0, 4)),
        ([(3, 1), (3, 1)], (0, 2)),
        ([(9, 0), (0, 2), (0, 2)], (9, 4)),
        ([(6, 2), (6, 0)], (12, 0)),
        ([(1, 0), (0, 2)], (0, 2)),
    ],
)
def test_only_stray_documents_are_excluded_from_training_data(tmp_path, counts, expected):
    for index, (text_count, pdf_count) in enumerate(counts):
        create_files(tmp_path / f"class{index}", text_count, pdf_count)
    assert count_records(tmp_path) == expected


@pytest.mark.parametrize("counts", [(1, 1), (2, 3)])
def test_text_run_sorts_reviews_and_retrains_on_every_file(text_run, tmp_path, out, counts):
    inbox = create_files(tmp_path / "mixed", *counts)
    session = ReviewSession(inbox, out, ReviewOptions(run=text_run))
    session.close()
    assert len(session.snapshot.documents) == sum(counts)
    assert len(fusekit.sort(text_run, inbox, out, min_confidence=0)) == sum(counts)
    assert count_records(out) == counts


def test_scan_run_leaves_orphan_texts_in_the_inbox(classifier, tmp_path, out):
    inbox = create_files(tmp_path / "mixed", 5, 2)
    filings = fusekit.sort(classifier, inbox, out, min_confidence=0, move=True)
    assert [filing.to for filing in filings] == ["letter/scan0.pdf", "letter/scan1.pdf"]
    assert len(list(inbox.iterdir())) == 5


def test_texts_of_deleted_scans_do_not_become_examples(classifier, inbox, out):
    fusekit.sort(classifier, inbox, out, min_confidence=0)
    (out / "invoice/invoice.png").unlink()
    (out / "report/report.png").unlink()
    assert count_records(out) == (0, 1)
