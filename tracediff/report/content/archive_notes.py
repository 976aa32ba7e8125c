"""Says what an archive kept in place of full tensors."""

from collections.abc import Iterable, Iterator

from tracediff.align.model import Pair
from tracediff.grouping import grouped
from tracediff.judge.model import Judgement
from tracediff.judge.quantized.formats import is_quantized
from tracediff.text import counted, listed
from tracediff.trace.sketch import sketch_of

_NEEDS = "only full tensors could compare"


def notes_on_archives(judgement: Judgement) -> Iterator[str]:
    alignment = judgement.alignment
    sides = {"reference": alignment.reference, "candidate": alignment.candidate}
    sketches = [side for side, trace in sides.items() if any(map(sketch_of, trace))]
    estimated = [ruling for ruling in judgement.rulings if ruling.pair.is_sampled]
    if sketches and estimated:
        subject = (
            f"the {sketches[0]} holds sketches" if len(sketches) == 1 else "both hold sketches"
        )
        pairs = counted(len(judgement.rulings), "pair")
        yield f"{subject}, so the errors are estimates in {len(estimated):,} of {pairs}"
    for reason, unmeasured in grouped(judgement.unmeasured, judgement.unmeasured.get).items():
        yield f"{_NEEDS} {_named(unmeasured)}: {reason}"
    if masked := [ruling.pair for ruling in estimated if ruling.measurement.masked]:
        yield f"{_NEEDS} the masked positions of {_named(masked)}"
    quantized = [r.pair for r in estimated if is_quantized(r.pair) and r.measurement.error_size]
    if quantized:
        yield f"{_NEEDS} the codes and scales of {_named(quantized)}"


def _named(pairs: Iterable[Pair]) -> str:
    return listed(dict.fromkeys(pair.reference.entry.name for pair in pairs))
