"""Faults in the loss, the backward pass and the optimizer."""

from collections.abc import Iterator

from benchmarks.faults.model import FLOAT32, Case, Fault, planted
from benchmarks.faults.plants import code, text, value
from benchmarks.faults.subjects import checkpointed_dropout, resnet_training, script

_NO_FLOAT16 = ("float32", "bfloat16")
"""Adam's eps is zero in float16, so only PyTorch's autocast trains in it."""
_ANY = "*"
"""Every parameter is affected alike."""

_ROW_0_BACKWARD = """
@mx.custom_function
def shortcut(x):
    return x

@shortcut.vjp
def _(x, gradient, output):
    return mx.broadcast_to(gradient[:1], gradient.shape)

class Layer("""
_LOST_IN_MLX = """kept = model.layers[1].linear1.weight
    optimizer.update(model, grads)
    model.layers[1].linear1.weight = kept"""
_MEAN_OF_MEANS = """losses = nn.losses.cross_entropy(model(inputs), targets)
    return (losses[:1].mean() + losses[1:].mean()) / 2"""
_MLX_LOSS = 'return nn.losses.cross_entropy(model(inputs), targets, reduction="mean")'


def cases() -> Iterator[Case]:
    redraws = text("use_reentrant=False", "use_reentrant=False, preserve_rng_state=False")
    fault = Fault("recompute-draws-anew", redraws, "gradients", "blocks.1.*", [], FLOAT32)
    yield from planted(checkpointed_dropout(), [fault])
    yield from planted(
        script("mlx"),
        [
            Fault(
                "no-bias-correction",
                text("bias_correction=True", "bias_correction=False"),
                "updates",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
            ),
            Fault(
                "summed-loss",
                text('reduction="mean"', 'reduction="sum"'),
                "loss",
                "loss",
                ["reduction"],
                _NO_FLOAT16,
            ),
            Fault(
                "mean-of-means", text(_MLX_LOSS, _MEAN_OF_MEANS), "loss", "loss", [], _NO_FLOAT16
            ),
            Fault(
                "stopped-gradient",
                text("self.linear1(self.ln2(x))", "self.linear1(mx.stop_gradient(self.ln2(x)))"),
                "gradients",
                "blocks.1.norm2.*",
                ["stopped_gradient"],
                _NO_FLOAT16,
            ),
            Fault(
                "backward-of-row-0",
                text(
                    "\nclass Layer(",
                    _ROW_0_BACKWARD,
                    "self.linear1(self.ln2(x))",
                    "self.linear1(shortcut(self.ln2(x)))",
                ),
                "gradients",
                "blocks.1.norm2.*",
                [],
                _NO_FLOAT16,
                held_out=True,
            ),
            Fault(
                "update-lost",
                text("optimizer.update(model, grads)", _LOST_IN_MLX),
                "updates",
                "blocks.1.mlp.0.weight",
                ["lost_update"],
                _NO_FLOAT16,
            ),
            Fault(
                "beta2",
                text("bias_correction=True", "bias_correction=True, betas=[0.9, 0.99]"),
                "optimizer",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
            ),
            Fault(
                "adam-eps",
                text("bias_correction=True", "bias_correction=True, eps=1e-4"),
                "updates",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
                held_out=True,
            ),
        ],
    )
    yield from planted(
        script("flax"),
        [
            Fault(
                "default-weight-decay",
                text(", weight_decay=task.WEIGHT_DECAY", ""),
                "updates",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
            ),
            Fault(
                "default-eps",
                text(
                    "Dense(task.VOCABULARY)(nn.LayerNorm(1e-5)",
                    "Dense(task.VOCABULARY)(nn.LayerNorm()",
                ),
                "activations",
                "norm",
                ["eps"],
                _NO_FLOAT16,
            ),
            Fault(
                "clipping-on-one-side",
                text(
                    "optimizer = optax.adamw(",
                    "optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(",
                    "WEIGHT_DECAY)\n",
                    "WEIGHT_DECAY))\n",
                ),
                "optimizer",
                _ANY,
                ["factor", "optimizer"],
                _NO_FLOAT16,
            ),
            Fault(
                "state-not-kept",
                text("params, opt_state, loss = train", "params, _, loss = train"),
                "optimizer",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
            ),
        ],
    )
    yield from planted(
        script("torch"),
        [
            Fault(
                "gradients-not-zeroed",
                text("optimizer.zero_grad()", "pass"),
                "gradients",
                _ANY,
                ["accumulation"],
            ),
            Fault(
                "frozen-embedding",
                text("optimizer = ", "model.embed.requires_grad_(False)\noptimizer = "),
                "gradients",
                "embed.weight",
                ["stopped_gradient"],
            ),
            Fault(
                "label-smoothing",
                text(".flatten())\n", ".flatten(), label_smoothing=0.1)\n"),
                "loss",
                "loss",
                ["argument"],
                held_out=True,
            ),
            Fault(
                "learning-rate",
                text("task.LEARNING_RATE,", "1.5 * task.LEARNING_RATE,"),
                "updates",
                _ANY,
                ["optimizer"],
            ),
            Fault(
                "coupled-decay",
                text("optim.AdamW", "optim.Adam"),
                "optimizer",
                _ANY,
                ["optimizer"],
                held_out=True,
            ),
        ],
    )
    variance = "resnet.encoder.stages.2.layers.0.layer.1.normalization.running_var"
    yield from planted(
        resnet_training(),
        [
            Fault(
                "biased-running-variance",
                code("blocks.4.bn2", "ddof=1", "ddof=0"),
                "updates",
                variance,
                ["statistic"],
                _NO_FLOAT16,
            ),
            Fault(
                "batch-norm-momentum",
                value("blocks.4.bn2.momentum", lambda _: 0.01),
                "updates",
                variance.replace("var", "*"),
                ["statistic"],
                _NO_FLOAT16,
            ),
            Fault(
                "nesterov",
                value("optimizer.nesterov", lambda _: True),
                "updates",
                _ANY,
                ["optimizer"],
                _NO_FLOAT16,
                held_out=True,
            ),
        ],
    )
