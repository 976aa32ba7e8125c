"""Perturbed runs: how they round, what they leave exact, and what the judge makes of them."""

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from flax import nnx
from mlx import nn as mlx_nn
from torch import nn

import tracediff
from benchmarks.ports.in_process import with_noise
from tests.toys import after, net, tokens
from tracediff.capture.rounding import Rounding
from tracediff.golden.archive import write_archive

EPS = 2.0**-7


def rounded(values, seed=0):
    bits = np.asarray(values, np.float32).view(np.int32)
    return Rounding(7, seed).of_bits(bits).view(np.float32)


def recorded(path, program):
    with tracediff.record(path):
        program()
    return path


def noisy(path, program):
    return with_noise(recorded(path, program), program)


def noise_in(trace):
    return {(e.step, e.stage, e.name): e for e in tracediff.open(trace) if e.noise}


class TestRounding:
    values = np.random.default_rng(0).standard_normal(100_000).astype(np.float32)

    def test_it_gives_a_neighbour_in_bfloat16_and_is_right_on_average(self):
        errors = (rounded(self.values) - self.values) / self.values
        assert np.array_equal(torch.tensor(x := rounded(self.values)).bfloat16().float(), x)
        assert EPS / 2 < np.abs(errors).max() < EPS
        assert abs(errors.mean()) < EPS / 200

    def test_equal_values_stay_equal_and_seeds_differ(self):
        once = rounded(self.values)
        assert np.array_equal(rounded(once, seed=1), once)
        assert np.array_equal(rounded(-self.values), -once)
        assert 0.2 < np.mean(rounded(self.values, seed=1) != once) < 0.5

    def test_fills_and_special_values_do_not_move(self):
        special = np.array([0, 1, np.inf, -np.inf, np.nan, np.finfo(np.float32).min], np.float32)
        assert np.array_equal(rounded(special), special, equal_nan=True)


def torch_training(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).to(dtype)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in torch.randn(5, 16, 16).to(dtype):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def mlx_training():
    from mlx import optimizers

    mx.random.seed(0)
    model = mlx_nn.Sequential(mlx_nn.Linear(16, 32), mlx_nn.Tanh(), mlx_nn.Linear(32, 8))
    optimizer = optimizers.SGD(0.1, momentum=0.9)
    for batch in mx.random.normal((5, 16, 16)):
        _, grads = mlx_nn.value_and_grad(model, lambda x: model(x).square().mean())(batch)
        optimizer.update(model, grads)
        mx.eval(model.parameters())


def jax_training():
    import optax

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(16, 32, rngs=rngs), jnp.tanh, nnx.Linear(32, 8, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(lambda m: jnp.mean(m(batch) ** 2))(model))

    for batch in jax.random.normal(jax.random.key(0), (5, 16, 16)):
        step(model, optimizer, batch)


@pytest.mark.parametrize(
    "program",
    [
        torch_training,
        lambda: torch_training(torch.bfloat16),
        mlx_training,
        pytest.param(jax_training, marks=pytest.mark.slow),
    ],
    ids=["torch", "torch in bfloat16", "mlx", "jax"],
)
def test_every_stage_of_a_training_gets_noise_of_about_a_rounding(tmp_path, program):
    found = noise_in(noisy(tmp_path / "a", program))
    moments = {(step, stage) for step, stage, _ in found}
    stages = ("activations", "logits", "loss", "gradients", "optimizer", "updates")
    assert moments >= {*((0, stage) for stage in stages), (4, "logits"), (4, "loss")}
    for (step, stage, _), entry in found.items():
        if not step and stage in ("activations", "logits", "gradients"):
            assert 0.2 < entry.noise[0] < 4, entry


def forward(dtype=torch.float32, gain=1.0):
    model = net().to(dtype)
    after(model.blocks[1].up, lambda y: y * (1 + (gain - 1) * torch.arange(128).cos()).to(y.dtype))
    with torch.no_grad():
        return model(tokens()).float().softmax(-1).mean(1)


def test_noise_is_near_the_error_of_a_real_run(tmp_path):
    reference = noisy(tmp_path / "a", forward)
    report = tracediff.compare(reference, recorded(tmp_path / "b", lambda: forward(torch.bfloat16)))
    noise = {name: entry.noise[0] * EPS for (_, _, name), entry in noise_in(reference).items()}
    real = {x["reference"]: x["rel_l2"] for x in report.to_dict()["tensors"]}
    ratios = [real[name] / noise[name] for name in noise if real.get(name)]
    assert report.passed
    assert len(ratios) > 20
    assert 0.3 < min(ratios) <= max(ratios) < 1.3


def test_noise_narrows_an_allowance_and_archives_keep_it(tmp_path):
    faulty = recorded(tmp_path / "b", lambda: forward(torch.bfloat16, gain=1.025))
    assert tracediff.compare(recorded(tmp_path / "plain", forward), faulty).passed
    reference = noisy(tmp_path / "a", forward)
    for sketch in (False, True):
        write_archive(str(reference), archive := str(tmp_path / f"{sketch}.zip"), sketch=sketch)
        assert len(noise_in(archive)) >= len(noise_in(reference)) - 1  # A sketch has no results.
    report = tracediff.compare(tmp_path / "False.zip", faulty)
    assert (report.verdict, report.first_divergence.reference) == ("fail", "blocks.1.up")


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rates", 1 / 1.3 ** torch.arange(16.0))
        self.out = nn.Linear(16, 16)

    def forward(self, x, timestep):
        angles = (torch.arange(1000, 1008)[:, None] + timestep) * self.rates
        return self.out(x * angles.sin())


def test_what_comes_of_integers_buffers_and_timesteps_stays_exact(tmp_path):
    def program():
        torch.manual_seed(0)
        Positions()(torch.randn(8, 16), torch.tensor([731.3]))

    assert max(entry.noise[0] for entry in noise_in(noisy(tmp_path, program)).values()) < 2


def test_a_draw_with_no_seed_is_not_taken_for_noise(tmp_path):
    def program():
        torch.seed()
        nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2), nn.Linear(16, 16))(torch.randn(8, 16))

    assert {name for _, _, name in noise_in(noisy(tmp_path, program))} == {"0:output", "1:input"}


def test_a_model_of_plain_functions_is_perturbed_too(tmp_path):
    def model(weights, x):
        return (x @ weights["up"]).tanh() @ weights["down"]

    def program():
        torch.manual_seed(0)
        model({"up": torch.randn(16, 32) / 4, "down": torch.randn(32, 8)}, torch.randn(8, 16))

    [entry] = [e for e in noise_in(noisy(tmp_path, program)).values() if e.stage == "logits"]
    assert 0.2 < entry.noise[0] < 4


def test_a_program_that_nothing_perturbs_is_told_so(tmp_path):
    with pytest.raises(tracediff.TracediffError, match="no noise could be measured"):
        noisy(tmp_path, lambda: tracediff.log("x", np.arange(4.0)))
