"""A page in a real Chromium. A conftest.py imports the fixture for the tests beside it."""

import shutil

import pytest

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_TIMEOUT_MS = 60_000


@pytest.fixture
def page():
    """A Playwright page. `page.errors` lists console errors, and must be empty at the end.

    A test that expects some, as from a server that it stops, removes them from the list.
    """
    sync_api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := next(filter(None, map(shutil.which, _NAMES)), None)):
        pytest.skip("Chromium is not on the PATH")
    with sync_api.sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        page = browser.new_page(viewport={"width": 1600, "height": 1000})
        page.set_default_timeout(_TIMEOUT_MS)
        sync_api.expect.set_options(timeout=_TIMEOUT_MS)
        page.errors = errors = []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(f"{error}\n{error.stack}"))
        yield page
        browser.close()
    assert not errors
