"""Padding, and generation in chunks."""

import numpy as np
import pytest
import torch

import tracediff
from benchmarks.ports import decoders
from tests.toys import after, logged, net, run, tokens

pytestmark = pytest.mark.slow

RIGHT = (torch.arange(10) < torch.tensor([[10], [6]])).long()
LEFT = RIGHT.flip(1)


def with_junk(mask, junk):
    model = net()
    after(model.blocks[0].up, lambda y: torch.where(mask[..., None] > 0, y, junk))
    return model


@pytest.mark.parametrize("mask", [RIGHT, LEFT], ids=["right", "left"])
@pytest.mark.parametrize("junk", [7.0, torch.nan])
def test_junk_at_padding_is_left_out_and_counted(tmp_path, mask, junk):
    reference = run(tmp_path / "a", net(), tokens(), mask)
    report = tracediff.compare(
        reference, run(tmp_path / "b", with_junk(mask, junk), tokens(), mask)
    )
    assert report.passed
    assert report.to_dict()["tensors"][-1]["masked"] == 4 * 40
    assert "at padded or masked positions" in str(report)


def test_a_nan_that_leaks_is_blamed_where_it_began(tmp_path):
    model = with_junk(RIGHT, torch.nan)
    after(model.blocks[2], lambda y: y + 0 * y.mean(1, keepdim=True))
    traces = (
        run(tmp_path / "a", net(), tokens(), RIGHT),
        run(tmp_path / "b", model, tokens(), RIGHT),
    )
    first = tracediff.compare(*traces).first_divergence
    assert (first.reference, first.kind) == ("blocks.0.up", "nan")


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("broken", [False, True])
def test_one_side_padded_to_a_bucket(tmp_path, side, broken):
    short, model = tokens(), net()
    padding = (0, 6) if side == "right" else (6, 0)
    long, mask = (torch.nn.functional.pad(x, padding) for x in (short, torch.ones_like(short)))
    reference = run(tmp_path / "a", model, short)
    if broken:
        after(model.blocks[1].down, torch.neg)
    report = tracediff.compare(reference, run(tmp_path / "b", model, long, mask))
    assert (report.first_divergence and report.first_divergence.reference) == (
        "blocks.1.down" if broken else None
    )


def test_a_shorter_sequence_is_not_taken_for_padding(tmp_path):
    traces = run(tmp_path / "a", net(), tokens()), run(tmp_path / "b", net(), tokens()[:, :7])
    assert tracediff.compare(*traces).first_divergence.stage == "inputs"


@pytest.mark.parametrize(
    ("table", "passes"),
    [
        ("", False),
        ("lengths = [10, 6]", True),
        ('lengths = [10, 6]\npadding = "left"', False),
        ('tensor = "real"', True),
    ],
)
def test_padding_can_be_set_in_the_config(tmp_path, table, passes):
    values = np.random.default_rng(0).standard_normal((2, 10, 8))
    reference = logged(tmp_path / "a", real=RIGHT, x=values)
    candidate = logged(tmp_path / "b", real=RIGHT, x=values * RIGHT.numpy()[..., None])
    (tmp_path / "c.toml").write_text(f"[mask]\n{table}")
    assert tracediff.compare(reference, candidate, config=tmp_path / "c.toml").passed is passes


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return decoders.random_checkpoint(tmp_path_factory.mktemp("llama"), "llama", layers=2)


@pytest.mark.parametrize(
    "chunks", [((), (6, 5, 1, 1, 1)), ((10, 1, 1, 1, 1), (4, 8, 2)), ((13, 1), ())]
)
def test_calls_pair_by_token_position_whatever_the_chunking(tmp_path, checkpoint, chunks):
    given = decoders.random_tokens()
    reference = decoders.in_torch(checkpoint, given, chunks=chunks[0]).record(tmp_path / "a")
    candidate = decoders.in_mlx(checkpoint, given, chunks=chunks[1]).record(tmp_path / "b")
    report = tracediff.compare(reference, candidate).to_dict()
    assert report["verdict"] == "pass"
    compared = sum(t["elements"] for t in report["tensors"] if t["stage"] == "logits")
    assert compared == 2 * 14 * decoders.VOCABULARY


def test_a_generation_that_stops_early_is_no_pass(tmp_path, checkpoint):
    given = decoders.random_tokens(batch=1)
    short = decoders.in_mlx(checkpoint, [given[0][:12]], chunks=(10, 1, 1)).record(
        tmp_path / "short"
    )
    for name, chunks in {"whole": (), "chunked": (10, 1, 1, 1, 1)}.items():
        reference = decoders.in_torch(checkpoint, given, chunks=chunks).record(tmp_path / name)
        assert tracediff.compare(reference, short).verdict == "fail"


@pytest.mark.parametrize(
    ("gap", "verdict", "words"),
    [(1e-7, "pass", "; a near tie"), (1.0, "inconclusive", "not a near tie")],
)
def test_nothing_is_compared_after_the_tokens_part(tmp_path, gap, verdict, words):
    for name, choice, nudge in (("a", 3, 0.0), ("b", 4, 2e-6)):
        model = net()
        model.head.weight.data[3:5] = 0
        model.head.bias.data[3:5] = torch.tensor([5 + gap, 5 + nudge])
        with tracediff.record(tmp_path / name):
            for given in (tokens(batch=1), [[7]], [[choice]], [[choice + 9]]):
                model(torch.as_tensor(given))
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.verdict == verdict
    assert "the tokens part at position 11 (3 against 4)" in str(report)
    assert words in str(report)
    assert report.to_dict()["stages"]["logits"]["paired"] == 2


class Translator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = net(seed=1), net(seed=2)

    def forward(self, source, attention_mask, target):
        memory = (self.encoder(source) * attention_mask[..., None]).mean(1, keepdim=True)
        return self.decoder(target) + memory


@pytest.mark.parametrize(("part", "passes"), [("encoder", True), ("decoder", False)])
def test_the_encoders_mask_does_not_hide_a_decoder_of_the_same_length(tmp_path, part, passes):
    model, given = Translator(), (tokens(), RIGHT, tokens(seed=1))
    reference = run(tmp_path / "a", model, *given)
    after(getattr(model, part).blocks[0].up, lambda y: y * RIGHT[..., None])
    assert tracediff.compare(reference, run(tmp_path / "b", model, *given)).passed is passes


def next_token_step(path, fed, *, returns_loss=False, factor=1.0):
    model, given = net(), tokens()

    def loss_of(logits):
        scores = logits[:, :9].flatten(0, 1)
        return factor * torch.nn.functional.cross_entropy(scores, given[:, 1:].flatten())

    if returns_loss:
        forward = model.forward
        model.forward = lambda x: {"logits": (logits := forward(x)), "loss": loss_of(logits)}
    with tracediff.record(path):
        result = model(given[:, fed])
        (result["loss"] / 1 if returns_loss else loss_of(result)).backward()
    return path


def test_the_last_token_need_not_be_fed_to_a_loss_on_the_next(tmp_path):
    whole = next_token_step(tmp_path / "whole", slice(None))
    trimmed = next_token_step(tmp_path / "trimmed", slice(-1))
    assert tracediff.compare(whole, trimmed).passed
    assert tracediff.compare(trimmed, whole).passed
    shifted = next_token_step(tmp_path / "shifted", slice(1, None))
    assert tracediff.compare(whole, shifted).first_divergence.stage == "inputs"


def test_without_a_loss_a_lost_last_token_fails(tmp_path):
    traces = run(tmp_path / "a", net(), tokens()), run(tmp_path / "b", net(), tokens()[:, :-1])
    assert tracediff.compare(*traces).first_divergence.stage == "inputs"


def test_the_loss_pairs_though_only_one_model_returns_it(tmp_path):
    reference = next_token_step(tmp_path / "a", slice(None), returns_loss=True)
    candidate = next_token_step(tmp_path / "b", slice(None), factor=1.05)
    assert tracediff.compare(reference, candidate).first_divergence.stage == "loss"


@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("broken", [False, True])
def test_micro_batches_that_are_each_padded_to_their_own_length(tmp_path, masked, broken):
    model, given = net(), tokens() * RIGHT
    with tracediff.record(tmp_path / "a"):
        model(given[:1])
        model(given[1:, :6])
    if broken:
        after(model.blocks[1].down, lambda y: y * torch.tensor([1, 1.1])[:, None, None])
    whole = run(tmp_path / "b", model, given, RIGHT if masked else None)
    for traces in ((tmp_path / "a", whole), (whole, tmp_path / "a")):
        first = tracediff.compare(*traces).first_divergence
        assert (first and first.reference) == ("blocks.1.down" if broken else None)


def test_a_later_run_that_agrees_does_not_clear_a_module(tmp_path):
    for name, factors in (("a", [1, 1]), ("b", [1, 2])):
        model = net()
        after(model.blocks[1].down, lambda y, factors=factors: y * factors.pop())
        with tracediff.record(tmp_path / name):
            model(tokens())
            model(tokens())
    first = tracediff.compare(tmp_path / "a", tmp_path / "b").first_divergence
    assert first.reference == "blocks.1.down"
