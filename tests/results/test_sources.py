"""What a program makes of its models' outputs."""

import subprocess
import sys

import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
from torch import nn

import tracediff
from tests.judge.loops import batch, train
from tests.operations.attention import PORTS, here, hidden
from tests.toys import net, tokens

pytestmark = pytest.mark.slow


def run(path, finish, dtype=torch.float32, model=None):
    model = (model or net()).to(dtype)
    torch.manual_seed(0)
    with tracediff.record(path), torch.no_grad():
        finish(model(tokens())).tolist()
    return path


def compared(folder, ours, theirs, dtype=torch.float32):
    return tracediff.compare(run(folder / "a", ours), run(folder / "b", theirs, dtype))


FINISHES = {
    "pooling": (lambda y: nn.functional.normalize(y.mean(1)), lambda y: y[:, 0]),
    "softmax": (lambda y: y.softmax(-1), lambda y: y.softmax(1)),
    "choice": (lambda y: y.argmax(-1), lambda y: y.argmin(-1)),
    "loss": (
        lambda y: nn.functional.cross_entropy(y.mT, tokens()),
        lambda y: nn.functional.cross_entropy(y.mT, tokens(), reduction="sum"),
    ),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", FINISHES)
def test_a_result_is_judged_at_any_precision(tmp_path, name, dtype):
    right, wrong = FINISHES[name]
    report = compared(tmp_path / "right", right, right, dtype)
    assert (report.verdict, report.to_dict()["stages"]["results"]["paired"]) == ("pass", 1)
    assert compared(tmp_path / "wrong", right, wrong, dtype).first_divergence.stage == "results"


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: (y - y.mean(-1, keepdim=True)).sum(-1),
        lambda y: (y / 0.01).softmax(-1),
        lambda y: y.argsort(-1),
        lambda y: (y.argmax(-1) == tokens()).float().mean(),
        lambda y: (y.sigmoid() * 255).to(torch.uint8),
        lambda y: y.topk(5).values.exp().log(),
    ],
    ids=["cancels", "sharp", "ranking", "accuracy", "pixels", "top scores"],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_badly_conditioned_result_raises_no_alarm(tmp_path, finish, dtype):
    assert compared(tmp_path, finish, finish, dtype).passed


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda y: y[0, -1, :5], lambda y: y[1, 0, :5]),
        (lambda y: y.mean(), lambda y: y.abs().max()),
        (lambda y: y.softmax(-1), lambda y: y.argmax(-1)),
    ],
    ids=["other elements", "other statistics", "other kinds"],
)
def test_scripts_may_look_at_different_things(tmp_path, ours, theirs):
    assert compared(tmp_path, ours, theirs).passed


def test_a_pass_says_how_far_it_reached(tmp_path):
    lead = str(compared(tmp_path, lambda y: y.softmax(-1), lambda y: y)).split("\n\n")[1]
    assert "only the reference has softmax, so that was not compared" in lead


@pytest.mark.parametrize("port", ["mlx", "jax", "jax jit"])
@pytest.mark.parametrize("wrong", [False, True])
def test_results_pair_across_frameworks(tmp_path, port, wrong):
    with tracediff.record(tmp_path / "a"):
        PORTS["torch"]("", hidden()).mean(1).tanh().numpy()
    with tracediff.record(tmp_path / "b"):
        output = PORTS[port]("", hidden())
        pooled, line = output.sum(1) if wrong else output.mean(1), here()
        np.array((mx if port == "mlx" else jnp).tanh(pooled))
    report = tracediff.compare(tmp_path / "a", tmp_path / "b")
    assert report.passed is not wrong
    assert not wrong or report.first_divergence.lines.candidate[0].line == line


@pytest.mark.parametrize("wrong", [False, True])
def test_a_result_pairs_with_an_output_of_the_other_model(tmp_path, wrong):
    class Pooling(nn.Sequential):
        def forward(self, given):
            y = self[0](given)
            return {"logits": y, "embedding": y.amax(1) if wrong else y.mean(1)}

    reference = run(tmp_path / "a", lambda y: y.mean(1))
    candidate = run(tmp_path / "b", lambda out: out["embedding"], model=Pooling(net()))
    assert tracediff.compare(reference, candidate).passed is not wrong


def generate(path, count=6, temperature=1.0, seed=0, with_prompt=False):
    model, text = net(), tokens(batch=1, length=4)
    torch.manual_seed(seed)
    with tracediff.record(path), torch.no_grad():
        for _ in range(count):
            chances = (model(text)[:, -1] / temperature).softmax(-1)
            text = torch.cat([text, torch.multinomial(chances, 1)], 1)
        delivered = text if with_prompt else text[:, 4:]
        del text, chances
    return path, delivered


@pytest.mark.parametrize(
    ("changes", "verdict"),
    [
        ({}, "pass"),
        ({"with_prompt": True}, "pass"),
        ({"count": 5}, "fail"),
        ({"count": 9}, "fail"),
        ({"temperature": 5.0}, "fail"),
        ({"seed": 1}, "inconclusive"),
    ],
)
def test_generated_tokens_are_judged_unless_the_draws_differed(tmp_path, changes, verdict):
    report = tracediff.compare(generate(tmp_path / "a")[0], generate(tmp_path / "b", **changes)[0])
    assert report.verdict == verdict
    assert "temperature" not in changes or report.first_divergence.kind == "sampling"


def test_noise_that_each_side_draws_for_itself_is_no_fault(tmp_path):
    def noisy(seed):
        return lambda y: y + torch.randn(y.shape, generator=torch.Generator().manual_seed(seed))

    assert compared(tmp_path, noisy(0), noisy(1)).passed


@pytest.mark.parametrize(("axis", "verdict"), [(-1, "pass"), (0, "fail")])
def test_a_result_after_training_inherits_the_drift(tmp_path, axis, verdict):
    def predicting(axis):
        return lambda model: model(batch(100)[0].to(model[0].weight.dtype)).softmax(axis).tolist()

    reference = train(tmp_path / "a", at_end=predicting(-1))
    candidate = train(tmp_path / "b", dtype=torch.float64, at_end=predicting(axis))
    assert tracediff.compare(reference, candidate).verdict == verdict


SCRIPT = """
import sys, time
import numpy as np, torch
torch.manual_seed(0)
model, x = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(3, 5, 8)
def timed():
    start = time.perf_counter_ns()
    model(x)
    return time.perf_counter_ns() - start
def embed():
    states = model(x).numpy()
    return states.max(1) if "helper" in sys.argv else states.mean(1)
seconds = np.array([timed(), timed()]) / 1e9
embedded = embed()
h = model(x).numpy()
noisy = h + np.random.default_rng().normal(size=h.shape)
weights = np.ones(5, np.float32) / 5 if "other way" in sys.argv else np.full(5, 0.2)
pooled = h[:, 0] if "script" in sys.argv else np.einsum("btc,t->bc", h, weights)
unit = pooled / np.linalg.norm(pooled, axis=-1, keepdims=True)
"""


@pytest.mark.parametrize(
    ("argument", "name", "line"),
    [("other way", None, 0), ("script", "pooled", 18), ("helper", "embedded", 12)],
)
def test_what_numpy_makes_of_an_output_is_a_result(tmp_path, argument, name, line):
    (script := tmp_path / "pool.py").write_text(SCRIPT)
    for path, given in (("a", ""), ("b", argument)):
        command = [
            sys.executable,
            "-m",
            "tracediff",
            "record",
            "-o",
            tmp_path / path,
            script,
            given,
        ]
        subprocess.run(command, check=True)
    report = tracediff.compare(tmp_path / "a", tmp_path / "b").to_dict()
    compared = {x["reference"] for x in report["tensors"] if x["stage"] == "results"}
    assert compared >= {"embedded", "pooled", "unit"}
    blame = report["first_divergence"]
    assert (blame and blame["candidate"]) == name
    assert not blame or line in [place["line"] for place in blame["lines"]["candidate"][:3]]


@pytest.mark.parametrize(
    ("finish", "verdict"),
    [(lambda out: out[1].sum(), "inconclusive"), (lambda out: out[0].sum(), "pass")],
    ids=["read", "never read"],
)
def test_a_second_output_that_the_port_lacks_is_open_if_it_is_read(tmp_path, finish, verdict):
    class Both(nn.Sequential):
        def forward(self, given):
            return (y := self[0](given)), y.amax(1)

    class First(nn.Sequential):
        def forward(self, given):
            return (self[0](given),)

    reference = run(tmp_path / "a", finish, model=Both(net()))
    candidate = run(tmp_path / "b", lambda out: out[0].sum(), model=First(net()))
    assert tracediff.compare(reference, candidate).verdict == verdict


@pytest.mark.parametrize("shape", [(2, 0, 8), (1, 2, 0, 8)])
def test_an_empty_input_pairs(tmp_path, shape):
    class Joining(nn.Linear):
        def forward(self, x, past):
            return super().forward(torch.cat([past.reshape(-1, 8), x]))

    model, x = Joining(8, 8), torch.randn(3, 8)
    for name in "ab":
        with tracediff.record(tmp_path / name):
            model(x, torch.zeros(shape))
    assert tracediff.compare(tmp_path / "a", tmp_path / "b").passed
