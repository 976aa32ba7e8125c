"""Getting to a tensor: by search, filter, link or plot."""

import pytest
from playwright.sync_api import expect

from tests.report.dumps import VALUES, dump
from tests.report.page.locators import FAULT, chosen, leaves, matches

pytestmark = pytest.mark.slow

NAMES = [
    "layers.1.self_attn.q_proj",
    "layers.17.self_attn.q_proj",
    "layers.17.self_attn.out.1",
    "layers.17.mlp",
    "blk.1.ffn_up",
    "heads[0].c++",
]


@pytest.fixture
def device():
    return {"device_scale_factor": 2}


def test_search_takes_words_and_globs(opened, tmp_path):
    path = dump(tmp_path, "a", **{name: VALUES + n for n, name in enumerate(NAMES)})
    page = opened(path, path)
    page.keyboard.press("/")
    for text, found in {
        "layer 17 attention": [1, 2],
        "Layer 1": [0, 4],
        "layers.1": [0],
        "7": [],
        "mlp": [3, 4],
        "*.q_proj": [0, 1],
        "layers.1?.*_attn": [1, 2],
        "layers.[9-0].": [0],
        "heads[0]": [5],
        "c++": [5],
        "(\\[": [],
    }.items():
        page.get_by_role("searchbox").fill(text)
        titles = leaves(page).evaluate_all("rows => rows.map(row => row.title.split('\\n')[0])")
        assert sorted(titles) == sorted(NAMES[n] for n in found), text


def test_results_and_their_absence_are_in_sight(opened, training):
    page = opened(*training)
    page.get_by_role("searchbox").evaluate("box => box.scrollIntoView({ block: 'end' })")
    page.get_by_role("searchbox").press_sequentially("head")
    expect(leaves(page).first).to_be_in_viewport(ratio=1)
    page.keyboard.type("z")
    expect(page.get_by_text("No tensor matches.")).to_be_in_viewport(ratio=1)
    page.get_by_role("button", name="Clear the filters").click()
    expect(page.get_by_role("searchbox")).to_have_value("")
    expect(leaves(page).first).to_be_visible()


def test_a_link_may_have_either_sides_name_or_a_modules(opened, renamed):
    for name, title in {
        "stages.3.mixer.weight": "layers.3.self_attn.weight",
        "layers.1": "stages.1.act:output",
        "stages.0.mixer:output": "layers.0.self_attn:output",
    }.items():
        chosen(opened(*renamed, at=f"#tensor={name}")).to_have_text(title)


def test_the_plots_and_the_tree_share_their_step(opened, training):
    page = opened(*training)
    plots, tree = page.get_by_label("Step of the plots"), page.get_by_label("Step", exact=True)
    plots.select_option("2")
    expect(tree).to_have_value("2")
    tree.select_option("1")
    expect(plots).to_have_value("1")
    page.get_by_label("Status").select_option("fail")  # Only step 0 has any.
    expect(tree).to_have_value("0")
    expect(plots).to_have_value("0")
    expect(leaves(page).first).to_be_visible()


def test_the_theme_and_the_filters_outlast_a_reload(opened, training):
    page = opened(*training)
    page.get_by_role("button", name="Light / dark").click()
    page.get_by_role("searchbox").fill("head")
    choices = {"Step": "2", "Stage": "gradients", "Status": "inherited"}
    for label, value in choices.items():
        page.get_by_label(label, exact=True).select_option(value)
    found = page.locator(".matches > span").first.inner_text()
    page.reload()
    matches(page).to_have_text(found)
    expect(page.get_by_role("searchbox")).to_have_value("head")
    for label, value in (choices | {"Step of the plots": "2"}).items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)
    expect(page.locator("html")).to_have_css("color-scheme", "dark")


def test_filters_from_another_report_are_dropped(opened, models):
    page = opened(models[0], models[2], at="#in_stage=gradients&in_step=7")
    matches(page).to_have_text("51 of 51 tensors")
    chosen(page).to_have_text(FAULT)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """More points than the plot has pixels, which differ from the middle on."""
    folder, names = tmp_path_factory.mktemp("dense"), [f"t{n:04}" for n in range(1500)]
    values = {name: VALUES[0] + n for n, name in enumerate(names)}
    wrong = {name: 2 * values[name] for name in names[750:]}
    return dump(folder, "a", **values), dump(folder, "b", **(values | wrong))


def test_a_click_in_a_dense_plot_opens_what_was_aimed_at(opened, dense):
    page = opened(*dense)

    def click(target, x, y):
        target.scroll_into_view_if_needed()
        box = target.bounding_box()
        page.mouse.move(int(box["x"]) + x, box["y"] + y)
        named = page.locator(".courses .tip").inner_text().split("\n")[0]
        page.mouse.down()
        page.mouse.up()
        chosen(page).to_have_text(named)
        return named

    plot, line = page.locator(".courses .plot"), page.locator(".courses line.first")
    for x, y in ((100.75, 200), (200.75, 200), (300.75, 200)):
        assert click(plot, x, y) < "t0750"
        assert click(line, x // 100 - 1, y / 2) == "t0750"
    click(plot, 100, 200)
    assert click(page.locator(".courses .flag"), 40, 6) == "t0750"
