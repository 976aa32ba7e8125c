"""The first screen and the tables, for each kind of result."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import tracediff
from tests.report.dumps import VALUES, dump
from tests.report.page.locators import FAULT, card, chosen, leaves, ledger, matches
from tests.toys import net, run
from tracediff.judge.model import Status
from tracediff.report.formats.page.ledger import MEANINGS

pytestmark = pytest.mark.slow


def test_both_sides_code_is_on_the_first_screen(opened, training):
    page = opened(*training)
    expect(page.locator(".source-line").first).to_contain_text("optimizer.step()")
    expect(page.locator(".source-line").first).to_be_in_viewport(ratio=1)


def test_a_pass_says_what_was_unpaired(opened, tmp_path):
    port = net()
    port.blocks[0].norm = torch.nn.Sequential(port.blocks[0].norm, torch.nn.Identity())
    traces = run(tmp_path / "a", port), run(tmp_path / "b", net())
    coverage = tracediff.compare(*traces).to_dict()["coverage"]
    paired, alone = coverage["paired"], coverage["reference_only"]
    page = opened(*traces)
    expect(page.locator("h1")).to_contain_text("PASS")
    ledger(page).to_have_text([f"{paired} pass", f"{alone} unpaired", f"{alone} covered"])
    expect(page.locator(".ledger")).to_be_in_viewport(ratio=1)
    expect(card(page, "Unpaired").locator(".count")).to_have_text(f"{alone} tensors")
    page.get_by_role("link", name=f"{alone} unpaired").click()
    matches(page).to_have_text(f"{alone} of {paired + alone} tensors")
    expect(page.locator(".detail .meaning")).to_have_text(MEANINGS["unpaired"])


def test_every_status_is_explained_where_it_is_met(faulty):
    assert set(Status) < set(MEANINGS)
    meaning = MEANINGS[Status.INHERITED]
    expect(faulty.locator(".ledger")).to_contain_text(meaning)
    faulty.get_by_label("Status").select_option("inherited")
    expect(faulty.locator(".matches")).to_contain_text(meaning)
    leaves(faulty).first.click()
    expect(faulty.locator(".detail .meaning")).to_have_text(meaning)


def test_the_failing_tensor_has_one_name(opened, renamed):
    page = opened(*renamed)
    expect(page.locator("[data-label=differs]")).to_contain_text("act output: error")
    expect(page.locator(".featured a")).to_have_text("act output")
    chosen(page).to_have_text("stages.1.act:output")
    expect(page.locator(".detail")).to_contain_text("The reference calls it layers.1.Tanh:output")


def test_an_update_has_one_error(opened, training):
    page = opened(*training)
    expect(page.locator("[data-label=differs]")).to_contain_text("the update's error is 5.0e-01")
    expect(page.get_by_role("treeitem", selected=True).locator(".error")).to_have_text("5.0e-01")
    page.locator(".courses .flag").hover()
    expect(page.locator(".tip:visible")).to_contain_text("fail: error 5.0e-01")


def test_only_the_stage_of_the_fault_is_red(faulty):
    stages = card(faulty, "Stages")
    expect(stages.locator("td:has(.mark.fail)")).to_have_text(["activations"])
    expect(stages.locator("td:has(.mark.inherited)")).to_have_text(["logits"])
    stages.get_by_role("link", name="logits").click()
    chosen(faulty).to_have_text("output")


def test_an_excused_tensor_leaves_no_trace_on_its_module(page, written, models):
    page.goto(written(models[0], models[2]))
    modules = page.evaluate(
        """tensors => moduleTree(tensors.map(([name, status, error]) => ({ name, status, error })))
            .root.children.map(({ status, error }) => [status, error])""",
        [
            ["a.x", "excused", 1.2],
            ["a.y", "pass", 1e-7],
            ["b.x", "excused", 1.2],
            ["b.y", "fail", 0.02],
        ],
    )
    assert modules == [["pass", 1e-7], ["fail", 0.02]]


def test_the_key_of_a_heat_map_is_a_scale(faulty):
    figure = r"\d(\.\d)?e[+-]\d\d"
    expect(faulty.locator(".featured .key")).to_have_text(
        re.compile(f"^absolute error:{figure} or less{figure}$")
    )


def test_other_faults_are_links(opened, tmp_path):
    page = opened(
        dump(tmp_path, "a", x=VALUES, y=VALUES[0], z=VALUES[1]),
        dump(tmp_path, "b", x=2 * VALUES, y=VALUES[0], z=np.full(12, np.nan, np.float32)),
    )
    card(page, "Other faults").get_by_role("link").click()
    chosen(page).to_have_text("z")
    chosen(page).to_be_in_viewport()


def test_every_cell_of_the_matrix_opens_its_comparison(opened, models):
    page = opened(*models)
    for row, column, verdict, (one, other) in (
        (0, 0, "PASS", (0, 1)),
        (1, 1, "FAIL", (1, 2)),
        (2, 0, "FAIL", (0, 2)),
    ):
        page.locator(".overview tbody tr").nth(row).get_by_role("link").nth(column).click()
        sides = f"reference {models[one]}, candidate {models[other]}"
        expect(page.locator(".sides:visible")).to_have_text(sides)
        expect(page.locator(".comparison:visible .badge")).to_have_text(verdict)
    page.locator(".overview [data-label='2 and 3'] a").click()
    expect(page.locator(".sides:visible")).to_contain_text(f"reference {models[1]}")
    page.locator(".comparison:visible [data-label=differs] a").click()
    page.reload()
    expect(page.locator(".sides:visible")).to_contain_text(f"reference {models[1]}")
    chosen(page).to_have_text(FAULT)


def test_an_inconclusive_report(opened, tmp_path):
    traces = []
    for seed in (1, 2):
        model = net(depth=1)
        model.blocks[0].function = torch.nn.Dropout(0.5)
        torch.manual_seed(seed)
        traces.append(run(tmp_path / str(seed), model))
    page = opened(*traces)
    expect(page.locator(".badge")).to_have_text("INCONCLUSIVE")
    expect(page.locator(".ledger")).to_contain_text(MEANINGS[Status.INCONCLUSIVE])
    expect(page.locator(".mark.fail")).to_have_count(0)
    chosen(page).to_have_text("blocks.0.function:output")


@pytest.mark.parametrize(
    ("wrong", "says", "pictures"),
    [(np.where(np.eye(12), np.nan, VALUES), "12 NaN", 1), (VALUES[:, :7], "[12, 7]", 0)],
    ids=["nan", "shape"],
)
def test_a_fault_that_has_no_figure(opened, tmp_path, wrong, says, pictures):
    page = opened(dump(tmp_path, "a", x=VALUES), dump(tmp_path, "b", x=wrong))
    expect(page.locator("[data-label=differs]")).to_contain_text(says)
    ledger(page).to_have_text(["1 fail"])
    expect(leaves(page).locator(".error")).to_have_text("n/a")
    expect(page.locator(".courses text", has_text="n/a")).to_be_visible()
    expect(page.locator(".featured .swatch.not-finite")).to_have_count(pictures)


def test_a_table_of_over_500_rows_says_what_it_leaves_out(opened, tmp_path):
    for name in "ab":
        with tracediff.record(tmp_path / name):
            for step in range(600):
                tracediff.log("loss", np.float32(1 / (step + 1)), "loss")
                tracediff.step()
    page = opened(tmp_path / "a", tmp_path / "b")
    drift = card(page, "Drift by step")
    drift.locator("summary").click()
    expect(drift.locator("tbody tr")).to_have_count(500)
    expect(drift.locator("tbody tr").last.locator("td").first).to_have_text("599")
    expect(drift.locator(".left-out")).to_contain_text("500 of 600 rows are shown.")
    page.get_by_role("button", name="Show 599 in other steps").click()
    page.get_by_role("tree").press("End")
    expect(leaves(page).last.locator(".name")).to_have_text("loss @599")
    assert leaves(page).count() < 100
