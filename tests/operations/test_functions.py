"""Models that are plain functions over arrays, against a reference with modules."""

import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import optax
import pytest
import torch
from torch import nn

import tracediff

pytestmark = pytest.mark.slow

TOKENS = np.array([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
TARGETS = np.random.default_rng(0).standard_normal((2, 6, 11)).astype(np.float32)
FRAMEWORKS = {
    "torch": SimpleNamespace(array=torch.tensor, tanh=torch.tanh, compiled=lambda f: f),
    "mlx": SimpleNamespace(array=mx.array, tanh=lambda x: mx.tanh(x), compiled=mx.compile),
    "jax": SimpleNamespace(array=jnp.array, tanh=lambda x: jnp.tanh(x), compiled=lambda f: f),
    "jit": SimpleNamespace(array=jnp.array, tanh=lambda x: jnp.tanh(x), compiled=jax.jit),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.embed, self.blocks = nn.Embedding(11, 8), nn.Sequential(Block(), Block())

    def forward(self, tokens):
        return self.blocks(self.embed(tokens)) @ self.embed.weight.T


def flat(xp):
    return {name: xp.array(value.numpy()) for name, value in Model().state_dict().items()}


def nested(xp):
    w = flat(xp)

    def layer(name):
        return {"w": w[f"{name}.weight"], "b": w[f"{name}.bias"]}

    blocks = [{key: layer(f"blocks.{n}.{key}") for key in ("up", "down")} for n in range(2)]
    return {"wte": w["embed.weight"], "blocks": blocks}


def linear(x, w, b):
    return x @ w.T + b


def block(xp, layers, x, gain):
    hidden = xp.tanh(linear(x, **layers["up"]) * gain)  # gain
    return x + linear(hidden, **layers["down"])


def as_tree(xp, gain):
    def forward(params, tokens):
        x = params["wte"][tokens]
        for n, layers in enumerate(params["blocks"]):
            x = block(xp, layers, x, gain if n else 1.0)
        return x @ params["wte"].T

    return forward, nested(xp)


def tree(xp, gain):
    forward, params = as_tree(xp, gain)
    return lambda tokens: xp.compiled(forward)(params, tokens)


def unpacked(xp, gain):
    def forward(tokens, wte, blocks):
        x = block(xp, blocks[0], wte[tokens], 1.0)
        return block(xp, blocks[1], x, gain) @ wte.T

    params = nested(xp)
    return lambda tokens: xp.compiled(forward)(tokens, params["wte"], params["blocks"])


def tied_head_apart(xp, gain):
    def body(params, tokens):
        x = block(xp, params["blocks"][0], params["wte"][tokens], 1.0)
        return block(xp, params["blocks"][1], x, gain)

    def forward(params, tokens):
        return body(params, tokens) @ params["wte"].T

    params = nested(xp)
    return lambda tokens: xp.compiled(forward)(params, tokens)


def closed_over(xp, gain):
    w = flat(xp)

    def dense(x, name):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    def layer(x, n):
        hidden = xp.tanh(dense(x, f"blocks.{n}.up") * (gain if n else 1.0))  # closed gain
        return x + dense(hidden, f"blocks.{n}.down")

    def forward(tokens):
        return layer(layer(w["embed.weight"][tokens], 0), 1) @ w["embed.weight"].T

    return xp.compiled(forward)


def with_spare_weight(xp, gain):
    forward, params = as_tree(xp, gain)
    params["pooler"] = xp.array(np.ones((8, 8), np.float32))
    return lambda tokens: xp.compiled(forward)(params, tokens)


def recorded(path, program):
    with tracediff.record(path):
        program()
    assert sys.getprofile() is None
    return path


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    model = Model()
    return recorded(tmp_path_factory.mktemp("t") / "a", lambda: model(torch.tensor(TOKENS)))


def line_of(mark):
    rows = enumerate(Path(__file__).read_text().splitlines(), 1)
    return next(number for number, text in rows if text.endswith(f"  # {mark}"))


@pytest.mark.parametrize("style", [tree, unpacked, tied_head_apart, closed_over, with_spare_weight])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_function_pairs_with_modules(tmp_path, reference, framework, style):
    xp = FRAMEWORKS[framework]

    def compared(name, gain):
        model, tokens = style(xp, gain), xp.array(TOKENS)
        return tracediff.compare(reference, recorded(tmp_path / name, lambda: model(tokens)))

    right, wrong = compared("right", 1.0), compared("wrong", 1.1)
    assert right.verdict == "pass", right
    assert right.to_dict()["stages"]["parameters"]["paired"] == 9
    blame = wrong.to_dict()["first_divergence"]
    assert blame["reference"].startswith("blocks.1")
    line = line_of("closed gain" if style is closed_over else "gain")
    assert line in [place["line"] for place in blame["lines"]["candidate"][:3]]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_wrong_weight_is_named(tmp_path, reference, framework):
    xp = FRAMEWORKS[framework]
    forward, params = as_tree(xp, 1.0)
    params["blocks"][1]["up"]["b"] = params["blocks"][1]["up"]["b"] * 2
    path = recorded(tmp_path / "b", lambda: xp.compiled(forward)(params, xp.array(TOKENS)))
    assert tracediff.compare(reference, path).first_divergence.candidate == "blocks.1.up.b"


def generate(params, forward, xp, pick):
    tokens = TOKENS[:1, :2]
    for _ in range(4):
        chosen = pick(forward(params, xp.array(tokens))[:, -1])
        tokens = np.concatenate([tokens, [chosen.tolist()]], 1)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_decoding_loop_is_no_part_of_its_model(tmp_path, framework):
    model, xp = Model(), FRAMEWORKS[framework]
    forward, params = as_tree(xp, 1.0)

    def run(name, *arguments, pick=lambda y: y.argmax(-1)):
        return recorded(tmp_path / name, lambda: generate(*arguments, pick))

    ours = run("a", None, lambda _, tokens: model(tokens), FRAMEWORKS["torch"])
    report = tracediff.compare(ours, run("b", params, xp.compiled(forward), xp))
    assert (report.verdict, report.to_dict()["stages"]["logits"]["paired"]) == ("pass", 4)
    worst = run("c", params, xp.compiled(forward), xp, pick=lambda y: y.argmin(-1))
    assert tracediff.compare(ours, worst).verdict == "fail"


def train_modules():
    model = Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(5):
        optimizer.zero_grad()
        (model(torch.tensor(TOKENS)) - torch.tensor(TARGETS)).square().mean().backward()
        optimizer.step()


def loss_of(forward, xp):
    return lambda params: ((forward(params, xp.array(TOKENS)) - xp.array(TARGETS)) ** 2).mean()


def train_torch(rate):
    forward, params = as_tree(FRAMEWORKS["torch"], 1.0)
    optimizer = torch.optim.SGD([w.requires_grad_() for w in jax.tree.leaves(params)], rate)
    for _ in range(5):
        optimizer.zero_grad()
        loss_of(forward, FRAMEWORKS["torch"])(params).backward()
        optimizer.step()


def train_mlx_by_hand(rate):
    forward, params = as_tree(FRAMEWORKS["mlx"], 1.0)
    for _ in range(5):
        grads = mx.grad(loss_of(forward, FRAMEWORKS["mlx"]))(params)
        params = jax.tree.map(lambda w, g: w - rate * g, params, grads)


def train_optax(rate):
    forward, params = as_tree(FRAMEWORKS["jax"], 1.0)
    optimizer = optax.sgd(rate)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss_of(forward, jnp))(params), state)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(5):
        params, state = step(params, state)


@pytest.mark.parametrize("train", [train_torch, train_mlx_by_hand, train_optax])
def test_a_function_is_trained(tmp_path, train):
    ours = recorded(tmp_path / "a", train_modules)
    right = tracediff.compare(ours, recorded(tmp_path / "b", lambda: train(0.01)))
    assert right.verdict == "pass", right
    assert right.to_dict()["stages"]["gradients"]["paired"] == 27
    wrong = tracediff.compare(ours, recorded(tmp_path / "c", lambda: train(0.02)))
    assert wrong.first_divergence.stage in ("optimizer", "updates")


@pytest.mark.parametrize("transform", ["scan", "vmap", "jit"])
def test_a_part_may_run_under_a_transformation(tmp_path, reference, transform):
    xp = FRAMEWORKS["jax"]
    params = nested(xp)
    if transform == "scan":
        params["blocks"] = jax.tree.map(lambda *w: jnp.stack(w), *params["blocks"])

    def forward(params, tokens, gain):
        def layer(x, layers):
            return block(xp, layers, x, gain)

        x = params["wte"][tokens]
        if transform == "scan":
            x, _ = jax.lax.scan(lambda x, layers: (layer(x, layers), None), x, params["blocks"])
        for layers in params["blocks"] if transform != "scan" else ():
            x = (jax.jit(layer) if transform == "jit" else jax.vmap(layer, (0, None)))(x, layers)
        return x @ params["wte"].T

    for gain, verdict in ((1.0, "pass"), (1.1, "fail")):
        path = recorded(tmp_path / verdict, lambda g=gain: forward(params, jnp.array(TOKENS), g))
        assert tracediff.compare(reference, path).verdict == verdict


class Wrapped(Model):
    def forward(self, tokens):
        return super().forward(tokens - 1).log_softmax(-1)


@pytest.mark.parametrize("framework", ["torch", "jax", "jit"])
def test_a_wrapper_is_model_or_script_as_the_other_side_has_it(tmp_path, reference, framework):
    xp = FRAMEWORKS[framework]
    forward, params = as_tree(xp, 1.0)
    log_softmax = torch.log_softmax if framework == "torch" else lambda *a: jax.nn.log_softmax(*a)

    def predict(params, tokens):
        return log_softmax(forward(params, tokens - 1), -1)

    path = recorded(tmp_path / "b", lambda: xp.compiled(predict)(params, xp.array(TOKENS + 1)))
    inside = recorded(tmp_path / "inside", lambda: Wrapped()(torch.tensor(TOKENS + 1)))
    outside = recorded(tmp_path / "outside", lambda: Model()(torch.tensor(TOKENS)).log_softmax(-1))
    verdicts = [tracediff.compare(ours, path).verdict for ours in (inside, outside, reference)]
    assert verdicts == ["pass", "pass", "fail"]


def test_a_helper_before_a_module_is_no_model(tmp_path, reference):
    def features(x, weight):
        return x @ weight

    def program():
        features(torch.ones(2, 3), torch.ones(3, 3))
        Model()(torch.tensor(TOKENS))

    path = recorded(tmp_path / "b", program)
    assert tracediff.compare(path, reference).verdict == "pass"


def test_a_draw_inside_a_function_leaves_it_undecided(tmp_path):
    def forward(params, x):
        return nn.functional.dropout(x @ params["a"]) @ params["b"]

    params = {"a": torch.randn(8, 8), "b": torch.randn(8, 8)}
    a, b = (recorded(tmp_path / n, lambda: forward(params, torch.ones(4, 8))) for n in "ab")
    assert tracediff.compare(a, b).verdict == "inconclusive"


def test_a_function_that_raises_leaves_nothing_behind(tmp_path, reference):
    forward, params = as_tree(FRAMEWORKS["torch"], 1.0)

    def program():
        with pytest.raises(KeyError):
            forward({**params, "blocks": [params["blocks"][0], {}]}, torch.tensor(TOKENS))
        forward(params, torch.tensor(TOKENS))

    assert tracediff.compare(reference, recorded(tmp_path / "b", program)).verdict == "pass"


def test_a_function_may_call_compiled_code(tmp_path, reference):
    xp = SimpleNamespace(array=torch.tensor, tanh=torch.compile(torch.tanh, backend="eager"))
    forward, params = as_tree(xp, 1.0)
    path = recorded(tmp_path / "b", lambda: forward(params, torch.tensor(TOKENS)))
    assert tracediff.compare(reference, path).verdict == "pass"
