import shutil
import time
from types import SimpleNamespace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import fusekit
from fusekit.apps.sort.journal import Journal
from fusekit.inference.prediction import Part
from tests import chromium
from tests.apps.review.client import start_review_process
from tests.apps.split.stacks import write_stack
from tests.chromium import emulate_screen, get_horizontal_overflow
from tests.factories import make_page

browser = chromium.browser

MARKUP = "<img src=x> " + "Donaudampfschifffahrt" * 4


def wait_for_text(browser, selector, text=""):
    script = (
        "return [...document.querySelectorAll(arguments[0])].some((e) => e.innerText.includes(arguments[1]))"
    )
    WebDriverWait(browser, 60, 0.1).until(lambda _: browser.execute_script(script, selector, text))


def list_tile_names(browser):
    return browser.execute_script("return [...document.querySelectorAll('.tile')].map((e) => e.ariaLabel)")


def press_keys(browser, *keys):
    ActionChains(browser).send_keys(*keys).perform()


def count_filed_scans(directory):
    return len(list(directory.glob("*.png")))


def test_keyboard_labels_and_undoes_a_group_across_two_tabs(browser, start_review, tmp_path):
    client = start_review()
    client.wait_until_idle()
    emulate_screen(browser, 1200)
    browser.get(client.url)
    wait_for_text(browser, ".tile img")
    group = list_tile_names(browser)
    press_keys(browser, Keys.SPACE, "c", "mail", Keys.ENTER)  # Deselects the first.
    wait_for_text(browser, "#totals", f"{len(group) - 1} of 30")
    assert count_filed_scans(tmp_path / "sorted/mail") == len(group) - 1
    [action] = Journal(tmp_path / "sorted").actions.values()
    assert list(action.unticked.values()) == ["mail"]
    press_keys(browser, "u")
    wait_for_text(browser, "#totals", "0 of 30")
    assert list_tile_names(browser) == group
    press_keys(browser, "o")
    wait_for_text(browser, "#pages img")
    press_keys(browser, Keys.ESCAPE, "a", "c", "post", Keys.ENTER)
    wait_for_text(browser, "#totals", f"{len(group)} of 30")

    first, next_group = browser.current_window_handle, list_tile_names(browser)
    browser.switch_to.new_window()
    browser.get(client.url)
    wait_for_text(browser, "#totals", f"{len(group)} of 30")
    press_keys(browser, "e", "post", Keys.ENTER)
    wait_for_text(browser, "#picker-title", "Rename “post”")
    press_keys(browser, "letters", Keys.ENTER)
    wait_for_text(browser, "#classes", "letters")
    browser.close()
    browser.switch_to.window(first)
    wait_for_text(browser, "#classes", "letters")
    assert list_tile_names(browser) == next_group
    ActionChains(browser).key_down(Keys.SHIFT).send_keys("1").key_up(Keys.SHIFT).perform()
    wait_for_text(browser, "#totals", f"{len(group) + 1} of 30")
    assert count_filed_scans(tmp_path / "sorted/letters") == len(group) + 1
    assert browser.get_log("browser") == []


def test_long_names_are_escaped_and_fit_a_narrow_viewport_with_a_token(browser, start_review, inbox):
    for path in list(inbox.rglob("*.*")):
        path.rename(path.with_name(MARKUP + path.name))
    client = start_review(token="secret", classes=[MARKUP])
    emulate_screen(browser, 390, "dark")
    browser.get(client.url)
    wait_for_text(browser, "#login[open]", "FUSEKIT_TOKEN")
    press_keys(browser, "guess", Keys.ENTER)
    wait_for_text(browser, "#login[open]", "wrong")
    press_keys(browser, "secret", Keys.ENTER)
    wait_for_text(browser, ".tile", MARKUP)
    wait_for_text(browser, "#choices", MARKUP)
    assert get_horizontal_overflow(browser) == 0
    press_keys(browser, "b", Keys.DOWN, Keys.ENTER)
    wait_for_text(browser, "#class-name", MARKUP)
    assert get_horizontal_overflow(browser) == 0
    assert not browser.find_elements("css selector", "img[src=x]")
    browser.get("about:blank")
    browser.get_log("browser")


@pytest.mark.slow
def test_labels_survive_a_server_kill_and_the_page_reconnects(browser, inbox, tmp_path):
    emulate_screen(browser, 1200)
    with start_review_process(inbox, "--to", tmp_path / "sorted", "--config", "fast") as first:
        browser.get(first.url)
        wait_for_text(browser, ".tile")
        press_keys(browser, "c", "mail", Keys.ENTER)
        wait_for_text(browser, "#classes", "mail")
        count = count_filed_scans(tmp_path / "sorted/mail")
    wait_for_text(browser, "#error", "does not answer")
    arguments = inbox, "--to", tmp_path / "sorted", "--config", "fast"
    with start_review_process(*arguments, port=first.client.base_url.port) as second:
        assert second.post("state")["counts"]["decided"] == count > 0
        press_keys(browser, "u")
        wait_for_text(browser, "#totals", "0 of 30")
        assert count_filed_scans(tmp_path / "sorted/mail") == 0
        browser.get("about:blank")
    browser.get_log("browser")


def test_single_key_joins_cuts_or_confirms_an_uncertain_cut(
    browser, start_review, inbox, trained, tmp_path, monkeypatch
):
    shutil.rmtree(inbox)
    write_stack(inbox / "post.tif", [make_page("letter", page) for page in range(5)])
    uncertain_fields = {
        "label": None,
        "reason": "a doubtful cut",
        "confidence": 0.9,
        "probabilities": {"letter": 0.9},
    }
    ranges = [(1, 1, [2]), (2, 5, [2, 4, 5])]
    parts = [
        Part(uncertain_fields, first_page=first, last_page=last, doubtful_pages=pages)
        for first, last, pages in ranges
    ]
    classifier = fusekit.load(trained)
    splitter = SimpleNamespace(split_records=lambda records: [parts])
    monkeypatch.setattr(classifier, "splitter", lambda **options: splitter)  # Fixes the uncertain cuts.
    fusekit.sort(classifier, inbox, tmp_path / "sorted", split=True)
    client = start_review()
    emulate_screen(browser, 1200)
    browser.get(client.url)
    wait_for_text(browser, "#totals", "0 of 2")
    press_keys(browser, "d")
    for key, caption in [
        (Keys.ENTER, "pages 2 to 5: page 1"),
        ("k", "pages 1 to 5: page 3"),
        (Keys.ENTER, "page 5"),
    ]:
        wait_for_text(browser, "figcaption", caption)
        time.sleep(0.6)  # Wait for INPUT_GUARD_MS to pass.
        press_keys(browser, key)
    wait_for_text(browser, "#empty", "No cut is in doubt")
    assert sorted(document["name"] for document in client.list_documents()) == [
        "post.tif, page 5",
        "post.tif, pages 1 to 4",
    ]
    assert len(list(tmp_path.glob("sorted/unsure/*.tif"))) == 2
    browser.get("about:blank")
    browser.get_log("browser")
