"""The page on a narrow screen that is touched."""

import pytest
from playwright.sync_api import expect

from tests.report.page.locators import card, chosen, leaves

pytestmark = pytest.mark.slow


@pytest.fixture
def device():
    return {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


def test_a_tapped_rows_details_come_into_sight(faulty):
    faulty.get_by_role("searchbox").fill("head.weight")
    leaves(faulty).tap()
    chosen(faulty).to_have_text("head.weight")
    chosen(faulty).to_be_in_viewport(ratio=1)
    expect(faulty.locator(".detail canvas").first).to_be_in_viewport(ratio=1)
    faulty.get_by_role("button", name="Back to the list").tap()
    expect(leaves(faulty)).to_be_in_viewport(ratio=1)


def test_a_table_that_is_cut_off_says_so(opened, training):
    page = opened(*training)
    expect(card(page, "Drift by step").get_by_text("Scroll sideways")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.set_viewport_size({"width": 800, "height": 640})
    expect(card(page, "Drift by step").get_by_text("Scroll sideways")).to_be_hidden()


def test_controls_fit_a_finger(faulty):
    expect(faulty.get_by_role("button", name="Copy")).to_be_visible()
    controls = faulty.locator(":is(button, input, select, summary, [role=treeitem]):visible")
    assert min(controls.evaluate_all("all => all.map(each => each.offsetHeight)")) >= 40
