"""The JAX recorder, for Flax linen, Flax NNX, Equinox and optax."""

from tracediff.recorder import Recorder, install_command

RECORDER = Recorder(
    hooks={
        "jax": "tracediff_jax.hooks:install",
        "flax.linen": "tracediff_jax.linen_modules:install",
        "flax.nnx": "tracediff_jax.nnx_modules:install",
        "equinox": "tracediff_jax.equinox_modules:install",
        "optax": "tracediff_jax.optimizers:install",
    },
    arrays={"jax": "tracediff_jax.arrays:JaxArrays"},
    checks="tracediff_jax.checkup:checks",
    how_to_install=install_command("jax"),
)
