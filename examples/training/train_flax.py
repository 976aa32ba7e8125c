"""The same transformer and training, in Flax linen with a jitted optax step."""

import jax
import optax
import task
from flax import linen as nn


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        x = x + nn.MultiHeadDotProductAttention(task.HEADS)(nn.LayerNorm(1e-5)(x), mask=mask)
        hidden = nn.Dense(4 * task.WIDTH)(nn.LayerNorm(1e-5)(x))
        return x + nn.Dense(task.WIDTH)(nn.gelu(hidden, approximate=False))


class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        positions = self.param("pos_embedding", nn.initializers.zeros, (1, task.LENGTH, task.WIDTH))
        x = nn.Embed(task.VOCABULARY, task.WIDTH)(tokens) + positions
        for _ in range(task.DEPTH):
            x = Block()(x, nn.make_causal_mask(tokens))
        return nn.Dense(task.VOCABULARY)(nn.LayerNorm(1e-5)(x))


def converted(weights):
    heads = (task.HEADS, task.WIDTH // task.HEADS)

    def dense(saved, given=(-1,), made=None):
        weight, bias = saved
        made = made or bias.shape
        return {"kernel": weight.T.reshape(*given, *made), "bias": bias.reshape(made)}

    def norm(saved):
        return {"scale": saved[0], "bias": saved[1]}

    def block(saved):
        attention = {part: dense(saved[part], made=heads) for part in ("query", "key", "value")}
        return {
            "MultiHeadDotProductAttention_0": attention | {"out": dense(saved["out"], given=heads)},
            "LayerNorm_0": norm(saved["norm1"]),
            "LayerNorm_1": norm(saved["norm2"]),
            "Dense_0": dense(saved["up"]),
            "Dense_1": dense(saved["down"]),
        }

    return {
        "Embed_0": {"embedding": weights["tokens"]},
        "pos_embedding": weights["positions"][None],
        **{f"Block_{n}": block(saved) for n, saved in enumerate(weights["blocks"])},
        "LayerNorm_0": norm(weights["norm"]),
        "Dense_0": dense(weights["head"]),
    }


def loss_fn(params, tokens, targets):
    logits = Decoder().apply({"params": params}, tokens)
    return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()


@jax.jit
def train_step(params, opt_state, tokens, targets):
    loss, grads = jax.value_and_grad(loss_fn)(params, tokens, targets)
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, loss


params = jax.tree.map(jax.numpy.asarray, converted(task.first_weights()))
optimizer = optax.adamw(task.LEARNING_RATE, weight_decay=task.WEIGHT_DECAY)
opt_state = optimizer.init(params)

for tokens, targets in task.batches():
    params, opt_state, loss = train_step(params, opt_state, tokens, targets)
    print(f"loss {loss:.5f}")
