"""Makes one trace of whole tensors from each side's ranks, for the aligner to work on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tracediff.align.ranks.distributed import distributed_tensors, in_step
from tracediff.align.ranks.inference import Inference, unsum_what_is_never_reduced
from tracediff.align.ranks.micro_batches import in_order_of_rows
from tracediff.align.ranks.sharded import Sharded, Support
from tracediff.align.ranks.similarity import Similarity
from tracediff.align.ranks.values import unstacked, with_values_of
from tracediff.config.settings import Config
from tracediff.grouping import grouped
from tracediff.progress import progress
from tracediff.text import listed
from tracediff.trace.model import Role, Trace
from tracediff.trace.stages import Stage


def assembled(reference: Trace, candidate: Trace, config: Config) -> tuple[Trace, Trace]:
    traces = unstacked(reference), unstacked(candidate)
    if not any(map(is_sharded, traces)):
        return traces
    similarity = Similarity()
    tensors = in_order_of_rows(
        distributed_tensors(traces[0]), distributed_tensors(traces[1]), similarity
    )
    ref, cand = (
        Sharded(trace, held, [rule for rule in config.placements if rule.side in ("", side)])
        for side, trace, held in zip(("reference", "candidate"), traces, tensors, strict=True)
    )
    with progress("Joining ranks", len(ref.tensors) + len(cand.tensors)) as advance:
        for own, other in ((cand, ref), (ref, cand)):
            inference = Inference(own, other, similarity)
            for each in own.tensors:
                inference.settle(each)
                advance(1)
    return _as_one(ref), _as_one(cand)


def is_sharded(trace: Trace) -> bool:
    return bool(trace.missing_ranks) or any(entry.rank for entry in trace)


def _as_one(side: Sharded) -> Trace:
    trace = side.trace
    if not is_sharded(trace):
        return trace
    unsum_what_is_never_reduced(side)
    calls = in_step(trace.calls.values(), lambda c: (c.step, c.root, c.path, c.occurrence))
    call_ids: dict[int | None, int] = {c.id: n for n, alike in enumerate(calls) for c in alike}
    ids: dict[int | None, int] = {e.id: n for n, t in enumerate(side.tensors) for e in t.entries}
    entries = [
        with_values_of(each.entry, side.readings[each].whole).replace(
            id=number,
            rank=0,
            call=call_ids.get(each.entry.call),
            origin=ids.get(each.entry.origin),
        )
        for number, each in enumerate(side.tensors)
    ]
    runs = (replace(run, rank=0) for run in trace.optimizer_runs)
    ending = trace.ending or next(_steps_not_taken(trace), "")
    return replace(
        trace,
        entries=entries,
        calls={
            number: replace(call, id=number, parent=call_ids.get(call.parent), rank=0)
            for number, (call, *_) in enumerate(calls)
        },
        optimizer_runs=list({repr(run): run for run in runs}.values()),
        notes=[*_summary(side), *trace.notes],
        complete=not ending,
        ending=ending,
    )


def _steps_not_taken(trace: Trace) -> Iterator[str]:
    """One rank may go on alone to evaluate, but not to train."""
    trained = (
        e
        for e in trace
        if e.role is Role.LOSS or (e.stage is Stage.UPDATES and e.role is not Role.NAMED)
    )
    moments = grouped(trained, lambda entry: (entry.step, entry.stage))
    for (step, stage), entries in moments.items():
        if idle := sorted(set(range(trace.ranks)) - {entry.rank for entry in entries}):
            yield f"step {step} has no {stage} on rank {listed(idle)}"


def _summary(side: Sharded) -> Iterator[str]:
    counts: Counter[str] = Counter()
    for reading in side.readings.values():
        whole = reading.whole
        counts["summed" if whole.is_sum else "replicated" if whole.is_plain else "split"] += 1
    inferred = sum(reading.evidence is not Support.GIVEN for reading in side.readings.values())
    if counts:
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in sorted(counts.items()))
        yield f"tensors on {side.trace.ranks} ranks: {kinds}; {inferred:,} placements were inferred"
