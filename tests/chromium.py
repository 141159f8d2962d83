"""Headless Chromium fixture for the browser tests."""

import os
import shutil

import pytest
from selenium import webdriver

FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


def start_browser(profile):
    """Start Chromium with the user data directory `profile`. Requires chromium and chromedriver on PATH."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [*FLAGS.split(), "disable-sync", f"user-data-dir={profile}"]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("needs chromium and chromedriver on PATH")
    with start_browser(tmp_path_factory.mktemp("profile")) as chrome:
        yield chrome


def emulate_screen(browser, width, scheme="light"):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)


def get_horizontal_overflow(browser):
    """Return the number of pixels by which the page is wider than the viewport."""
    return browser.execute_script("const e = document.documentElement; return e.scrollWidth - e.clientWidth")
