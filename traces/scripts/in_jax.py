"""The same classifier and training, in Flax linen with a jitted optax step."""

import jax
import optax
import problem
from flax import linen as nn


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(problem.WIDTH)(x))
        return nn.Dense(problem.CLASSES)(nn.LayerNorm(1e-5)(hidden))


def loss_fn(params, x, labels):
    logits = Classifier().apply({"params": params}, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


@jax.jit
def train_step(params, opt_state, x, labels):
    updates, opt_state = optimizer.update(jax.grad(loss_fn)(params, x, labels), opt_state, params)
    return optax.apply_updates(params, updates), opt_state


saved = jax.tree.map(jax.numpy.asarray, problem.WEIGHTS)
params = {
    "Dense_0": {"kernel": saved["up.weight"].T, "bias": saved["up.bias"]},
    "LayerNorm_0": {"scale": saved["norm.weight"], "bias": saved["norm.bias"]},
    "Dense_1": {"kernel": saved["head.weight"].T, "bias": saved["head.bias"]},
}
optimizer = optax.adamw(problem.LEARNING_RATE, weight_decay=problem.WEIGHT_DECAY)
opt_state = optimizer.init(params)

for x, labels in problem.BATCHES:
    params, opt_state = train_step(params, opt_state, x, labels)
