"""How soon the review page can be used, and how quickly it answers and refits.

The inboxes of 1,000 and 10,000 repeat rvl16's pages, whose copies count once in a fit.
It needs chromium and chromedriver.
"""

import os
import shutil
import time
from contextlib import closing
from pathlib import Path

import psutil
from selenium.webdriver import Chrome
from selenium.webdriver.support.wait import WebDriverWait

from benchmarks.harness import SHARED_CACHE, create_temp_directory, format_median_range
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.session import ReviewSession
from tests import chromium
from tests.apps.review.client import ReviewClient, serve_session, start_review_process

ACTIONS = 7
LABELLED = 900
PRESS_ENTER = """
const done = arguments[0], start = performance.now();
document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", code: "Enter", bubbles: true }));
requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
"""


def run_benchmark(data: Path) -> dict[str, object]:
    os.environ["FUSEKIT_CACHE_DIR"] = str(SHARED_CACHE)
    pages = sorted(data.glob("rvl16/*/*/*"))
    results: dict[str, object] = {}
    with chromium.start_browser(create_temp_directory()) as browser:
        chromium.emulate_screen(browser, 1280)
        for size in (1000, 10_000):
            inbox = create_temp_directory()
            for index in range(size):
                shutil.copyfile(pages[index % len(pages)], inbox / f"{index}.webp")
            timings = _time_startup(browser, inbox)
            with (
                closing(ReviewSession(inbox, create_temp_directory(), ReviewOptions())) as session,
                serve_session(session) as review,
            ):
                unlabelled = review.list_documents(view="sample", limit=LABELLED)
                for label in {page.parent.name for page in pages}:
                    page_indices = {
                        page_index for page_index, page in enumerate(pages) if page.parent.name == label
                    }
                    documents = [
                        document
                        for document in unlabelled
                        if int(Path(document["name"]).stem) % len(pages) in page_indices
                    ]
                    review.label_documents(documents, label)
                timings |= _time_actions(browser, review, session)
            results |= {f"{size:,} documents: {name}": result for name, result in timings.items()}
    results["Memory after 10,000 (MB)"] = psutil.Process().memory_info().rss // 2**20
    return results


def _time_startup(browser: Chrome, inbox: Path) -> dict[str, object]:
    """Time the first thumbnails and groups from process start, with the pages cached."""
    start, results = time.perf_counter(), {}
    with start_review_process(inbox, "--to", create_temp_directory()) as review:
        browser.get(review.url)
        for name, condition in {
            "a screen of thumbnails (s)": "document.querySelectorAll('.tile img').length >= 12",
            "first groups (s)": "!document.getElementById('title').innerText.includes('Not read')",
        }.items():
            WebDriverWait(browser, 300, 0.1).until(lambda _: browser.execute_script(f"return {condition}"))  # noqa: B023
            results[name] = time.perf_counter() - start
        browser.get("about:blank")
    return results


def _time_actions(browser: Chrome, review: ReviewClient, session: ReviewSession) -> dict[str, object]:
    """Confirm one group in the browser after each refit, and time the responses."""
    review.wait_until_idle(limit=1)
    browser.get(review.url)
    shown, saved, refitted = [], [], []
    for _ in range(ACTIONS):
        time.sleep(2)  # For the thumbnails.
        before, start = session.snapshot, time.perf_counter()
        shown.append(browser.execute_async_script(PRESS_ENTER))
        WebDriverWait(None, 60, 0.005).until(lambda _: session.snapshot is not before)  # noqa: B023
        saved.append(1000 * (time.perf_counter() - start))
        WebDriverWait(None, 60, 0.05).until(lambda _: not session.worker.is_busy)
        refitted.append(time.perf_counter() - start)
    browser.get("about:blank")
    return {
        "key to the next group on screen (ms)": format_median_range(shown),
        "key to saved (ms)": format_median_range(saved),
        f"key to refitted, with {LABELLED} labels (s)": format_median_range(refitted),
    }
