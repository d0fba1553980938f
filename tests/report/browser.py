"""Open a report in a real browser, offline, and check that it works."""

import os
import shutil
import unicodedata
from contextlib import contextmanager
from pathlib import Path

import pypdfium2
import pytest
from playwright.sync_api import sync_playwright

WIDTHS = (1280, 375)

_DRAWN = """() => [...document.querySelectorAll('.plot')].every(
    plot => plot.querySelector('.scatterlayer .trace path, .heatmaplayer image'))"""
_FITTED = """() => [...document.querySelectorAll('.plot')].every(plot => Math.abs(
    plot.querySelector('.main-svg').getBoundingClientRect().width - plot.clientWidth) < 2)"""
_LOST_LEGENDS = """() => [...document.querySelectorAll('.plot .legend')].filter(legend => {
    const [box, plot] = [legend, legend.closest('.plot')].map(e => e.getBoundingClientRect());
    return box.top < plot.top - 2 || box.bottom > plot.bottom + 2;
}).length"""
_INJECTED = "main :is(script, img, iframe, a:not(.modebar-btn, nav a, [href='#warnings']))"
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


def chromium():
    """The browser on PATH. Without one a test is skipped, except in CI."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    return path


@contextmanager
def new_page(**settings):
    executable = chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        viewport = {"width": WIDTHS[0], "height": 800}
        page = browser.new_page(offline=True, viewport=viewport, **settings)
        page.set_default_timeout(120_000)  # a busy machine can take long to load plotly.js
        yield page


def print_page(page):
    """Print on A4, assert that every table's headings are on the paper, and return the PDF."""
    document = pypdfium2.PdfDocument(page.pdf(format="A4", print_background=True))
    printed = _squeezed("".join(sheet.get_textpage().get_text_bounded() for sheet in document))
    # Each whole row, since one heading alone may also be a word of the prose.
    headings = page.locator("thead").all_text_contents()
    assert headings
    assert [row for row in headings if _squeezed(row) not in printed] == []
    return document


def _squeezed(text):
    """Keep what survives printing: a line may break anywhere, and letters join in ligatures."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text)))


def check_report(path, screenshots=None):
    """Assert that the report draws every figure, asks for nothing, logs no error, fits and prints.

    Returns the text of the page and of its figures. With `screenshots`, a folder, saves the page
    there at each width.
    """
    address = Path(path).resolve().as_uri()
    problems = []

    def on_request(request):
        if request.url != address and not request.url.startswith(("data:", "blob:")):
            problems.append(f"request for {request.url}")

    def on_console(message):
        if message.type == "error":
            problems.append(f"console error: {message.text}")

    with new_page() as page:
        page.on("request", on_request)
        page.on("console", on_console)
        page.on("pageerror", lambda error: problems.append(f"script error: {error}"))
        page.goto(address)
        assert not problems, problems
        assert page.locator(".plot").count(), "the report has no figures"
        for link in page.locator("nav a").all():  # each unfolds its section
            link.click()
            page.wait_for_function("!document.querySelector(':target > details:not([open])')")
        page.wait_for_function(_DRAWN)
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function(_FITTED)
            overflow = page.evaluate(_OVERFLOW)
            assert overflow <= 0, f"the page is {overflow} px too wide at {width} px"
            assert not page.evaluate(_LOST_LEGENDS), "a legend is outside its figure"
            if screenshots:
                page.screenshot(path=Path(screenshots) / f"report-{width}.png", full_page=True)
        assert not page.locator(_INJECTED).count(), "text became markup"
        print_page(page)
        assert not problems, problems
        return page.locator("main").text_content()
