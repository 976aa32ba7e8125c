"""Pairs the inputs and outputs of two calls that correspond, each with a layout and a mask."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from tracediff.align.calls.windows import Window
from tracediff.align.layouts.arrangements import Shuffle
from tracediff.align.layouts.conventions import Conventions
from tracediff.align.layouts.cuts import Cut, cut_like
from tracediff.align.model import Pair
from tracediff.align.padding import is_mask, kept_positions, second_stream
from tracediff.align.sampling import UNRELATED, Fit, Sampler
from tracediff.align.side import Side
from tracediff.measure.view import View
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

_AGREES = 0.05


@dataclass(frozen=True, eq=False)
class CallPair:
    """Two calls that correspond, and the part of them that is compared."""

    reference: Call
    candidate: Call
    window: Window
    evidence: str
    reference_cuts: Sequence[Cut] = ()
    candidate_cuts: Sequence[Cut] = ()
    """The part of a fused module's output that the other side's module computes."""
    shuffles: Sequence[Shuffle] = ()
    """How the candidate's weights are reordered, and so perhaps its input or output."""
    is_opaque: bool = False
    """Whether the two are compared by their inputs and results alone, caches aside."""

    @property
    def is_root(self) -> bool:
        return self.reference.parent is None and self.candidate.parent is None


@dataclass(frozen=True, eq=False)
class Draft:
    """A pair of tensors whose layout is still to be chosen. With no fits, the shapes differ."""

    calls: CallPair
    reference: View
    candidate: View
    fits: Sequence[Fit]

    @property
    def distance(self) -> float:
        return min((fit.distance for fit in self.fits), default=math.inf)

    @property
    def is_model_input(self) -> bool:
        return self.calls.is_root and self.reference.entry.role is Role.INPUT


class TensorPairer:
    """Finds which inputs or outputs of two calls correspond, and the layouts that fit them."""

    def __init__(self, reference: Side, candidate: Side, sampler: Sampler) -> None:
        self._sides = reference, candidate
        self._traces = reference.trace, candidate.trace
        self._sampler = sampler

    def main_distance(self, calls: CallPair, role: Role) -> float | None:
        """How far apart the main inputs or outputs are. None if a side has none."""
        ref, cand = self._main(calls, role)
        return self._draft(calls, ref, cand).distance if ref and cand else None

    def drafts(self, calls: CallPair, role: Role) -> Iterator[Draft]:
        ref = list(self._sides[0].tensors(calls.reference, role))
        cand = list(self._sides[1].tensors(calls.candidate, role))
        if calls.is_opaque:
            ref, cand = ([e for e in side if not e.cached] for side in (ref, cand))
        main = self._main(calls, role)
        is_root = calls.is_root
        results = [
            [e for e in side if e.stage is Stage.LOGITS and not e.optional] for side in (ref, cand)
        ]
        is_same_count = len(results[0]) == len(results[1])
        places = {e: n for side in results for n, e in enumerate(side) if is_same_count}
        known: dict[tuple[Entry, Entry], Draft] = {}

        def draft(a: Entry, b: Entry) -> Draft:
            if (a, b) not in known:
                known[a, b] = self._draft(calls, a, b)
            return known[a, b]

        def fit(a: Entry, b: Entry) -> bool:
            if not (draft(a, b).fits and (is_root or _same_kind(a, b))):
                return False
            if may_be_junk(self._traces, a, b) and draft(a, b).distance > _AGREES:
                return False  # Nothing but its values shows that it is an input.
            # Ports encode masks in many ways. One that is wrong shows in what the call returns.
            return is_root or not (is_mask(a) or is_mask(b)) or not draft(a, b).distance

        def same_name(a: Entry, b: Entry) -> bool:
            return a.slot == b.slot and not a.slot.isdigit() and fit(a, b)

        def agree(a: Entry, b: Entry) -> bool:
            return a.cached == b.cached and fit(a, b) and draft(a, b).distance <= _AGREES

        def both_main(a: Entry, b: Entry) -> bool:
            return (a, b) == main and fit(a, b)

        def related(a: Entry, b: Entry) -> bool:
            if a.cached or b.cached or not (fit(a, b) and _same_kind(a, b)):
                return False
            if a is main[0] or role is Role.OUTPUT or a.slot == b.slot:
                return True
            return not dtype_named(a.dtype).is_exact and draft(a, b).distance < UNRELATED

        def same_position(a: Entry, b: Entry) -> bool:
            return (a.slot == b.slot or ref.index(a) == cand.index(b)) and related(a, b)

        def unfitting(a: Entry, b: Entry) -> bool:
            is_same = a.slot == b.slot or places.get(a, -1) == places.get(b)
            is_named = is_root and role is Role.OUTPUT and is_same and not a.cached
            if _is_overwritten(self._traces, a, b) or a.optional != b.optional:
                return False
            return calls.window.is_whole and not draft(a, b).fits and ((a, b) == main or is_named)

        def same_place(a: Entry, b: Entry) -> bool:
            return partners.get(a) is b

        # A caller takes a result by its position or its name, so there values are no evidence.
        partners = _as_unpacked(calls, *results) if is_root else {}
        partners = partners if all(map(fit, partners, partners.values())) else {}
        tests: Sequence[Callable[[Entry, Entry], bool]] = (
            same_place,
            lambda a, b: both_main(a, b) and agree(a, b),
            same_name,
            agree,
            both_main,
            related,
            same_position,
            unfitting,
        )
        for test in tests:
            matches = [(a, b) for a, b in product(ref, cand) if test(a, b)]
            for a, b in matches:
                if sum(a is x or b is y for x, y in matches) == 1:
                    ref.remove(a)
                    cand.remove(b)
                    yield draft(a, b)

    def _main(self, calls: CallPair, role: Role) -> tuple[Entry | None, Entry | None]:
        ref, cand = self._sides
        return ref.main_tensor(calls.reference, role), cand.main_tensor(calls.candidate, role)

    def _draft(self, calls: CallPair, reference: Entry, candidate: Entry) -> Draft:
        is_output = reference.role is Role.OUTPUT
        ref = cut_like(View(reference), calls.reference_cuts if is_output else ())
        cand = cut_like(View(candidate), calls.candidate_cuts if is_output else ())
        drafts = [self._cropped(calls, a, b) for a, b in product(ref, cand)]
        unfitting = Draft(calls, View(reference), View(candidate), ())
        return min(filter(None, drafts), key=lambda draft: draft.distance, default=unfitting)

    def _cropped(self, calls: CallPair, reference: View, candidate: View) -> Draft | None:
        for options in calls.window.options(reference, candidate):
            drafts = [Draft(calls, a, b, self._fits(calls, a, b)) for a, b in options]
            if fitting := [draft for draft in drafts if draft.fits]:
                return min(fitting, key=lambda draft: draft.distance)
        return None

    def _fits(self, calls: CallPair, reference: View, candidate: View) -> list[Fit]:
        real = calls.window.real
        fits = self._sampler.fits(reference, candidate, real)
        if reference.entry.role is Role.OUTPUT and self._share_a_layout(calls):
            return [fit for fit in fits if not fit.order]
        for fit, shuffle in product(list(fits), calls.shuffles):
            for layout in shuffle.layouts(reference.shape):
                view = fit.candidate.then(*layout)
                distance = self._sampler.distance(reference, view, real)
                if distance < fit.distance:
                    shuffled = replace(fit, candidate=view, distance=distance)
                    fits = [shuffled if f is fit else f for f in fits]
        return fits

    def _share_a_layout(self, calls: CallPair) -> bool:
        """Whether two lone kernels take the same shapes, and so must not transpose a result."""
        both = calls.reference, calls.candidate
        if not (calls.is_root and all(call.is_kernel for call in both)):
            return False
        ref, cand = (
            {e.shape for e in side.tensors(call, Role.INPUT) if not side.trace.is_overwritten(e)}
            for side, call in zip(self._sides, both, strict=True)
        )
        return ref == cand


def may_be_junk(traces: Sequence[Trace], *entries: Entry) -> bool:
    """Whether two inputs may be mere buffers: a kernel overwrites one, and no call made both."""
    return _is_overwritten(traces, *entries) and any(entry.origin is None for entry in entries)


def _is_overwritten(traces: Sequence[Trace], *entries: Entry) -> bool:
    return any(map(Trace.is_overwritten, traces, entries))


def _as_unpacked(
    calls: CallPair, ref: Sequence[Entry], cand: Sequence[Entry]
) -> dict[Entry, Entry]:
    """Maps the reference's outputs to the candidate's as a caller would unpack them.

    That is by name if all names match, or by position if one side is an exported graph and none do.
    Otherwise it is empty.
    """
    named = {entry.slot: entry for entry in cand}
    shared = [entry for entry in ref if entry.slot in named]
    if len(shared) == len(ref) == len(cand):
        return {entry: named[entry.slot] for entry in ref}
    is_exported = calls.reference.is_graph != calls.candidate.is_graph
    is_in_order = is_exported and not shared and len(ref) == len(cand)
    return dict(zip(ref, cand, strict=True)) if is_in_order else {}


def _same_kind(a: Entry, b: Entry) -> bool:
    return dtype_named(a.dtype).is_exact == dtype_named(b.dtype).is_exact


def laid_out(drafts: Sequence[Draft], reference: Trace) -> dict[Pair, float]:
    """Each draft as a pair with its layout and mask, and the distance of its samples there."""
    conventions = Conventions()
    for draft in sorted(drafts, key=lambda draft: draft.reference.entry.id):
        conventions.observe(draft.fits, trusted=draft.is_model_input)
    is_padded = any(draft.calls.window.real is not None for draft in drafts)
    unpadded = second_stream(reference) if is_padded else set()
    distances = {}
    for draft in drafts:
        fit, window = conventions.choose(draft.fits) if draft.fits else None, draft.calls.window
        real = None if draft.reference.entry in unpadded else window.real
        keep = kept_positions(
            draft.reference, real, is_packed=window.is_packed and draft.is_model_input
        )
        candidate = fit.candidate if fit else draft.candidate
        pair = Pair(draft.reference, candidate, draft.calls.evidence, keep)
        distances[pair] = fit.distance if fit else math.inf
    return distances
