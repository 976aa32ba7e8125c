"""Sketches of recorded models: their verdicts, their reports, and what they leave open."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import zarr
from torch import nn

import tracediff
from tests import toys
from tests.golden.commands import archived, run
from tests.judge.test_excuses import Argmax, Experts, Quantise, X, model
from tests.trace.building import flip_bit
from tracediff.trace.sketch import sketch_of

pytestmark = pytest.mark.slow


def sketched(trace, *options):
    return archived(trace, trace.with_suffix(".zip"), "--sketch", *options)


def faulty(change, dtype=torch.float32):
    port = toys.net().to(dtype)
    toys.after(port.blocks[1].up, change)
    return port


def one_element_off(y):
    y = y.clone()
    y[1, 3, 77] += 0.01
    return y


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return toys.run(tmp_path_factory.mktemp("sketches") / "reference", toys.net())


@pytest.fixture(scope="module")
def sketch(reference):
    return sketched(reference)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_correct_port_passes_whichever_side_is_a_sketch(reference, sketch, tmp_path, dtype):
    port = toys.run(tmp_path / "port", toys.net().to(dtype))
    theirs = sketched(port)
    for traces in ((sketch, port), (reference, theirs), (sketch, theirs)):
        report = tracediff.compare(*traces, strict=True)
        assert report.passed, str(report)
        assert "the errors are estimates" in str(report)


@pytest.mark.parametrize(
    ("change", "kind", "where"),
    [
        (lambda y: y * 1.001, "factor", None),
        (lambda y: y.bfloat16().float(), "precision", None),
        (one_element_off, None, "only within rows 13 to 14 (of 20)"),
        (lambda y: y.flip(-1), None, None),
        (lambda y: y.index_fill(2, torch.tensor([5]), torch.nan), "nan", None),
    ],
    ids=["factor", "rounded", "one element", "same norms", "NaN"],
)
def test_the_first_divergence_is_found(sketch, tmp_path, change, kind, where):
    first = tracediff.compare(sketch, toys.run(tmp_path / "port", faulty(change))).first_divergence
    assert (first.reference, first.kind) == ("blocks.1.up", kind)
    assert first.where == where


def test_every_format_says_that_the_errors_are_estimates(sketch, tmp_path):
    port = toys.run(tmp_path / "port", faulty(lambda y: 2 * y))
    files = {name: tmp_path / name for name in ("json", "markdown", "junit", "html")}
    options = [word for name, path in files.items() for word in (f"--{name}", path)]
    printed = run("compare", sketch, port, *options, status=1)
    for text in (printed, *(path.read_text() for path in files.values())):
        assert "the errors are estimates" in text
    tensors = {t["reference"]: t for t in json.loads(files["json"].read_text())["tensors"]}
    assert (tensors["tokens"]["estimated"], tensors["output"]["estimated"]) == (False, True)
    assert tensors["blocks.1.up:output"]["rel_l2"] == pytest.approx(1, rel=0.25)
    assert "estimated from a sketch" in run(
        "compare", sketch, port, "--tensor", "blocks.1.up:output", status=1
    )


def test_the_other_commands_read_it(reference, sketch, tmp_path):
    assert "every checksum matches" in run("verify", sketch)
    assert "of the tensors sketched" in run("show", sketch)
    ours, theirs = (run("show", trace, "head.weight") for trace in (reference, sketch))
    assert next(line for line in ours.splitlines() if "rms" in line) in theirs
    run("align", sketch, reference, "-o", tmp_path / "map.toml")
    assert "blocks" in (tmp_path / "map.toml").read_text()
    group = zarr.open(zarr.storage.ZipStore(sketch), mode="r")
    assert all(array[...].size for _, array in group.arrays())


def test_what_needs_every_value_says_so(sketch, tmp_path):
    (script := tmp_path / "port.py").write_text("raise SystemExit('it must not run')")
    for words in (
        ("extract", sketch, "blocks.1", "-o", tmp_path / "part"),
        ("replay", sketch, "--isolate", "-o", tmp_path / "replay", script),
    ):
        assert "holds only a sketch of" in run(*words, status=2)
    assert list(tmp_path.iterdir()) == [script]
    with pytest.raises(tracediff.TracediffError, match=r"only a sketch of 'head\.weight'"):
        next(entry for entry in tracediff.open(sketch) if entry.name == "head.weight").read()


def test_a_replay_is_given_its_whole_inputs(sketch, tmp_path):
    (script := tmp_path / "port.py").write_text(
        "from tests import toys\ntoys.net()(toys.tokens(seed=1))\n"
    )
    words = ["replay", sketch, "-o", tmp_path / "replay", script]
    subprocess.run(
        [sys.executable, "-m", "tracediff", *words],
        check=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )
    assert tracediff.compare(sketch, tmp_path / "replay").passed


def test_the_same_trace_gives_the_same_bytes(reference, sketch, tmp_path):
    whole = archived(reference, tmp_path / "whole.zip")
    assert archived(whole, tmp_path / "a.zip", "--sketch").read_bytes() == sketch.read_bytes()
    for number, options in enumerate((["--sketch"], [])):
        again = archived(sketch, tmp_path / f"{number}.zip", *options)
        assert tracediff.compare(again, sketch, tol="all:exact").passed
    checksums = [[entry.checksum for entry in tracediff.open(t)] for t in (reference, sketch)]
    assert checksums[0] == checksums[1]


def test_damage_to_any_sketch_is_noticed(reference, sketch, tmp_path):
    shutil.unpack_archive(sketch, tmp_path)
    chunks = [found.stored for found in map(sketch_of, tracediff.open(sketch)) if found]
    assert len(chunks) > 20
    for number, chunk in enumerate(chunks):
        place = tmp_path / chunk.key, chunk.offset + 47 * number % chunk.byte_count()
        flip_bit(*place)
        assert "fails its checksum" in run("verify", tmp_path, status=2)
        assert "is damaged" in run("compare", tmp_path, reference, status=2)
        flip_bit(*place)


def test_a_quantised_port_is_judged_by_its_format(tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    sketch = sketched(toys.run(tmp_path / "a", model(nn.Tanh), X))
    quantize_(port := model(nn.Tanh), Int8WeightOnlyConfig())
    report = tracediff.compare(sketch, toys.run(tmp_path / "b", port, X))
    assert report.passed, str(report)
    assert "the codes and scales of 0.weight" in str(report)
    assert report.to_dict()["predictions"] == []


class TestPadding:
    MASK = torch.arange(10) < torch.tensor([[10], [6]])

    def recorded(self, path, rows=()):
        port = toys.net()
        if rows:
            toys.after(port.blocks[1].up, lambda y: y.index_put(rows, torch.tensor(torch.nan)))
        return toys.run(path, port, toys.tokens(), self.MASK)

    def test_junk_there_passes_and_is_listed(self, tmp_path):
        sketch = sketched(self.recorded(tmp_path / "a"))
        report = tracediff.compare(sketch, self.recorded(tmp_path / "b", (~self.MASK,)))
        assert report.passed, str(report)
        assert "only full tensors could compare the masked positions" in str(report)

    def test_the_same_at_a_real_token_fails(self, tmp_path):
        sketch = sketched(self.recorded(tmp_path / "a"))
        port = self.recorded(tmp_path / "b", (torch.tensor(1), torch.tensor(5)))
        assert tracediff.compare(sketch, port).first_divergence.reference == "blocks.1.up"

    def test_a_mask_that_the_sketch_did_not_know_is_no_pass(self, reference, sketch, tmp_path):
        (config := tmp_path / "config.toml").write_text("[mask]\nlengths = [10, 6]\n")
        printed = run("compare", sketch, reference, "--config", config, status=2)
        assert "masked positions that the sketch mixes" in " ".join(printed.split())


class Gated(nn.Module):
    def __init__(self, *, fused):
        super().__init__()
        torch.manual_seed(0)
        self.down, both = nn.Linear(64, 32), nn.Linear(32, 128, bias=False)
        self.ups = nn.ModuleList([both])
        if not fused:
            self.ups = nn.ModuleList(nn.Linear(32, 64, bias=False) for _ in range(2))
            for up, weight in zip(self.ups, both.weight.data.chunk(2), strict=True):
                up.weight.data = weight.clone()

    def forward(self, x):
        gate, value = torch.cat([up(x) for up in self.ups], -1).chunk(2, -1)
        return self.down(gate.sigmoid() * value)


class TestFusedParts:
    @pytest.fixture
    def traces(self, tmp_path):
        return [toys.run(tmp_path / str(f), Gated(fused=f), X) for f in (True, False)]

    def test_those_of_a_sketch_are_listed(self, traces):
        sketch = sketched(traces[0])
        report = tracediff.compare(sketch, traces[1])
        assert report.passed
        listed = {(item["reference"], item["candidate"]) for item in report.to_dict()["unmeasured"]}
        assert listed == {
            (f"ups.0{what}", f"ups.{n}{what}") for n in (0, 1) for what in (".weight", ":output")
        }
        assert "fused parts" in str(report)
        assert tracediff.compare(sketch, traces[1], strict=True).verdict == "inconclusive"

    def test_a_fault_in_one_shows_in_what_follows(self, traces, tmp_path):
        toys.after((port := Gated(fused=False)).ups[1], torch.neg)
        report = tracediff.compare(sketched(traces[0]), toys.run(tmp_path / "port", port, X))
        assert report.verdict == "fail"

    def test_those_of_a_full_trace_are_compared(self, traces):
        report = tracediff.compare(sketched(traces[1]), traces[0])
        assert report.passed
        assert not report.to_dict()["unmeasured"]
        assert (
            report.to_dict()["coverage"] == tracediff.compare(*traces[::-1]).to_dict()["coverage"]
        )


def test_a_sketch_that_can_compare_no_output_is_inconclusive(sketch, tmp_path):
    port = toys.net()
    toys.after(port.head, torch.neg)
    with tracediff.record(tmp_path / "halves"), torch.no_grad():
        for half in toys.tokens().chunk(2):
            port(half)
    assert "a sketch is not enough" in run("compare", sketch, tmp_path / "halves", status=2)


@pytest.mark.parametrize(("factor", "passes"), [(1 + 2**-8, True), (1.035, False)])
def test_a_sketch_allows_bfloat16_a_rounded_constant_but_no_wrong_one(tmp_path, factor, passes):
    sketch = sketched(toys.run(tmp_path / "a", model(nn.Identity), X))
    toys.after(port := model(nn.Identity).bfloat16(), lambda y: factor * y)
    assert tracediff.compare(sketch, toys.run(tmp_path / "b", port, X.bfloat16())).passed is passes


@pytest.mark.parametrize("middle", [Experts, Quantise, Argmax])
def test_a_choice_that_rounding_tips_raises_no_alarm(tmp_path, middle):
    sketch = sketched(toys.run(tmp_path / "a", model(middle), X))
    port = toys.run(tmp_path / "b", model(middle).bfloat16(), X.bfloat16())
    assert tracediff.compare(sketch, port).passed
    expected = "pass" if middle is Quantise else "inconclusive"
    assert tracediff.compare(sketch, sketched(port)).verdict == expected


@pytest.mark.parametrize(("rounding", "passes"), [(torch.round, True), (torch.floor, False)])
def test_integer_codes_may_be_tipped_but_not_rounded_down(tmp_path, rounding, passes):
    reference, port = model(nn.Identity), model(nn.Identity)
    reference[1].forward = lambda x: torch.round(8 * x).to(torch.int8)
    port[1].forward = lambda x: rounding(8 * x).to(torch.int8)
    sketch = sketched(toys.run(tmp_path / "a", reference, X))
    report = tracediff.compare(sketch, toys.run(tmp_path / "b", port.half(), X.half()))
    assert report.passed is passes
    assert ("edge of a quantised step" in str(report)) is passes


def trained(path, net, optimizer=torch.optim.AdamW, **settings):
    optimizer = optimizer(net.parameters(), **settings)
    with tracediff.record(path):
        for _ in range(2):
            optimizer.zero_grad()
            net(toys.tokens()).float().square().mean().backward()
            optimizer.step()
    return path


class TestUpdates:
    def test_they_are_judged_as_after_minus_before(self, tmp_path):
        sketch = sketched(trained(tmp_path / "a", toys.net(1), lr=1e-4))
        assert tracediff.compare(
            sketch, trained(tmp_path / "b", toys.net(1).double(), lr=1e-4)
        ).passed
        report = tracediff.compare(sketch, trained(tmp_path / "c", toys.net(1), lr=1.1e-4))
        [update] = (
            tensor
            for tensor in report.to_dict()["tensors"]
            if (tensor["stage"], tensor["step"], tensor["reference"])
            == ("updates", 0, "head.weight")
        )
        assert (update["estimated"], update["status"]) == (True, "fail")
        assert "error is 9.1e-02" in update["check"]["text"]

    def test_one_that_the_sample_misses_shows_in_the_projection(self, tmp_path):
        def embedding(name, lr):
            torch.manual_seed(0)
            return trained(tmp_path / name, nn.Embedding(40_000, 8), torch.optim.SGD, lr=lr)

        sketch = sketched(embedding("a", 0.1))
        assert tracediff.compare(sketch, embedding("b", 0.1)).passed
        assert tracediff.compare(sketch, embedding("c", 0.2)).first_divergence.stage == "updates"


class TestStoredBaseline:
    @pytest.fixture
    def baseline(self, tmp_path):
        return toys.run(tmp_path / "baseline", toys.net().bfloat16())

    @pytest.mark.parametrize(("options", "size"), [((), 0.026), (("--sketch",), 0.032)])
    def test_it_calibrates_without_the_baseline(self, reference, baseline, tmp_path, options, size):
        toys.after((port := toys.net().bfloat16()).blocks[2], lambda y: y + size * y.roll(1, -1))
        candidate = toys.run(tmp_path / "candidate", port)
        plain = archived(reference, tmp_path / "plain.zip", *options)
        golden = archived(reference, tmp_path / "golden.zip", *options, "--baseline", baseline)
        shutil.rmtree(baseline)
        assert toys.statuses(tracediff.compare(plain, candidate))["blocks.2:output"] == "pass"
        for path in (golden, archived(golden, tmp_path / "again.zip", "--anonymous")):
            report = tracediff.compare(path, candidate)
            assert report.first_divergence.reference == "blocks.2"
            assert "the reference's measured noise" in str(report)
        for dtype in (torch.bfloat16, torch.float16, torch.float64):
            correct = toys.run(tmp_path / str(dtype), toys.net().to(dtype))
            assert tracediff.compare(golden, correct).passed

    def test_it_allows_what_the_baseline_itself_would(self, reference, baseline, tmp_path):
        golden = archived(reference, tmp_path / "golden.zip", "--baseline", baseline)
        reports = (
            tracediff.compare(golden, baseline),
            tracediff.compare(reference, baseline, baseline=baseline),
        )
        stored, given = ([t["check"]["allowed"] for t in r.to_dict()["tensors"]] for r in reports)
        assert stored == pytest.approx(given, rel=0.01)

    def test_one_of_another_run_makes_no_archive(self, reference, tmp_path):
        other = toys.run(tmp_path / "other", toys.net().bfloat16(), toys.tokens(seed=1))
        printed = run("archive", reference, tmp_path / "t.zip", "--baseline", other, status=2)
        assert "has another 'tokens'" in printed
        assert list(tmp_path.iterdir()) == [other]


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (2, False)])
def test_an_archive_of_the_loss_allows_for_the_port_s_precision(tmp_path, factor, passes):
    golden = archived(trained(tmp_path / "a", toys.net(1)), tmp_path / "a.zip", "--stage", "loss")
    toys.after((port := toys.net(1).bfloat16()).head, lambda y: factor * y)
    assert tracediff.compare(golden, trained(tmp_path / "b", port)).passed is passes
