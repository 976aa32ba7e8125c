"""Faults in a port of an encoder and decoder with relative positions."""

from collections.abc import Iterator
from functools import partial

from benchmarks.faults.model import Case, Fault, Plant, Subject, planted
from benchmarks.faults.plants import code, value
from benchmarks.faults.subjects import in_place
from benchmarks.ports import seq2seq

_DTYPES = ("float32", "bfloat16")
_fault = partial(Fault, dtypes=_DTYPES)


def cases() -> Iterator[Case]:
    subject = Subject("seq2seq", "", seq2seq.in_torch, in_place(seq2seq.in_mlx))
    yield from (Case(subject, dtype) for dtype in _DTYPES)
    yield from planted(subject, _held_out())
    first, later = (f"encoder.block.{n}.layer.0.SelfAttention" for n in range(2))
    yield from planted(
        subject,
        [
            _fault(
                "scaled-scores",
                code("encoder.blocks.0.own", "scale=1.0", "scale=0.25"),
                "activations",
                first,
                ["attention_scale"],
            ),
            _fault(
                "scaled-causal-scores",
                code("decoder.blocks.1.own", "scale=1.0", "scale=0.25"),
                "activations",
                later.replace("encoder", "decoder"),
                ["attention_scale"],
            ),
            _fault(
                "bias-in-first-layer-only",
                code(
                    "encoder", "memory, padding)\n", "memory, padding)\n            bias = mask\n"
                ),
                "activations",
                later,
                ["position"],
            ),
            _fault(
                "no-cross-attention-mask",
                code("decoder.blocks.0", "memory, padding)", "memory, None)"),
                "activations",
                "decoder.block.0.layer.1.EncDecAttention",
                ["mask"],
            ),
            _fault(
                "buckets-mirrored",
                code("encoder.positions", "lead > 0", "lead < 0"),
                "activations",
                first,
                ["position", "transpose"],
            ),
            _fault(
                "head-not-rescaled",
                code("", " * _WIDTH**-0.5", ""),
                "logits",
                "T5ForConditionalGeneration",
                ["factor"],
            ),
        ],
    )


def _held_out() -> list[Fault]:
    def fault(name: str, plant: Plant, module: str, *causes: str) -> Fault:
        return _fault(name, plant, "activations", module, causes, held_out=True)

    own, block = "block.0.layer.0.SelfAttention", "encoder.blocks.1"
    swapped = "self.wk(memory), self.wv(memory)", "self.wv(memory), self.wk(memory)"
    return [
        fault(
            "decoder-sees-ahead", code("", "causal, m", "causal * 0, m"), f"decoder.{own}", "mask"
        ),
        fault(
            "encoder-unmasked", code("", "e), padding", "e), padding * 0"), f"encoder.{own}", "mask"
        ),
        fault("gelu-for-relu", code(block, "nn.relu", "nn.gelu"), "encoder.block.1", "activation"),
        fault(
            "default-eps",
            value("encoder.norm.eps", lambda _: 1e-5),
            "encoder.final_layer_norm",
            "eps",
        ),
        fault(
            "keys-for-values", code("decoder.blocks.1.cross", *swapped), "decoder.block.1.layer.1"
        ),
        fault(
            "residual-dropped",
            code(block, "x + self.down", "self.down"),
            "encoder.block.1",
            "residual",
        ),
        fault(
            "residual-halved",
            code(block, "x + self.own", "x + 0.5 * self.own"),
            "encoder.block.1",
            "residual",
            "factor",
        ),
        fault(
            "output-doubled",
            code("encoder", "self.norm(x)", "2 * self.norm(x)"),
            "encoder",
            "factor",
        ),
    ]
