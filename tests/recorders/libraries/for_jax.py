"""What linen, NNX and Equinox share. Their training steps are jitted, as real ones are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.recorders.conformance.library import TrainingLibrary

_SETTINGS = {"SGD": {"momentum": 0.5}, "Adafactor": {"min_dim_size_to_factor": 2}}


class JaxLibrary(TrainingLibrary):
    packages = ("jax", "flax", "equinox", "optax")
    dtypes = (
        *("bool", "uint4", "int4", "uint8", "int8", "uint16", "int16", "uint32", "int32"),
        *("float16", "bfloat16", "float32", "complex64"),
        *("float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"),
    )

    def tensor(self, array):
        return jax.device_put(array)


def transformation(name, clip):
    optimizer = getattr(optax, name.lower())(0.125, **_SETTINGS.get(name, {}))
    return optax.chain(optax.clip_by_global_norm(clip), optimizer) if clip else optimizer


def summed(trees):
    return jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *trees)


def by_name(tree):
    return {
        jax.tree_util.keystr(keys, simple=True, separator="."): np.array(leaf)
        for keys, leaf in jax.tree.leaves_with_path(tree)
        if isinstance(leaf, jnp.ndarray)
    }
