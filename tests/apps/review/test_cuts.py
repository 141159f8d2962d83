"""Page numbers in a part that was joined across a separator sheet."""

import io
import shutil
import time

import pytest
from PIL import Image
from selenium.webdriver import Keys

import fusekit
from tests import chromium
from tests.apps.review.test_page import press_keys, wait_for_text
from tests.apps.sort import test_stacks
from tests.apps.sort.test_stacks import make_part
from tests.apps.split.stacks import write_stack

browser, sort = chromium.browser, test_stacks.sort
GREY_STEP = 30


@pytest.fixture
def classifier(trained):
    return fusekit.load(trained)


@pytest.fixture
def joined_client(start_review, sort, inbox, tmp_path):
    """One part of pages 1, 2, 4, 5 and 6, with a doubtful cut before page 5."""
    shutil.rmtree(inbox)
    pages = [(Image.new("L", (200, 260), GREY_STEP * page), f"page {page}") for page in range(1, 7)]
    write_stack(inbox / "post.tif", pages)
    sort(
        inbox,
        tmp_path / "sorted",
        [make_part(1, 2, None), make_part(4, 6, None, separators=[3], doubtful_pages=[5])],
    )
    client = start_review()
    client.post("join", ids=[document["id"] for document in client.list_documents()])
    return client


def list_part_names(directory):
    return sorted(path.name for path in directory.glob("sorted/unsure/*.tif"))


def get_stack_page(client, document, page):
    """Return the stack's page number of the image that the server shows as `page` of `document`."""
    image = Image.open(io.BytesIO(client.client.get(f"/api/pages/{document['id']}/{page}").content))
    return round(image.convert("L").getpixel((50, 50)) / GREY_STEP)


@pytest.mark.parametrize(("page", "expected"), [(2, [1, 2]), (3, [1, 4]), (4, [1, 5]), (5, [1, 6])])
def test_cut_starts_a_part_at_the_displayed_page(joined_client, page, expected):
    [document] = joined_client.list_documents()
    assert get_stack_page(joined_client, document, page) == expected[1]
    joined_client.post("cut", ids=[document["id"]], page=page)
    assert (
        sorted(get_stack_page(joined_client, half, 1) for half in joined_client.list_documents()) == expected
    )


@pytest.mark.parametrize("page", [-1, 0, 6])
def test_cut_rejects_a_page_outside_the_part(joined_client, page):
    [document] = joined_client.list_documents()
    assert f"no page {page}" in joined_client.post("cut", 409, ids=[document["id"]], page=page)["detail"]


def test_uncertain_cut_shows_both_pages_and_can_be_confirmed(joined_client):
    [group] = joined_client.post("state", view="cuts")["groups"]
    [document] = group["documents"]
    assert [get_stack_page(joined_client, document, page) for _, page in group["pages"]] == [4, 5]
    assert joined_client.post("keep", ids=[document["id"]], page=group["pages"][1][1])["counts"]["cuts"] == 0


def test_uncertain_cut_after_a_joined_part_shows_its_last_page(start_review, sort, inbox, tmp_path):
    shutil.rmtree(inbox)
    test_stacks.write_numbered_stack(inbox / "post.tif", 4)
    parts = [
        make_part(1, 3, None, separators=[2], doubtful_pages=[4]),
        make_part(4, 4, None, doubtful_pages=[4]),
    ]
    sort(inbox, tmp_path / "sorted", parts)
    [group] = start_review().post("state", view="cuts")["groups"]
    assert group["pages"] == [[0, 2], [1, 1]]


def test_browser_cuts_at_the_selected_page_in_both_views(browser, joined_client, tmp_path):
    chromium.emulate_screen(browser, 1200)
    browser.get(joined_client.url)
    wait_for_text(browser, ".tile", "5 pages")
    press_keys(browser, "o")
    wait_for_text(browser, "figcaption", "Page 3 of 5")
    time.sleep(0.6)  # Wait for INPUT_GUARD_MS to pass.
    browser.execute_script("document.querySelector('[data-command=cutDocument][data-value=\"3\"]').click()")
    wait_for_text(browser, "#totals", "0 of 2")
    assert list_part_names(tmp_path) == ["post-p001-002.tif", "post-p004-006.tif"]
    press_keys(browser, "u")
    wait_for_text(browser, "#totals", "0 of 1")
    press_keys(browser, Keys.ESCAPE, "d")
    wait_for_text(browser, "figcaption", "pages 1 to 6: page 3")
    time.sleep(0.6)
    press_keys(browser, Keys.ENTER)
    wait_for_text(browser, "#empty", "No cut is in doubt")
    assert list_part_names(tmp_path) == ["post-p001-004.tif", "post-p005-006.tif"]
    browser.get("about:blank")
