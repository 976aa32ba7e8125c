"""Faults in the linen port of a pretrained encoder, on a padded batch."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.faults.model import Case, Fault, Plant, planted
from benchmarks.faults.subjects import minilm
from benchmarks.ports import encoder
from benchmarks.ports.port import edited

_MASKED = "jnp.where(mask[:, None, None, :], scores, jnp.finfo(scores.dtype).min)"
_BOTH_AXES = "mask[:, None, None, :] & mask[:, None, :, None]"


def cases() -> Iterator[Case]:
    layer = "encoder.layer.2"
    attention = f"{layer}.attention"
    return planted(
        minilm(),
        [
            Fault(
                "gelu-variant",
                in_layer(2, "feed_forward", "approximate=False", "approximate=True"),
                "activations",
                layer,
                ["activation"],
            ),
            Fault(
                "relu-for-gelu",
                in_layer(
                    2,
                    "feed_forward",
                    "nn.gelu(nn.Dense(4 * WIDTH)(x), approximate=False)",
                    "nn.relu(nn.Dense(4 * WIDTH)(x))",
                ),
                "activations",
                layer,
                ["activation"],
                held_out=True,
            ),
            Fault(
                "default-eps",
                in_layer(2, "", "x = nn.LayerNorm(EPS)", "x = nn.LayerNorm()"),
                "activations",
                f"{attention}.output.LayerNorm",
                ["eps"],
            ),
            Fault(
                "padding-not-masked",
                in_layer(2, "attention", _MASKED, "scores"),
                "activations",
                attention,
                ["mask"],
            ),
            Fault(
                "nan-leaks-from-padding",
                in_layer(2, "attention", _MASKED, f"jnp.where({_BOTH_AXES}, scores, -jnp.inf)"),
                "activations",
                attention,
                ["nan"],
            ),
            Fault(
                "softmax-over-queries",
                in_layer(2, "attention", "nn.softmax(scores)", "nn.softmax(scores, axis=-2)"),
                "activations",
                attention,
                ["softmax"],
                held_out=True,
            ),
            Fault(
                "scale-twice",
                in_layer(2, "attention", "** -0.5", "** -1.0"),
                "activations",
                attention,
                ["attention_scale"],
            ),
            Fault(
                "token-types-dropped",
                _model("nn.Embed(2, WIDTH)(", "0 * nn.Embed(2, WIDTH)("),
                "activations",
                "embeddings",
                ["offset", "residual"],
            ),
            Fault("another-token", _another_token, "inputs", "input_ids", ["inputs"]),
        ],
    )


def in_layer(index: int, part: str, old: str, new: str) -> Plant:
    def plant(arguments: dict[str, Any]) -> dict[str, Any]:
        layers: list[Any] = list((arguments["model"] or encoder.Encoder).layers)
        if part:
            layers[index] = partial(
                encoder.Layer, **{part: edited(getattr(encoder.Layer, part), old, new)}
            )
        else:
            layers[index] = edited(encoder.Layer, old, new)
        return arguments | {"model": encoder.Encoder(tuple(layers))}

    return plant


def with_junk_at_padding() -> Any:
    """Harmless: padded queries see nothing either, so only their own values differ."""
    attention = edited(encoder.Attention, "mask[:, None, None, :]", _BOTH_AXES)
    return encoder.Encoder((partial(encoder.Layer, attention=attention),) * encoder.DEPTH)


def _model(old: str, new: str) -> Plant:
    return lambda arguments: arguments | {"model": edited(encoder.Encoder, old, new)()}


def _another_token(arguments: dict[str, Any]) -> dict[str, Any]:
    arguments["inputs"]["input_ids"][0, 3] += 1
    return arguments
