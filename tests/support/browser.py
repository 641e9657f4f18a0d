"""A page in a real Chromium, and measurements of what it shows."""

import shutil

import pytest

OVERFLOWING = """() => [document.documentElement, ...document.querySelectorAll("section")]
    .filter(each => each.scrollWidth > each.clientWidth).map(each => each.id || each.tagName)"""

# WCAG 2's ratio, of each text against the nearest background behind it.
LEAST_CONTRAST = """() => {
    const linear = c => (c /= 255) <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4;
    const light = colour => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map(linear);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = each => {
        const colour = getComputedStyle(each).backgroundColor;
        return colour === "rgba(0, 0, 0, 0)" ? behind(each.parentElement) : colour;
    };
    return Math.min(...[...document.querySelectorAll("body *")].map(each => {
        const ratio = light(getComputedStyle(each).color) / light(behind(each));
        return each.innerText ? Math.max(ratio, 1 / ratio) : 21;
    }));
}"""


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=40_000)
    return sync_api.expect(locator)


@pytest.fixture
def page():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium).new_page()
