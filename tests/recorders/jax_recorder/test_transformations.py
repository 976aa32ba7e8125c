"""Plain JAX functions under every transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import value_and_grad as differentiate
from numpy.testing import assert_array_equal

import tracediff

pytestmark = pytest.mark.slow

X = np.array([[1, -2, 0.5], [0.25, 3, -1]], np.float32)


def double(x):
    tracediff.log("doubled", 2 * x)
    return 2 * x


def test_a_function_compiled_before_is_recorded_and_then_left_alone(record):
    compiled = jax.jit(double)
    compiled(X)
    with record() as made:
        compiled(X), compiled(X + 1)
    assert_array_equal(made.read("activations", "doubled#2"), 2 * X + 2)
    assert "compiled by XLA" in made.notes
    assert "callback" not in compiled.lower(X).as_text()


def test_vmap_gives_one_tensor_with_the_batch_first(record):
    with record() as made:
        jax.vmap(jax.vmap(double), in_axes=1)(X)
    assert made.labels() == ["doubled"]
    assert_array_equal(made.read("activations", "doubled"), 2 * X.T)
    assert not made.notes


def test_scan_gives_one_tensor_for_each_iteration(record):
    def loss(x):
        return jax.lax.scan(lambda x, _: (double(x), None), x, length=3)[0].sum()

    with record() as made:
        jax.jit(jax.grad(loss))(X)
    assert made.labels("activations") == ["doubled", "doubled#2", "doubled#3"]
    assert_array_equal(made.read("activations", "doubled#3"), 8 * X)
    assert_array_equal(made.read("gradients", "argument.0"), np.full_like(X, 8))


@pytest.mark.parametrize("compile", [jax.jit, lambda function: function])
def test_remat_repeats_nothing(record, compile):
    with record() as made:
        compile(jax.grad(jax.checkpoint(lambda x: jnp.square(double(x)).sum())))(X)
    assert made.labels("activations") == ["doubled"]


def test_only_the_branches_and_iterations_that_run_are_recorded(record):
    def grow(x):
        x = jax.lax.while_loop(lambda x: x < 4, double, x)
        return jax.lax.cond(x > 100, double, jnp.negative, x)

    with record() as made:
        jax.jit(grow)(1.0)
    assert [entry.read() for entry in made.entries()] == [2, 4]


def test_eval_shape_records_nothing(record):
    with record() as made:
        jax.eval_shape(jax.grad(lambda x: double(x).sum()), X)
        tracediff.log("after", X)
    assert made.labels() == ["after"]


def test_step_works_inside_compiled_code(record):
    def step(x):
        x = double(x)
        tracediff.step()
        return x

    with record() as made:
        compiled = jax.jit(step, donate_argnums=0)
        compiled(compiled(jnp.asarray(X)))
    assert_array_equal(made.read("activations", "doubled", step=1), 4 * X)


def _loss(parameters, x):
    return (x @ parameters["w"]).sum(), {"x": x}


def test_a_gradient_function_imported_under_any_name_is_recorded(record):
    with record() as made:
        (loss, extra), _ = differentiate(_loss, has_aux=True)({"w": X[0]}, X)
    assert made.read("loss", "loss") == loss
    assert_array_equal(extra["x"], X)
    assert_array_equal(made.read("parameters", "w"), X[0])
    assert_array_equal(made.read("gradients", "w"), X.sum(0))
    assert differentiate is jax.value_and_grad


def test_several_differentiated_arguments_are_named_by_position(record):
    with record() as made:
        jax.grad(_loss, (0, 1), True)({"w": X[0]}, X)
    assert made.labels("gradients") == ["0.w", "1"]


def test_jax_s_own_errors_are_unchanged(record):
    with record() as made:
        with pytest.raises(TypeError, match="scalar-output"):
            jax.grad(lambda x: x)(X)
        jax.grad(jnp.sum)(X)
    assert made.labels("gradients") == ["argument.0"]


def test_a_program_on_several_devices_is_recorded(run_script):
    made = run_script(
        """
        import jax, numpy as np, tracediff
        jax.config.update("jax_num_cpu_devices", 2)
        mesh = jax.sharding.Mesh(jax.devices(), "batch")
        x = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("batch")))
        loss = jax.checkpoint(lambda x: tracediff.log("doubled", 2 * x) or (x * x).sum())
        jax.jit(jax.grad(loss))(x)
        jax.pmap(lambda x: tracediff.log("part", x) or x + 1)(np.ones((2, 3)))
        """
    )
    assert made.status == 0, made.stderr
    assert_array_equal(made.read("activations", "doubled"), [0, 2, 4, 6])
    assert made.labels("activations") == ["doubled"]
    assert "inside jax.pmap" in made.notes
