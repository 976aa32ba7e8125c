"""Ports that are built differently from their reference."""

import copy

import pytest
import torch
from torch import nn

import tracediff
from benchmarks.alignment.scramble import scrambled
from tests.toys import after, compared, net, run, statuses, tokens
from tracediff.align.map_file import map_file
from tracediff.config.settings import Config
from tracediff.pipeline import aligned

X = torch.randn(3, 5, 16, generator=torch.Generator().manual_seed(0))


class Function(nn.Module):
    """A model made of some modules and a function that calls them."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)

    def forward(self, x):
        return self.function(self, x)


def linear(weight, bias=None):
    layer = nn.Linear(*reversed(weight.shape), bias=bias is not None)
    layer.weight.data = weight.detach().clone()
    if bias is not None:
        layer.bias.data = bias.detach().clone()
    return layer


def compare(folder, reference, candidate, x=X, other=None, **options):
    traces = (
        run(folder / "a", reference, x),
        run(folder / "b", candidate, x if other is None else other),
    )
    return tracediff.compare(*traces, **options)


def pairs(report):
    return {(t["reference"], t["candidate"]) for t in report.to_dict()["tensors"]}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("sizes", [(16, 16, 16), (16, 8, 8)])
@pytest.mark.parametrize("heads", [1, 4], ids=["one after another", "interleaved"])
@pytest.mark.parametrize("broken", [False, True])
def test_a_fused_projection_pairs_with_its_parts(tmp_path, sizes, heads, broken):
    parts = {name: nn.Linear(16, size) for name, size in zip("qkv", sizes, strict=True)}

    def fuse(name):
        tensors = [getattr(part, name).unflatten(0, (heads, -1)) for part in parts.values()]
        return torch.cat(tensors, 1).flatten(0, 1)

    def fused(m, x):
        pieces = m.all(x).unflatten(-1, (heads, -1)).split([n // heads for n in sizes], -1)
        return torch.cat([piece.flatten(-2) for piece in pieces], -1)

    reference = Function(fused, all=linear(fuse("weight"), fuse("bias")))
    candidate = Function(lambda m, x: torch.cat([m.q(x), m.k(x), m.v(x)], -1), **parts)
    if broken:
        after(candidate.k, torch.neg)
    report = compare(tmp_path, reference, candidate)
    for ending in (".weight", ".bias", ":output"):
        assert {(f"all{ending}", f"{part}{ending}") for part in parts} <= pairs(report)
    assert (report.first_divergence and report.first_divergence.candidate) == (
        "k" if broken else None
    )


def test_stacked_experts_pair_with_a_list(tmp_path):
    stack = nn.Parameter(torch.randn(4, 16, 8))
    reference = Function(lambda m, x: torch.einsum("btd,edh->bth", x, m.stack), stack=stack)
    experts = nn.ModuleList(linear(matrix.T) for matrix in stack)
    candidate = Function(lambda m, x: sum(e(x) for e in m.experts), experts=experts)
    report = compare(tmp_path, reference, candidate)
    assert report.passed
    assert {("stack", f"experts.{n}.weight") for n in range(4)} <= pairs(report)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.layers(x.transpose(0, 1)).transpose(0, 1),
        lambda m, x: m.layers(x.flatten(0, 1)).unflatten(0, (3, 5)),
        lambda m, x: m.layers(x[:, None])[:, 0],
        lambda m, x: torch.stack([m.layers(step) for step in x.unbind(1)], 1),
    ],
    ids=["time first", "flattened", "an axis of size 1", "one time step at a time"],
)
def test_layouts_of_activations(tmp_path, function):
    layers = nn.Sequential(nn.Linear(16, 24), nn.Tanh(), nn.Linear(24, 8))
    reference = Function(lambda m, x: m.layers(x), layers=layers)
    candidate = Function(function, layers=copy.deepcopy(layers))
    report = compare(tmp_path, reference, candidate)
    assert report.passed
    assert report.to_dict()["coverage"]["candidate_only"] == 0
    after(candidate.layers[2], torch.abs)
    assert (
        compare(tmp_path / "faulty", reference, candidate).first_divergence.reference == "layers.2"
    )


def test_a_square_weight_that_is_really_used_transposed_fails_at_its_output(tmp_path):
    def transpose(model):
        model[1].weight.data = model[1].weight.T.contiguous()

    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    first = compared(tmp_path, transpose, model=model, args=[X]).first_divergence
    assert (first.stage, first.reference, first.kind) == ("activations", "1", "transpose")


def test_a_transposed_square_result_is_not_explained_away(tmp_path):
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), X.flatten(0, 1).repeat(2, 1)[:16]
    report = compared(tmp_path, lambda m: after(m[0], torch.t), model=model, args=[x])
    assert (report.first_divergence.reference, report.first_divergence.kind) == ("0", "transpose")


@pytest.mark.parametrize("length", [7, 8], ids=["no reshape fits", "a reshape fits by chance"])
def test_a_projection_may_return_its_heads_first(tmp_path, length):
    def plant(model):
        after(model[0], lambda y: y.unflatten(-1, (4, 4)).transpose(1, 2))
        model.forward = lambda x: model[1](model[0](x).transpose(1, 2).flatten(2))

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh()), torch.randn(2, length, 16)
    report = compared(tmp_path, plant, model=model, args=[x])
    assert report.passed
    assert statuses(report)["0:output"] == "pass"


def test_a_scale_on_the_other_side_of_a_boundary_is_no_fault(tmp_path):
    inside, outside = net(), net()
    after(inside.embed, lambda y: 8 * y)
    outside.forward = lambda tokens: outside.head(
        nn.Sequential(*outside.blocks).forward(8 * outside.embed(tokens))
    )
    report = compare(tmp_path, inside, outside, tokens())
    assert report.passed
    assert "left embed:output unpaired: not the same quantity" in str(report)
    assert (
        compare(tmp_path / "faulty", inside, net(), tokens()).first_divergence.reference == "embed"
    )


def test_one_activation_object_is_paired_by_where_it_is_called(tmp_path):
    a, b = nn.Linear(16, 16), nn.Linear(16, 16)
    reference = nn.Sequential(a, nn.Tanh(), b, nn.Tanh())
    candidate = Function(lambda m, x: m.act(m.two(m.act(m.one(x)))), one=a, two=b, act=nn.Tanh())
    assert {("1:output", "act:output"), ("3:output", "act:output#2")} <= pairs(
        compare(tmp_path, reference, candidate)
    )


def test_modules_that_nothing_tells_apart_are_reported_and_a_rule_settles_it(tmp_path):
    def norms(*names):
        def function(m, x):
            return sum(getattr(m, name)(x * n) for n, name in enumerate(names, start=1))

        return Function(function, **{name: nn.LayerNorm(16) for name in names})

    reference, candidate = norms("only"), norms("this", "that")
    report = compare(tmp_path, reference, candidate).to_dict()
    assert "ambiguous: its module could be this, that" in [
        item["reason"] for item in report["unpaired"]
    ]
    assert "only.weight is ambiguous" in report["notes"][0]
    assert "ambiguous" in map_file(aligned(tmp_path / "a", tmp_path / "b", Config()))
    (tmp_path / "map.toml").write_text('[[pair]]\nreference = "only*"\ncandidate = "that*"')
    settled = tracediff.compare(tmp_path / "a", tmp_path / "b", config=tmp_path / "map.toml")
    assert ("only:output", "that:output") in pairs(settled)


def test_a_gain_stored_with_its_one_added_is_excused_only_if_the_output_agrees(tmp_path):
    gain = 0.2 * torch.randn(16)
    reference = Function(lambda m, x: x * (1 + m.gain), gain=nn.Parameter(gain))
    candidate = Function(lambda m, x: x * m.gain, gain=nn.Parameter(1 + gain))
    assert statuses(compare(tmp_path, reference, candidate))["gain"] == "excused"
    candidate.function = reference.function
    assert compare(tmp_path / "twice", reference, candidate).first_divergence.stage == "parameters"


def test_a_flipped_kernel_is_a_layout_only_if_the_output_agrees(tmp_path):
    class Facing(nn.Conv1d):
        def forward(self, x):
            return nn.functional.conv1d(x, self.weight.flip(2), self.bias)

    reference, candidate = nn.Conv1d(5, 4, 3), Facing(5, 4, 3)
    candidate.load_state_dict({"weight": reference.weight.flip(2), "bias": reference.bias})
    assert compare(tmp_path, reference, candidate).passed
    candidate.__class__ = nn.Conv1d
    assert compare(tmp_path / "faulty", reference, candidate).first_divergence.stage == "logits"


def test_results_in_a_dict_and_in_a_tuple_must_have_the_same_shapes(tmp_path):
    head = nn.Linear(16, 6)
    reference = Function(lambda m, x: {"scores": m.head(x), "boxes": x[..., :4]}, head=head)
    candidate = Function(lambda m, x: (m.head(x), x[..., :2]), head=head)
    assert compare(tmp_path, reference, candidate).first_divergence.kind == "shape"
    report = compare(tmp_path / "fewer", reference, Function(lambda m, x: m.head(x), head=head))
    assert "these results of the model are unpaired: boxes" in str(report)


def test_copied_layers_pair_though_their_weights_are_equal(tmp_path):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 24, 0.0, batch_first=True), 2)
    renamed = scrambled(tracediff.open(run(tmp_path / "b", model, X)))
    report = tracediff.compare(run(tmp_path / "a", model, X), renamed).to_dict()
    assert (report["verdict"], report["unpaired"]) == ("pass", [])


def test_an_unloaded_weight_pairs_within_the_part_that_is_ported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    a, b, c = (nn.Linear(16, 16) for _ in range(3))
    near, far, fresh = (nn.Embedding(5, 16) for _ in range(3))
    places = torch.arange(5)

    def whole(m, x):
        return m.c(m.b(m.a(x) + m.near(places)) + m.far(places))

    def begun(m, x):
        return m.second(m.table(places) + m.first(x))

    with torch.no_grad():
        with tracediff.record("reference"):
            Function(whole, a=a, b=b, c=c, near=near, far=far)(X)
        with tracediff.record("port"):
            Function(begun, first=a, second=b, table=fresh)(X)
    first = tracediff.compare("reference", "port").first_divergence
    assert (first.reference, first.candidate) == ("near.weight", "table.weight")
