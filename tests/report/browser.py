"""Open a report in a real browser, offline, and check that it works."""

import os
import shutil
from pathlib import Path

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
_OVERFLOW = "document.documentElement.scrollWidth - document.documentElement.clientWidth"


def chromium():
    """The browser on PATH. Without one a test is skipped, except in CI."""
    names = ("chromium", "chromium-browser", "google-chrome")
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    return path


def check_report(path, screenshots=None):
    """Assert that the report draws every figure, asks for nothing, logs no error and fits.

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

    executable = chromium()
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=executable) as browser,
    ):
        page = browser.new_page(offline=True, viewport={"width": WIDTHS[0], "height": 800})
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
        injected = page.locator("main :is(script, img, iframe, a:not(.modebar-btn, nav a))").count()
        assert not injected, "text became markup"
        assert not problems, problems
        return page.locator("main").text_content()
