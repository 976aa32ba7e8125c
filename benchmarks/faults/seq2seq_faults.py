"""Faults in a port of an encoder and decoder with relative positions."""

from collections.abc import Iterator
from functools import partial

from benchmarks.faults.model import Case, Fault, Subject, planted
from benchmarks.faults.plants import code
from benchmarks.faults.subjects import in_place
from benchmarks.ports import seq2seq

_DTYPES = ("float32", "bfloat16")
_fault = partial(Fault, dtypes=_DTYPES)


def cases() -> Iterator[Case]:
    subject = Subject("seq2seq", "", seq2seq.in_torch, in_place(seq2seq.in_mlx))
    yield from (Case(subject, dtype) for dtype in _DTYPES)
    first, later = (f"encoder.block.{n}.layer.0.SelfAttention" for n in range(2))
    yield from planted(
        subject,
        [
            _fault(
                "scaled-scores",
                code("encoder.blocks.0.own", "scale=1.0", "scale=0.25"),
                "activations",
                first,
                ["attention scale"],
            ),
            _fault(
                "scaled-causal-scores",
                code("decoder.blocks.1.own", "scale=1.0", "scale=0.25"),
                "activations",
                later.replace("encoder", "decoder"),
                ["attention scale"],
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
