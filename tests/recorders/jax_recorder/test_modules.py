"""The traps of linen, NNX and Equinox modules."""

import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import tracediff

pytestmark = pytest.mark.slow

X = np.array([[1, -2, 0.5], [0.25, 3, -1]], np.float32)
KEY = jax.random.key(0)
ONES = linen.initializers.ones


class Block(linen.Module):
    @linen.compact
    def __call__(self, x, _=None):
        return linen.Dense(3, kernel_init=linen.with_partitioning(ONES, (None, None)))(x), None


def test_linen_s_init_and_eval_shape_are_not_recorded(record):
    class Logging(linen.Module):
        @linen.compact
        def __call__(self, x):
            y = linen.Dense(2, kernel_init=linen.initializers.uniform())(x)
            tracediff.log("probe", y)
            return y

    model = Logging()
    with record() as made:
        model.init(KEY, X)
        variables = jax.jit(model.init)(KEY, X)
        jax.eval_shape(model.apply, variables, X)
        model.apply(variables, X)
    assert (made.paths(), made.labels(role="named")) == (["", "Dense_0"], ["probe"])
    assert not made.entries(after_draw=True)


def test_a_scanned_linen_layer_is_one_call_for_each_iteration(record):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            names = {"metadata_params": {linen.PARTITION_NAME: None}}
            scanned = linen.scan(linen.remat(Block), length=2, **axes, **names)
            return scanned(name="layers")(x, None)[0]

    variables = jax.jit(Model().init)(KEY, X)
    with record(activation_grads=True) as made:
        jax.jit(jax.grad(lambda v: Model().apply(v, X).sum()))(variables)
    assert made.paths() == ["", *["layers", "layers.Dense_0"] * 2]
    assert made.entry("gradients", "layers.Dense_0.kernel").shape == (2, 3, 3)
    assert_array_equal(made.read("gradients", "layers.Dense_0:output#2"), np.ones((2, 3)))
    assert_array_equal(made.read("gradients", "layers.Dense_0:output"), np.full((2, 3), 3))


def test_a_call_that_is_the_same_in_every_iteration_keeps_its_parent(record):
    class Constant(equinox.Module):
        def __call__(self):
            return jnp.ones(3)

    class Model(equinox.Module):
        weight: jax.Array
        constant: Constant
        act: equinox.nn.Identity

        def __call__(self, x):
            def body(x, _):
                return self.act(x * self.weight + self.constant()), None

            return jax.lax.scan(body, x, length=2)[0]

    model = Model(jnp.ones(3), Constant(), equinox.nn.Identity())
    with record() as made:
        jax.jit(jax.grad(lambda model: model(X).sum()))(model)
    assert made.paths().count("act") == 2
    assert {call.parent for call in made.trace.calls.values()} == {None, made.call("").id}


def test_a_scanned_layer_s_call_on_a_constant_is_recorded_each_time(record):
    class CrossAttention(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + linen.Dense(3, name="keys")(X), None

    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
    model = linen.Sequential([linen.scan(CrossAttention, length=2, **axes)()])
    variables = {"params": {"layers_0": {"keys": {"kernel": np.ones((2, 3, 3)), "bias": X}}}}
    with record() as made:
        jax.jit(jax.grad(lambda v: model.apply(v, X, None)[0].sum()))(variables)
    assert made.paths() == ["", *["layers_0", "layers_0.keys"] * 2]
    assert_array_equal(
        made.read("activations", "layers_0.keys:output#2"), X @ np.ones((3, 3)) + X[1]
    )


def test_another_method_of_a_linen_model_keeps_the_names(record):
    class Model(linen.Module):
        def setup(self):
            self.encoder = Block()

        def encode(self, x):
            return self.encoder(x)

    variables = jax.jit(lambda: Model().init(KEY, X, method="encode"))()
    with record() as made:
        Model().apply(variables, X, method="encode")
    assert made.paths() == ["encoder", "encoder.Dense_0"]
    assert made.entry("parameters", "encoder.Dense_0.kernel").root == "Model"


def test_forward_mode_works_beside_activation_gradients(record):
    model = equinox.nn.Lambda(jnp.negative)
    with record(activation_grads=True) as made:
        _, tangent = jax.jvp(model, (X,), (X,))
    assert_array_equal(tangent, made.read("logits", "output"))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.last = nnx.Linear(3, 3, kernel_init=ONES, rngs=rngs)
        self.opening = nnx.Linear(3, 3, kernel_init=ONES, rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        return self.last(self.opening(x))


def test_code_compiled_for_one_layer_is_named_for_the_next(record):
    rngs = nnx.Rngs(0)
    with record() as made:
        nnx.Sequential(NnxBlock(rngs), NnxBlock(rngs))(X)
    inside = ("", ".opening", ".last")
    assert made.paths() == ["", *(f"layers.{n}{name}" for n in (0, 1) for name in inside)]


def test_layers_that_a_transformation_rebuilds_keep_their_names(record):
    class Model(equinox.Module):
        layers: list
        stacked: equinox.nn.LayerNorm

        def __call__(self, x):
            for layer in self.layers:
                x = equinox.filter_checkpoint(layer)(x)
            return jax.lax.scan(lambda x, layer: (layer(x), None), x, self.stacked)[0]

    stacked = jax.tree.map(lambda w: jnp.stack([w, w]), equinox.nn.LayerNorm(3))
    model = Model([equinox.nn.RMSNorm(3), equinox.nn.RMSNorm(3)], stacked)
    with record() as made:
        equinox.filter_jit(equinox.filter_vmap(model))(X)
    assert made.paths() == ["", "layers.0", "layers.1", "stacked", "stacked"]
    assert made.entry("activations", "stacked:output#2").shape == (2, 3)


def test_recording_keeps_no_tracer_alive(record):
    model = equinox.nn.Sequential([equinox.nn.LayerNorm(3)])
    with record() as made, jax.checking_leaks():
        jax.jit(jax.grad(lambda model: jax.vmap(model)(X).sum()))(model)
    assert made.labels("gradients") == ["layers.0.weight", "layers.0.bias"]


def _linen_step():
    model = linen.BatchNorm(use_running_average=False, momentum=0.5)
    state = model.init(KEY, X)

    def loss(parameters):
        return model.apply(state | {"params": parameters}, X, mutable="batch_stats")[0].sum()

    optax.apply_updates(state["params"], jax.grad(loss)(state["params"]))


def _nnx_step():
    model = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
    gradients = nnx.grad(lambda model: model(X).sum())(model)
    nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param).update(model, gradients)


def _equinox_step():
    model, state = equinox.nn.make_with_state(equinox.nn.BatchNorm)(3, "b", mode="ema")

    def loss(model):
        return jax.vmap(model, (0, None), (0, None), "b")(X, state)[0].sum()

    equinox.apply_updates(model, equinox.filter_grad(loss)(model))


@pytest.mark.parametrize(
    ("step", "name", "share"),
    [(_linen_step, "mean", 0.5), (_nnx_step, "mean", 0.5), (_equinox_step, "ema_state_index.0", 1)],
)
def test_batch_statistics_are_kept_before_and_after_the_update(record, step, name, share):
    with record() as made:
        jax.jit(step)()
    assert made.entry("parameters", name).role == "buffer"
    assert_allclose(made.read("updates", name), share * X.mean(0), rtol=1e-5)


def _linen_attention(x):
    model = linen.MultiHeadAttention(1, dropout_rate=0.5, deterministic=False)
    return model.apply(model.init(KEY, x), x, rngs={"dropout": KEY})


def _nnx_attention(x):
    settings = {"dropout_rate": 0.5, "deterministic": False, "decode": False}
    return nnx.MultiHeadAttention(1, 3, kernel_init=ONES, **settings, rngs=nnx.Rngs(0))(x)


@pytest.mark.parametrize("attention", [_linen_attention, _nnx_attention])
@pytest.mark.parametrize("no_dropout", [False, True])
def test_dropout_inside_attention_is_marked_or_turned_off(record, attention, no_dropout):
    with record(no_dropout=no_dropout) as made:
        jax.jit(attention)(X)
    assert made.labels(after_draw=True) == ([] if no_dropout else ["out:input"])


def test_two_models_of_one_class_are_told_apart_by_their_shapes(record):
    narrow, wide = (nnx.Linear(3, width, rngs=nnx.Rngs(0)) for width in (2, 5))
    small, large = linen.Dense(2), linen.Dense(5)
    variables = [model.init(KEY, X) for model in (small, large)]
    with record() as made:
        for _ in range(2):
            narrow(X), wide(X), small.apply(variables[0], X), large.apply(variables[1], X)
    roots = [call.root for call in made.trace.calls.values()]
    assert roots == ["Linear", "Linear#2", "Dense", "Dense#2"] * 2
