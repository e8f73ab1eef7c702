"""Opens pages from files, in the Chromium that is on PATH."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

NAMES = "chromium", "chromium-browser", "google-chrome"
# It breaks out of an attribute, a template, a script and matplotlib's mathematics.
HOSTILE = """"'></template></script></svg><img src=x onerror="window.ran=1">{{ 7*7 }} $\\é$ &lt;"""


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, NAMES)), None)
    if path is None:
        pytest.skip(f"none of {', '.join(NAMES)} is on PATH")
    with sync_playwright() as playwright:
        # Playwright itself turns off background networking, updates and sync.
        flags = ["--disable-gpu", "--disable-quic"]
        yield playwright.chromium.launch(
            executable_path=path, args=flags, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a page's text. The test fails if the page logs an error, or asks for another file."""
    path, complaints = tmp_path / "page.html", []
    page = browser.new_page(viewport={"width": 1440, "height": 900}, offline=True)
    page.on("pageerror", complaints.append)
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda r: r.url.startswith(path.as_uri()) or complaints.append(r.url))

    def open_text(text, fragment=""):
        path.write_text(text, encoding="ascii")
        page.goto(path.as_uri() + fragment)
        return page

    yield open_text
    page.close()
    assert complaints == []
