"""What a program leaves in its variables: in a `main()`, in plain Python, or out of `jax.jit`."""

import gc
import math
import time
import weakref

import jax
import jax.numpy as jnp
import pytest
import torch
from flax import linen
from torch import nn

import tracediff
from tests.golden.commands import run
from tests.judge.loops import batch, classifier, loss_on
from tests.toys import net, tokens

pytestmark = pytest.mark.slow


def recorded(path, main, *arguments):
    with tracediff.record(path):
        main(*arguments)
    return path


def verdict(folder, main, ours, theirs):
    traces = recorded(folder / "a", main, *ours), recorded(folder / "b", main, *theirs)
    report = tracediff.compare(*traces)
    first = report.first_divergence
    return (report.verdict, first.stage) if first else report.verdict


def training(last_factor):
    model = classifier()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(6):
        optimizer.zero_grad()
        (loss := loss_on(model, *batch(step))).backward()
        optimizer.step()
    model[0].weight.data *= last_factor
    print(f"{loss:.3f}")


def test_the_last_weights_of_a_model_that_is_local_to_main_are_compared(tmp_path):
    assert verdict(tmp_path / "right", training, [1], [1]) == "pass"
    assert verdict(tmp_path / "wrong", training, [1], [-1]) == ("fail", "updates")


def test_a_function_that_other_work_follows_frees_its_model(tmp_path):
    def use():
        (model := net())(tokens())
        return weakref.ref(model)

    with tracediff.record(tmp_path / "a"):
        reference = use()
        gc.collect()
        assert reference() is None
    with tracediff.record(tmp_path / "b"):
        reference = use()
    gc.collect()
    assert reference() is None


def test_a_steps_tensors_are_freed_without_the_garbage_collector(tmp_path):
    """A GPU's memory can run out long before Python sees a reason to collect."""
    model = net(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        (logits := model(tokens())).mean().backward()
        optimizer.step()
        return weakref.ref(logits)

    gc.disable()
    try:
        with tracediff.record(tmp_path / "t"):
            assert [step()() for _ in range(5)] == [None] * 5
    finally:
        gc.enable()


MAIN = """
import sys, torch
@torch.no_grad()
def main():
    torch.manual_seed(0)
    model, x = torch.nn.Linear(8, 8), torch.randn(3, 5, 8)
    states = model(x).numpy()
    pooled = states.max(1) if "max" in sys.argv else states.mean(1)
    print(pooled.shape)
if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.mark.parametrize("program", [["pool.py"], ["-m", "pool"]])
def test_what_numpy_makes_in_main_is_a_result(tmp_path, monkeypatch, program):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pool.py").write_text(MAIN)
    for way in ("mean", "max"):
        run("record", "-o", way, *program, way)
    assert tracediff.compare("mean", "max").first_divergence.candidate == "pooled"


def evaluation(dtype, shortfall):
    start, total, hits = time.perf_counter(), 0.0, 0
    model = net().to(dtype).requires_grad_(False)
    for _ in range(2):
        logits = model(tokens()).float()
        total += nn.functional.cross_entropy(logits.mT, tokens()).item()
        hits += (logits.argmax(-1) == logits[:, :1].argmax(-1)).sum().item()
    seconds = time.perf_counter() - start
    perplexity = math.exp(total / (2 - shortfall))
    accuracy = hits / (2 * tokens().numel())
    speed = len(logits) / seconds
    print(perplexity, accuracy, speed)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_number_that_python_makes_of_the_outputs_is_a_result(tmp_path, dtype):
    ours = torch.float32, 0
    assert verdict(tmp_path / "right", evaluation, ours, (dtype, 0)) == "pass"
    sure = {e.name for e in tracediff.open(tmp_path / "right/b") if e.descends == "surely"}
    assert sure & {"perplexity", "accuracy", "speed", "seconds"} == {"perplexity", "accuracy"}
    assert verdict(tmp_path / "wrong", evaluation, ours, (dtype, 1)) == ("fail", "results")


def pooling_in_jit(pool):
    model = linen.Dense(8, kernel_init=linen.initializers.normal(1))
    x = jax.random.normal(jax.random.key(0), (3, 5, 8))
    weights = model.init(jax.random.key(1), x)

    @jax.jit
    def embed(x):
        states = model.apply(weights, x)
        return states, pool(states, 1)

    states, pooled = embed(x)
    unit = pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True)
    print(states, unit)


def pooling_outside_jit():
    model = linen.Dense(8, kernel_init=linen.initializers.normal(1))
    x = jax.random.normal(jax.random.key(0), (3, 5, 8))
    pooled = model.apply(model.init(jax.random.key(1), x), x).mean(1)
    print(pooled / jnp.linalg.norm(pooled, axis=-1, keepdims=True))


@pytest.mark.parametrize(("pool", "differing"), [(jnp.mean, None), (jnp.max, "pooled")])
def test_what_a_compiled_function_makes_of_an_output_is_a_result(tmp_path, pool, differing):
    traces = (
        recorded(tmp_path / "a", pooling_outside_jit),
        recorded(tmp_path / "b", pooling_in_jit, pool),
    )
    for report in (tracediff.compare(*traces), tracediff.compare(*traces[::-1])):
        assert report.verdict == ("fail" if differing else "pass")
        assert "pooled" in {x["reference"] for x in report.to_dict()["tensors"]}
