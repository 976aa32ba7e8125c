"""Causes that show in which positions, batch rows or image cells differ."""

import re

import numpy as np

from tracediff.explain.axes import Axis
from tracediff.explain.context import Cause, FaultContext
from tracediff.explain.detectors.operations import other_operations
from tracediff.explain.location import border_width, differing
from tracediff.trace.model import Role, Trace
from tracediff.trace.operation_names import CALL
from tracediff.trace.operations import Graph
from tracediff.trace.stages import COMPUTED

_OF_ATTENTION = re.compile(f"attention|attn|soft_?max|rope|rotary|^(sin|cos|polar|{CALL})$", re.I)


def unwritten_rows(context: FaultContext) -> Cause | None:
    ref, cand = context.values
    if not ref.any() or cand.all():
        return None
    if not cand.any():
        return Cause("unwritten", "the candidate's result is never written", "it is all zeros")
    zeroed = (cand == 0) & (ref != 0)
    for number, axis in enumerate(context.axes):
        whole = ~np.moveaxis(cand, number, 0).reshape(cand.shape[number], -1).any(axis=1)
        blank = np.expand_dims(whole, [n for n in range(cand.ndim) if n != number])
        if (zeroed & blank).any() and context.is_explained_by(ref * ~blank):
            evidence = f"{whole.sum()} of {whole.size} along the {axis}s are zeros; the rest agree"
            return Cause("unwritten", "part of the result is never written", evidence)
    return None


def borders(context: FaultContext) -> Cause | None:
    if context.entry.stage not in COMPUTED or not border_width(context):
        return None
    return Cause("padding", "padding: how the image's border is handled", "the interior agrees")


def cached_decoding(context: FaultContext) -> Cause | None:
    cand, candidate = context.ruling.pair.candidate.entry, context.judgement.alignment.candidate
    calls = list(candidate.lineage(cand.call))
    if not calls or not any(e.cached for e in candidate.tensors_of(calls[-1], Role.INPUT)):
        return None
    earlier = (r for r in context.judgement.rulings if r.pair.candidate.entry.name == cand.name)
    if not any(r.status.agrees and r.pair.candidate.entry.id < cand.id for r in earlier):
        return None
    text = "cached decoding: the position offset, the mask, or what the cache keeps"
    return Cause("cache", text, "this tensor agreed until the model was given a filled cache")


def mask_or_position(context: FaultContext) -> Cause | None:
    if context.entry.stage not in COMPUTED:
        return None
    keep, rows = context.ruling.pair.keep, differing(context, Axis.BATCH)
    if keep is not None and rows is not None and context.axes[0] is Axis.BATCH:
        # Of a huge pair, only the first rows were read.
        real = np.broadcast_to(keep, context.ruling.pair.reference.shape)[: len(rows)]
        padded = ~real.reshape(len(rows), -1).all(1)
        if not rows.all() and not (rows & ~padded).any():
            evidence = "only the batch rows that have padding differ"
            return Cause("mask", "the padding mask: padding reaches real positions", evidence)
    bad = differing(context, Axis.POSITION)
    if bad is None or bad.all() or bad.size < 3:
        return None
    first = int(bad.argmax())
    if not bad[-1] and bad[:-1].mean() > 0.7:
        evidence = "only the last position, which may see every other, agrees"
        return Cause("mask", "the causal mask: positions see the wrong neighbours", evidence)
    if first and _is_rotary(context):
        evidence = f"the rotation's inputs agree, and its results differ from position {first} on"
        return Cause("position", "position handling (RoPE pairing, base or precision)", evidence)
    if first == 0 or bad[first:].mean() < 0.7 or not _may_come_of_attention(context):
        return None
    if first == 1 or _grows_gradually(context, first):
        evidence = "position 0, which is not rotated and sees only itself, agrees"
        text = "position handling (RoPE or a bias), or else the mask or scale of attention"
        return other_operations(context) or Cause("position", text, evidence)
    evidence = f"the first {first} positions agree, and the error begins abruptly"
    return Cause(
        "mask", f"a mask or sliding window that takes effect at position {first}", evidence
    )


def _may_come_of_attention(context: FaultContext) -> bool:
    """Whether the reference has attended or rotated on its way to the tensor, or may have."""
    graph = Graph(context.judgement.alignment.reference)
    maker = graph.maker(context.entry)
    return maker is None or any(_OF_ATTENTION.search(x.name) for x in graph.behind(maker, ()))


def _is_rotary(context: FaultContext) -> bool:
    alignment, entries = context.judgement.alignment, context.ruling.pair.entries
    lineages = map(
        Trace.lineage, (alignment.reference, alignment.candidate), (e.call for e in entries)
    )
    types = [call.type.lower() for calls in lineages for call in list(calls)[:1]]
    return context.entry.role is Role.OUTPUT and any("rope" in t or "rotary" in t for t in types)


def _grows_gradually(context: FaultContext, first: int) -> bool:
    """A wrong angle is there from position 1, and may only later rise above the allowance."""
    axis = context.axes.index(Axis.POSITION)
    ref, cand = (
        np.moveaxis(side, axis, 0).reshape(side.shape[axis], -1) for side in context.values
    )
    errors = np.linalg.norm(cand - ref, axis=1) / (np.linalg.norm(ref, axis=1) + 1e-300)
    return bool(errors[first] < 3 * errors[1:first].max())
