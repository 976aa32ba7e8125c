"""`--sketch-weights` leaves the weights on the machine that recorded them."""

import copy

import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

import tracediff
from tests.golden.commands import archived, run
from tracediff.trace.sketch import sketch_of

pytestmark = pytest.mark.slow

WIDTH = 160
SIDES = [(True, False), (False, True), (True, True)]


def net():
    torch.manual_seed(0)
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3))
    return nn.Sequential(*layers)


def inputs():
    return torch.randn(128, WIDTH, generator=torch.Generator().manual_seed(1))


def recorded(path, model, given, sketch):
    with tracediff.record(path, sketch_weights=sketch), torch.no_grad():
        model(given)
    return path


def compared(folder, ours, theirs, sides, given=None):
    given = inputs() if given is None else given
    reference = recorded(folder / "a", ours, given, sides[0])
    return tracediff.compare(reference, recorded(folder / "b", theirs, given, sides[1]))


def test_only_large_weights_are_sketched_and_the_trace_archives(tmp_path):
    trace = recorded(tmp_path / "t", net(), inputs(), sketch=True)
    for path in (trace, archived(trace, tmp_path / "t.zip")):
        run("verify", path)
        sketched = [entry.name for entry in tracediff.open(path) if sketch_of(entry)]
        assert sketched == ["0.0.weight", "1.0.weight", "2.0.weight"]


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_correct_port_passes(tmp_path, sides, dtype):
    reference = recorded(tmp_path / "a", net(), inputs(), sides[0])
    port = recorded(tmp_path / "b", net().to(dtype), inputs().to(dtype), sides[1])
    assert tracediff.compare(reference, port).passed


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight: weight.copy_(weight.T.clone()),
        lambda weight: weight.normal_(0, 0.05),
        lambda weight: weight[77, 31].add_(0.1),
    ],
    ids=["transposed", "not loaded", "one element"],
)
def test_a_wrongly_loaded_weight_is_named(tmp_path, sides, spoil):
    port = net().requires_grad_(False)
    spoil(port[1][0].weight)
    report = compared(tmp_path, net(), port, sides)
    assert report.verdict == "fail"
    assert report.first_divergence.reference.startswith("1.0")


class InFlax(nnx.Module):
    def __init__(self, model):
        self.dense = nnx.List([nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)) for _ in model])
        for ours, (theirs, _) in zip(self.dense, model, strict=True):
            ours.kernel[...] = jnp.asarray(theirs.weight.detach().numpy().T)
            ours.bias[...] = jnp.asarray(theirs.bias.detach().numpy())

    def __call__(self, x):
        for layer in self.dense:
            x = jnp.tanh(layer(x))
        return x


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_layers_pair_across_frameworks_and_layouts(tmp_path, sides, is_wrong):
    port = InFlax(net())
    if is_wrong:
        port.dense[1].kernel[...] = port.dense[1].kernel[...].T
    reference = recorded(tmp_path / "a", net(), inputs(), sides[0])
    report = tracediff.compare(
        reference, recorded(tmp_path / "b", port, jnp.asarray(inputs().numpy()), sides[1])
    )
    assert report.verdict == ("fail" if is_wrong else "pass"), str(report)
    assert not is_wrong or report.first_divergence.reference.startswith("1.0"), str(report)


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_folded_batch_norm_is_checked_on_the_sample(tmp_path, sides, is_wrong):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(48, 48, 3, bias=False), nn.BatchNorm2d(48), nn.ReLU()).eval()
    for statistic in (model[1].running_var, model[1].running_mean):
        statistic.uniform_(0.5, 2)
    norm = copy.deepcopy(model[1])
    norm.eps = 0.01 if is_wrong else norm.eps
    port = nn.Sequential(fuse_conv_bn_eval(model[0], norm), nn.Identity(), nn.ReLU()).eval()
    report = compared(tmp_path, model, port, sides, torch.randn(2, 48, 8, 8))
    assert report.verdict == ("fail" if is_wrong else "pass"), str(report)


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("scale", [1, 1.5])
def test_training_is_judged_from_sketched_gradients_and_updates(tmp_path, sides, scale):
    for name, sketch, factor in zip("ab", sides, (1, scale), strict=True):
        model = net().double() if name == "b" else net()
        model[1][0].weight.register_hook(lambda gradient, factor=factor: gradient * factor)
        optimizer = torch.optim.AdamW(model.parameters())
        with tracediff.record(tmp_path / name, sketch_weights=sketch):
            for _ in range(2):
                optimizer.zero_grad()
                model(inputs().to(model[0][0].weight.dtype)).square().mean().backward()
                optimizer.step()
    trace = tracediff.open(tmp_path / "ab"[sides.index(True)])
    stages = {entry.stage for entry in trace if sketch_of(entry)}
    assert stages == {"parameters", "gradients", "optimizer", "updates"}
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.verdict == ("pass" if scale == 1 else "fail"), str(report)


class Transposed(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias

    def forward(self, x):
        return x @ self.weight + self.bias


@pytest.mark.parametrize(
    ("steps", "sign", "verdict"), [(1, -1, "inconclusive"), (2, -1, "fail"), (2, 1, "pass")]
)
def test_gradients_in_two_layouts_need_a_later_step_to_vouch(tmp_path, steps, sign, verdict):
    port = net()
    for block in port:
        block[0] = Transposed(block[0])
    port[1][0].weight.register_hook(lambda gradient: sign * gradient)
    for name, model in (("a", net()), ("b", port)):
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        with tracediff.record(tmp_path / name, sketch_weights=True):
            for _ in range(steps):
                optimizer.zero_grad()
                model(inputs()).square().mean().backward()
                optimizer.step()
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").verdict == verdict


def test_several_ranks_are_refused_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(tracediff.TracediffError, match="Leave out --sketch-weights"):
        recorded(tmp_path / "t", net(), inputs(), sketch=True)
    assert not (tmp_path / "t").exists()
