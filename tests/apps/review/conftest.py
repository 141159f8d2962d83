from contextlib import ExitStack, closing

import pytest

from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.session import ReviewSession
from tests.apps.review.client import serve_session
from tests.factories import make_scans

TEXT_ONLY_CONFIG = {
    "branches": {"text": {"input": "text", "frozen": True, "encoder": {"kind": "tfidf", "width": 16}}},
    "fusion": {"kind": "concat"},
    "train": {"optimizer": "auto", "ocr_sample": 0},
}


@pytest.fixture
def inbox(tmp_path):
    """Return a directory with ten scans in each of three subdirectories, named after their true class."""
    return make_scans(tmp_path / "pile", 10, first=30)


@pytest.fixture
def start_review(tmp_path, inbox, monkeypatch):
    """Return a function that serves a review of `inbox` on a free loopback port, and returns its client."""
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:

        def start_session(token=None, **options):
            options = ReviewOptions(
                **(options if "run" in options else {"config": TEXT_ONLY_CONFIG} | options)
            )
            session = stack.enter_context(closing(ReviewSession(inbox, tmp_path / "sorted", options)))
            return stack.enter_context(serve_session(session, token))

        yield start_session
