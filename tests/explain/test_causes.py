"""Each detector names its own fault, and nothing names one that has no evidence."""

import pytest
import torch
from torch import nn

import tracediff
from benchmarks.faults.plants import code
from benchmarks.ports import seq2seq
from tests.toys import after, compared, logged, net, tokens

pytestmark = pytest.mark.slow

RANDOM = torch.Generator().manual_seed(0)
ROWS, CHANNELS = (1 + torch.rand(shape, generator=RANDOM) for shape in [(2, 10, 1), (32,)])
NOISE = torch.randn(2, 10, 32, generator=RANDOM)
ORDER = torch.randperm(32, generator=RANDOM)


def diagnosed(folder, change, dtype=torch.float32):
    plant = lambda model: after(model.blocks[1].down, lambda y: change(y).to(y.dtype))  # noqa: E731
    return compared(folder, plant, dtype).first_divergence


def from_position(first):
    return lambda y: y + NOISE * (torch.arange(10) >= first)[:, None]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda y: 3.162 * y, "factor", "candidate = 3.16"),
        (lambda y: y - 0.5, "offset", "candidate = reference - 0."),
        (lambda y: y * ROWS, "factor", "for each row"),
        (lambda y: y * CHANNELS, "factor", "for each channel"),
        (lambda y: y + CHANNELS, "offset", "for each channel"),
        (lambda y: y[..., ORDER], "permutation", "along the channels"),
        (lambda y: y.roll(1, 1), "shift", "+1 along the positions"),
        (lambda y: y.clamp(-0.5, 0.5), "clamp", "clipped to -0.5 to 0.5"),
        (lambda y: 0.7 * torch.tanh(y / 0.7), "clamp", "soft cap"),
        (torch.relu, "activation", "the candidate is ReLU of the other"),
        (lambda y: y * torch.tensor([1, 0])[:, None, None], "unwritten", "batch rows are zeros"),
        (lambda y: y.index_fill(1, torch.tensor([4]), torch.inf), "overflow", "infinities"),
        (lambda y: y.index_fill(1, torch.tensor([4]), torch.nan), "nan", "NaN begins here"),
    ],
)
def test_a_cause_comes_with_its_evidence(tmp_path, change, kind, words, dtype):
    first = diagnosed(tmp_path, change, dtype)
    assert (first.reference, first.kind) == ("blocks.1.down", kind)
    assert words in f"{first.cause}: {first.evidence}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("attends", "kind"), [(True, "mask"), (False, None)])
def test_only_a_model_that_attends_can_have_a_wrong_mask(tmp_path, attends, kind, dtype):
    model = net()
    if attends:
        model.blocks[1].function = lambda x: (x @ x.mT / 128).softmax(-1) @ x
    spoil = lambda y: from_position(4)(y).to(y.dtype)  # noqa: E731
    report = compared(tmp_path, lambda port: after(port.blocks[1].down, spoil), dtype, model)
    assert (report.first_divergence.reference, report.first_divergence.kind) == (
        "blocks.1.down",
        kind,
    )
    assert ("takes effect at position 4" in str(report)) == attends


def test_a_value_that_went_through_a_narrower_type(tmp_path):
    assert "fits bfloat16" in diagnosed(tmp_path, torch.Tensor.bfloat16).evidence


@pytest.mark.parametrize("size", [0.05, 1.0])
def test_no_evidence_no_cause(tmp_path, size):
    first = diagnosed(tmp_path, lambda y: y + size * NOISE)
    assert (first.cause, first.where[:19]) == (None, "all over the tensor")


@pytest.mark.parametrize(
    ("change", "where"),
    [
        (from_position(1), "position 0 agrees; every later position differs"),
        (lambda y: y + NOISE * (torch.arange(32) // 8 == 2), "only channel 16 to 23 (of 32)"),
        (lambda y: y + NOISE * torch.tensor([0, 1])[:, None, None], "only batch row 1 (of 2)"),
        (lambda y: y + (NOISE[1, 2, 3] == NOISE), "1 element of 640; the worst is at [1, 2, 3]"),
        (lambda y: y / (NOISE[1, 2, 3] != NOISE), "the first NaN or infinity is at [1, 2, 3]"),
    ],
)
def test_where_the_error_lies(tmp_path, change, where):
    assert diagnosed(tmp_path, change).where == where


def test_an_activation_variant(tmp_path):
    first = compared(
        tmp_path, lambda m: setattr(m.blocks[1], "function", nn.GELU("tanh").forward)
    ).first_divergence
    assert (
        first.evidence
        == "the reference applies exact GELU (erf), and the candidate approximate GELU (tanh)"
    )


def test_an_average_pool_that_counts_its_padding(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AvgPool2d(3, 1, 1, count_include_pad=False))
    plant = lambda m: setattr(m[1], "count_include_pad", True)  # noqa: E731
    first = compared(
        tmp_path, plant, model=model, args=[torch.randn(2, 3, 12, 12)]
    ).first_divergence
    assert (first.kind, first.where) == ("padding", "only the border of the image, 1 cell wide")


def test_a_setting_that_differs(tmp_path):
    model = nn.Sequential(nn.Linear(32, 32), nn.Softmax(-1))
    first = compared(
        tmp_path, lambda m: setattr(m[1], "dim", 0), model=model, args=[NOISE]
    ).first_divergence
    assert (first.kind, first.evidence) == ("setting", "dim is 0, not -1")


def test_a_bias_that_the_port_lacks(tmp_path):
    first = compared(tmp_path, lambda m: setattr(m.blocks[1].up, "bias", None)).first_divergence
    assert first.evidence == "only the reference has blocks.1.up.bias"


def test_a_branch_with_another_scale(tmp_path):
    def plant(model):
        model.blocks[1].register_forward_hook(lambda _, given, y: torch.lerp(*given, y, 8))

    first = compared(tmp_path, plant).first_divergence
    assert (first.reference, first.kind) == ("blocks.1", "factor")
    assert ":input is 8 x the reference's" in first.evidence


def test_blame_follows_the_candidates_own_order_of_calls(tmp_path):
    reference = seq2seq.in_torch().record(tmp_path / "reference")
    for path, old, new in [
        ("encoder.blocks.0.own", "scale=1.0", "scale=0.25"),
        ("encoder.positions", "lead > 0", "lead < 0"),
    ]:
        port = seq2seq.in_mlx("float32")
        code(path, old, new)(port.model)
        report = tracediff.compare(reference, port.record(tmp_path / path))
        assert report.first_divergence.candidate == path


def test_padding_in_a_batch_that_is_too_large_to_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tracediff.explain.context._MOST_ELEMENTS", 12_000)
    given = tokens(50, 10)
    mask = torch.ones_like(given)
    mask[::2, -3:] = 0
    noise = torch.randn(50, 10, 32, generator=RANDOM) * ~mask.bool().all(1)[:, None, None]
    plant = lambda model: after(model.blocks[0].down, lambda y: y + noise)  # noqa: E731
    first = compared(tmp_path, plant, model=net(1), args=[given, mask]).first_divergence
    assert first.evidence == "only the batch rows that have padding differ"


def test_a_nan_in_float16_beside_an_empty_input(tmp_path):
    class Doubled(nn.Module):
        def forward(self, x, extra):
            return 2 * x

    plant = lambda m: after(m, lambda y: y.index_fill(1, torch.tensor([4]), torch.nan))  # noqa: E731
    report = compared(tmp_path, plant, torch.float16, Doubled(), [NOISE, torch.zeros(0)])
    assert report.first_divergence.kind == "nan"


def test_an_overflow_is_put_on_the_side_with_more_infinities(tmp_path):
    few, more = (NOISE.index_fill(1, torch.arange(count), torch.inf) for count in (1, 2))
    traces = logged(tmp_path / "more", x=more), logged(tmp_path / "few", x=few)
    assert "the reference has infinities" in tracediff.compare(*traces).first_divergence.evidence
