import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

pytestmark = pytest.mark.slow


def test_a_function_is_exported_without_the_recording_and_recorded_again_after(record):
    model, x = linen.Dense(3), jnp.ones((2, 4))
    variables = model.init(jax.random.key(0), x)
    forward = jax.jit(lambda x: model.apply(variables, x))
    with record() as made:
        before = forward(x)
        exported = jax.export.export(forward)(x)
        forward(2 * x)
        np.testing.assert_allclose(exported.call(x), before, rtol=1e-6)
    assert "callback" not in exported.mlir_module()
    assert made.trace.complete
    assert len(made.entries("logits")) == 2
    assert "exported" in made.notes
