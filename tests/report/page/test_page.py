"""The page as a whole: in a browser, in a notebook, and with no script."""

import numpy as np
import pytest
from playwright.sync_api import expect

import tracediff
from tests.report.dumps import SPELT, VALUES, compare, dump
from tests.report.page.locators import FAULT, chosen, leaves, matches
from tracediff.report.formats.page import document
from tracediff.report.formats.page.pictures import Budget

pytestmark = pytest.mark.slow

PIXELS = """canvas => {
  const copy = new OffscreenCanvas(1, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  return [...copy.getImageData(0, 0, 1, canvas.height).data];
}"""


def test_it_opens_at_the_fault(faulty):
    expect(faulty.locator("h1")).to_contain_text("FAIL first divergence in blocks.1.down")
    expect(faulty.locator(".courses .flag")).to_have_text("first divergence")
    expect(faulty.get_by_role("treeitem", selected=True)).to_be_attached()
    chosen(faulty).to_have_text(FAULT)
    expect(faulty.locator(".detail tbody tr")).to_have_count(5)


def test_the_heat_map_shows_the_positions_that_differ_in_either_theme(faulty):
    canvas = faulty.locator(".featured canvas").first
    light = np.reshape(canvas.evaluate(PIXELS), (10, 4))
    faulty.get_by_role("button", name="Light / dark").click()
    dark = np.reshape(canvas.evaluate(PIXELS), (10, 4))
    for colours in (light, dark):
        assert (colours != colours[0]).any(axis=1).tolist() == [False] * 4 + [True] * 6
    assert dark[0, :3].max() < 80 < 200 < light[0, :3].min()


def test_search_and_filters(faulty):
    faulty.get_by_role("searchbox").fill("BLOCKS.2 norm")
    expect(leaves(faulty)).to_have_count(4)
    faulty.get_by_label("Stage", exact=True).select_option("parameters")
    expect(leaves(faulty).locator(".name")).to_have_text(["weight", "bias"])
    leaves(faulty).last.click()
    chosen(faulty).to_have_text("blocks.2.norm.bias")
    faulty.get_by_label("Status").select_option("fail")
    matches(faulty).to_have_text("No tensor matches.")


def test_a_link_opens_a_tensor_that_the_filters_hide(faulty):
    faulty.get_by_role("searchbox").fill("head.weight")
    leaves(faulty).click()
    chosen(faulty).to_have_text("head.weight")
    address = faulty.url
    faulty.locator(".featured a").click()
    chosen(faulty).to_have_text(FAULT)
    expect(faulty.get_by_role("searchbox")).to_have_value("")
    faulty.go_back()
    chosen(faulty).to_have_text("head.weight")
    faulty.goto("about:blank")
    faulty.goto(address)
    chosen(faulty).to_have_text("head.weight")
    faulty.goto(address.replace("head", "tail"))
    expect(faulty.locator(".detail")).to_have_text("This report has no tensor tail.weight.")


def test_the_keyboard_is_enough(faulty):
    faulty.keyboard.press("/")
    faulty.keyboard.type("embed")
    for key in ("Enter", "End", "Enter"):
        faulty.keyboard.press(key)
    chosen(faulty).to_have_text("embed.weight")
    for key in ("ArrowLeft", "ArrowLeft"):
        faulty.keyboard.press(key)
    expect(leaves(faulty)).to_have_count(0)
    faulty.locator(".courses .plot").focus()
    for key in ("End", "Enter"):
        faulty.keyboard.press(key)
    chosen(faulty).to_have_text("output")


def test_a_point_of_the_plot_opens_its_tensor(faulty):
    plot = faulty.locator(".courses .plot")
    plot.click(position={"x": plot.bounding_box()["width"] - 10, "y": 40})
    chosen(faulty).to_have_text("output")


def test_training_has_both_passes_and_the_curves(opened, training):
    page = opened(*training)
    expect(page.locator(".courses h3")).to_have_text(
        ["Forward pass", "Backward pass", "Updated parameters"]
    )
    expect(page.locator(".drift .curve")).to_have_count(4)
    page.get_by_label("Step of the plots").select_option("1")
    expect(page.locator(".courses h3")).to_have_text(["Forward pass", "Backward pass"])
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator(".drift .plot text").last).to_be_visible()
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_several_candidates_have_a_matrix_and_a_tab_each(opened, models):
    page = opened(*models)
    expect(page.locator(".overview tbody tr").last).to_contain_text(
        "fail fail -", use_inner_text=True
    )
    chosen(page).to_have_text(FAULT)
    page.locator("nav a").first.click()
    expect(page.locator(".comparison:visible h1")).to_contain_text("PASS")


def test_users_text_is_only_ever_text(opened, hostile):
    page = opened(*hostile)
    chosen(page).to_have_text(SPELT)
    expect(page.locator("h1 b")).to_have_text(SPELT)
    expect(page.locator("header")).to_contain_text(hostile[1])
    expect(page.locator("tr", has_text="XLA_FLAGS")).to_contain_text(SPELT)
    page.locator(".detail h2 a").click()
    page.reload()
    chosen(page).to_have_text(SPELT)
    assert page.locator("img").count() == 0


def test_every_awkward_tensor_opens(opened, awkward):
    page = opened(*awkward)
    for entry in tracediff.open(awkward[0]):
        leaves(page).filter(has=page.get_by_text(entry.name, exact=True)).click()
        chosen(page).to_have_text(entry.name)
        page.evaluate("new Promise(requestAnimationFrame)")


def test_a_comparison_of_nothing_opens(opened, tmp_path):
    page = opened(dump(tmp_path, "a", x=VALUES), dump(tmp_path, "b", y=VALUES[0]))
    expect(page.locator("h1")).to_contain_text("FAIL")
    expect(page.locator("summary", has_text="Unpaired")).to_be_visible()


def test_a_picture_that_is_left_out_can_be_asked_for(opened, models, monkeypatch):
    monkeypatch.setattr(document, "Budget", lambda: Budget(compressed_bytes=1))
    page = opened(models[0], models[2], "--tensor", "head:input")
    chosen(page).to_have_text("head:input")
    expect(page.locator(".detail canvas").first).to_be_visible()
    page.get_by_role("searchbox").fill("head:output")
    leaves(page).click()
    expect(page.locator(".detail .command")).to_contain_text("--tensor 'head:output' --html")


def test_a_notebook_shows_the_page_in_a_frame(page, models, tmp_path):
    cell = tracediff.compare(models[0], models[2])._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8"><h1>Notes</h1>{cell}{cell}')
    page.goto((tmp_path / "notebook.html").as_uri())
    frame = page.frame_locator("iframe").first
    chosen(frame).to_have_text(FAULT)
    frame.get_by_role("searchbox").fill("head.weight")
    leaves(frame).click()
    chosen(frame).to_have_text("head.weight")
    frame.get_by_role("button", name="Light / dark").click()
    expect(frame.locator("html")).to_have_css("color-scheme", "dark")
    frame.get_by_role("link", name="1 fail").click()
    matches(frame).to_have_text("1 of 51 tensors")
    chosen(frame).to_have_text(FAULT)
    matches(page.frame_locator("iframe").last).to_have_text("51 of 51 tensors")
    expect(page.locator("h1")).to_have_text("Notes")
    assert page.url.endswith("notebook.html")


def test_the_summary_needs_no_script(browser, models, tmp_path):
    compare(models[0], models[2], "--html", tmp_path / "report.html")
    with browser.new_context(java_script_enabled=False, offline=True) as context:
        page = context.new_page()
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.get_by_text("positions 0 to 3 agree")).to_be_visible()
        expect(page.locator(".ledger")).to_contain_text("1 fail")
        expect(page.locator(".explorer")).to_be_hidden()
