import base64
import io
from unittest.mock import Mock

import pytest
from selenium.common import StaleElementReferenceException
from selenium.webdriver.support.wait import WebDriverWait

from fusekit import FusekitError
from tests import chromium
from tests.chromium import emulate_screen, get_horizontal_overflow
from tests.factories import make_page

browser = chromium.browser

DROP_SCRIPT = """
const transfer = new DataTransfer();
for (const [name, content] of arguments) {
  transfer.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], name));
}
const zone = document.getElementById("drop");
zone.dispatchEvent(new DragEvent("drop", { dataTransfer: transfer, bubbles: true }));
"""


def wait_for_elements(browser, selector, count=1):
    def find_displayed(browser):
        elements = [
            element for element in browser.find_elements("css selector", selector) if element.is_displayed()
        ]
        return elements if len(elements) >= count else None

    return WebDriverWait(browser, 60, 0.1, [StaleElementReferenceException]).until(find_displayed)


def wait_for_cards(browser, count):
    """Wait until `count` cards have a result, and return the text lines of every card."""
    return [card.text.splitlines() for card in wait_for_elements(browser, "article:not(.waiting)", count)]


def drop_files(browser, *files):
    browser.execute_script(
        DROP_SCRIPT, *([name, base64.b64encode(content).decode()] for name, content in files)
    )


def read_scan_with_sidecar(scans, label, name="a"):
    return [(f"{name}.{suffix}", (scans / label / f"0.{suffix}").read_bytes()) for suffix in ("png", "txt")]


def test_selected_scan_shows_its_label_and_probabilities(browser, serve, classifier, scans):
    browser.get(str(serve().base_url))
    browser.find_element("id", "files").send_keys(f"{scans}/report/0.png\n{scans}/report/0.txt")
    [card] = wait_for_elements(browser, "article.answered")
    [expected] = classifier.predict(scans / "report/0.png")
    assert card.find_element("tag name", "h2").text == "report"
    displayed = dict(row.text.split() for row in card.find_elements("tag name", "tr"))
    assert displayed == {label: f"{probability:.1%}" for label, probability in expected.probabilities.items()}
    assert browser.get_log("browser") == []


def test_uploads_wait_for_a_valid_token_and_names_are_escaped(browser, serve, scans):
    browser.get(str(serve(token="secret").base_url))
    drop_files(browser, *read_scan_with_sidecar(scans, "letter", "<i>a</i>"))
    [token] = wait_for_elements(browser, "#token")
    drop_files(browser, ("empty.pdf", b""))
    token.send_keys("guess\n")
    WebDriverWait(browser, 60, 0.1).until(
        lambda _: "is wrong" in browser.find_element("id", "login-prompt").text
    )
    token.clear()
    token.send_keys("secret\n")
    failed_card, predicted_card = wait_for_cards(browser, 2)
    assert predicted_card[:2] == ["letter", "<i>a</i>.png"]
    assert failed_card == ["Not read", "empty.pdf", "the file is empty", "Try again"]


def test_rejected_upload_keeps_its_card_and_can_be_retried(browser, serve, classifier, scans, monkeypatch):
    browser.get(str(serve().base_url))
    with monkeypatch.context() as patch:
        patch.setattr(classifier, "admit", Mock(side_effect=FusekitError("out of order")))
        drop_files(browser, *read_scan_with_sidecar(scans, "letter"))
        wait_for_cards(browser, 1)
    drop_files(browser, *read_scan_with_sidecar(scans, "report"))
    assert [card[0] for card in wait_for_cards(browser, 2)] == ["report", "Refused"]
    browser.find_element("css selector", "article button").click()
    assert (
        len({element.get_attribute("src") for element in wait_for_elements(browser, "article img", 2)}) == 2
    )


def test_ambiguous_sidecar_fails_both_scans(browser, serve, scans):
    browser.get(str(serve().base_url))
    scan, text = read_scan_with_sidecar(scans, "letter")
    drop_files(browser, scan, ("a.jpg", scan[1]), text)
    assert [card[:2] for card in wait_for_cards(browser, 2)] == [["Not read", "a.png"], ["Not read", "a.jpg"]]


@pytest.mark.parametrize("file_format", ["pdf", "tiff"])
def test_low_confidence_card_shows_page_count_in_a_narrow_viewport(browser, serve, classifier, file_format):
    classifier.run.manifest.threshold = 1.0
    page, text = make_page("letter", 0)
    page.save(stream := io.BytesIO(), file_format, save_all=True, append_images=[page] * 2)
    emulate_screen(browser, 390)
    browser.get(str(serve().base_url))
    drop_files(
        browser,
        (f"{'a' * 150}.{file_format}", stream.getvalue()),
        (f"{'a' * 150}.txt", "\f".join([text] * 3).encode()),
    )
    [[heading, _, guess, pages, *_]] = wait_for_cards(browser, 1)
    assert (heading, pages) == ("Unsure", "3 of 3 pages read")
    assert guess.startswith("Best guess: letter.") and "threshold of 100.0%" in guess
    assert wait_for_elements(browser, "article img")[0].get_property("naturalWidth") > 0
    assert get_horizontal_overflow(browser) == 0


@pytest.mark.parametrize("kind", ["regression", "multilabel"])
def test_table_columns_get_form_fields_and_every_task_is_rendered(browser, serve, table_runs, scans, kind):
    run = table_runs[kind]
    browser.get(str(serve(run).base_url))
    wait_for_elements(browser, "[name=size]")[0].send_keys("5")
    drop_files(browser, read_scan_with_sidecar(scans, "letter")[0])
    [expected] = run.predict({"image": str(scans / "letter/0.png"), "size": 5})
    assert wait_for_cards(browser, 1)[0][0] == run.task.describe(expected)
    browser.find_element("css selector", "#row button").click()
    assert wait_for_cards(browser, 2)[0][1] == "5"
