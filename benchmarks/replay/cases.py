"""Faults that only a replay can show or tell apart."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import mlx.core as mx

from benchmarks.faults.encoder_faults import in_layer
from benchmarks.faults.model import ALL, HALF, Case, Fault, planted
from benchmarks.faults.plants import around, together
from benchmarks.faults.running import all_cases
from benchmarks.faults.subjects import decoder, minilm


def hidden_eps() -> Iterator[Case]:
    """Written into the code of a middle layer, where no setting shows it and no value either."""
    plant = around("model.h.3.ln_2", lambda _, m, x: mx.fast.layer_norm(x, m.weight, m.bias, 1e-6))
    fault = Fault("eps-in-code", plant, "activations", "transformer.h.3.ln_2", ["eps"], HALF)
    return planted(decoder("distilgpt2"), [fault])


def three_at_once() -> Iterator[tuple[Case, list[str]]]:
    """Each case, with the three modules that are to blame."""
    known = {case.name.rpartition("/")[0]: case for case in all_cases()}
    for names in (
        ("distilgpt2/default-eps", "distilgpt2/no-mask", "distilgpt2/gelu-variant"),
        ("llama/window-where-none", "llama/gelu-for-silu", "llama/eps-in-code"),
        ("resnet-mlx/edge-padding", "resnet-mlx/batch-norm-eps", "resnet-mlx/sum-for-mean"),
    ):
        faults = [fault for name in names if (fault := known[name].fault)]
        plant = together(*(fault.plant for fault in faults))
        all_three = Fault("three-at-once", plant, "activations", "", [], ALL)
        for case in planted(known[names[0]].subject, [all_three]):
            yield case, [fault.module for fault in faults]
    all_three = Fault("three-at-once", _in_three_layers, "activations", "", [], ALL)
    for case in planted(minilm(), [all_three]):
        yield case, ["encoder.layer.1", "encoder.layer.3.attention", "encoder.layer.5.attention"]


def _in_three_layers(arguments: dict[str, Any]) -> dict[str, Any]:
    plants = (
        in_layer(1, "feed_forward", "approximate=False", "approximate=True"),
        in_layer(3, "attention", "** -0.5", "** -1.0"),
        in_layer(5, "attention", "nn.softmax(scores)", "nn.softmax(scores, axis=-2)"),
    )
    return reduce(lambda changed, plant: plant(changed), plants, arguments)
