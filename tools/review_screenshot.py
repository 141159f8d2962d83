"""Retakes docs/images/review.png, on generated pages: python -m tools.review_screenshot

It needs chromium and chromedriver. The pages' own classes stand in for a person's first labels.
"""

import tempfile
from contextlib import closing
from pathlib import Path

from selenium.webdriver.support.wait import WebDriverWait

import fusekit
from fusekit.apps.review.options import ReviewOptions
from fusekit.apps.review.session import ReviewSession
from tests import chromium
from tests.apps.review.client import serve_session

SCREENSHOT_PATH = Path(__file__).parents[1] / "docs/images/review.png"
CLASSES = ("Email", "Form", "Letter", "News", "Resume")
PER_CLASS = 18
RANDOM_LABELS = 24
SCREEN = {"width": 1280, "height": 860, "deviceScaleFactor": 1, "mobile": False}
ALL_SHOWN = "return document.querySelector('.tile') && !document.querySelector('.picture:empty')"


def main(directory: Path) -> None:
    (inbox := directory / "pile").mkdir()
    records = fusekit.create("sources", "sample", per_class=PER_CLASS).load().records
    labels = {}
    for record in (candidate for candidate in records if candidate.label in CLASSES):
        name = f"scan-{record.inputs['image'].digest[:6]}.jpg"
        (inbox / name).write_bytes(record.inputs["image"].read())
        labels[name] = record.label
    session = ReviewSession(inbox, directory / "sorted", ReviewOptions(config="fast"))
    with (
        closing(session),
        serve_session(session) as review,
        chromium.start_browser(directory / "profile") as browser,
    ):
        for document in review.list_documents(view="sample")[:RANDOM_LABELS]:
            review.label_documents([document], labels[document["name"]])
        review.wait_until_idle()
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", SCREEN)
        browser.get(review.url)
        WebDriverWait(browser, 120).until(lambda _: browser.execute_script(ALL_SHOWN))
        browser.save_screenshot(SCREENSHOT_PATH)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temp_directory:
        main(Path(temp_directory))
