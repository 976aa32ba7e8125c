"""The precision that a pair was computed in, which can be coarser than its own type says.

A precision is given as `eps`, the spacing of numbers near 1.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Set
from itertools import islice, permutations

import numpy as np

from tracediff.align.model import SIDES, Alignment, Pair, weight_key
from tracediff.align.sampling import sample_positions
from tracediff.align.side import module_key, owner_key
from tracediff.judge import tuning
from tracediff.judge.model import PrecisionDrop
from tracediff.measure.values import some_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import PRODUCTS, Call, Entry, Role, Trace
from tracediff.trace.quantized.formats import quantized_bits
from tracediff.trace.stages import COMPUTED, FORWARD, Stage

FLOAT32_EPS = dtype_named("float32").eps
BFLOAT16_EPS = dtype_named("bfloat16").eps
_HALF_TYPES = ("bfloat16", "float16")
_COMPUTED_OR_BACKWARD = (*COMPUTED, Stage.GRADIENTS)


def stored_eps(pair: Pair) -> float:
    """The precision of the coarser of the two types that a pair is stored in."""
    return max(pair.reference.dtype.eps, pair.candidate.dtype.eps)


def underflow(pair: Pair) -> float:
    """The rounding step near zero, where it no longer shrinks with the value."""
    return max(pair.reference.dtype.smallest, pair.candidate.dtype.smallest)


def is_low(eps: float) -> bool:
    """Whether a precision is coarser than float32's."""
    return eps > FLOAT32_EPS


def coarsest_type(trace: Trace) -> str:
    """The name of the coarsest dtype that a program's calls computed or multiplied in.

    It is never finer than float32. For an upcast replay, the dtypes of stored tensors are ignored.
    """
    names = {"float32"}
    for call in trace.calls.values():
        names |= {_precision_of(call, trace), call.products}
    if not is_upcast(trace):
        names |= {e.dtype for e in trace if e.call is not None and e.stage in FORWARD}
    return max(sorted(names), key=lambda name: dtype_named(name).eps)


def coarsest_eps(trace: Trace) -> float:
    return dtype_named(coarsest_type(trace)).eps


def is_upcast(trace: Trace) -> bool:
    """Whether a trace is of a replay that ran in float32."""
    mode = trace.environment.get("replay")
    return isinstance(mode, dict) and bool(mode.get("upcast"))


class Precisions:
    """The precision of each pair, from its types and from what its calls rounded to."""

    def __init__(self, alignment: Alignment, left_in_half: Mapping[Entry, float]) -> None:
        self._traces = alignment.traces
        partners = {a: b for pair in alignment.pairs for a, b in permutations(pair.entries)}
        self._of_calls = [_eps_of_calls(trace, partners.keys()) for trace in self._traces]
        # What is made in no call, such as a gradient, may round wherever the calls were free to.
        self._outside_calls = max(map(_eps_of_products, self._traces))
        self._left_in_half = left_in_half
        losses = (eps for entry, eps in self._left_in_half.items() if entry.role is Role.LOSS)
        self._outside_calls = max([self._outside_calls, *losses])
        self._narrower = [_narrower_type(trace, partners) for trace in self._traces]
        self._known: dict[Hashable, float] = {}
        self.coarsest_call = max((e for own in self._of_calls for e in own.values()), default=0.0)
        """The precision that a backward pass may have, since it goes through every call."""

    def of(self, pair: Pair) -> float:
        """The coarsest precision that went into making a pair."""
        key = _maker_key(pair.reference.entry), _maker_key(pair.candidate.entry)
        if key not in self._known:
            self._known[key] = self._of(pair)
        return max(self._known[key], self._in_spite_of_upcast(pair))

    def of_values(self, pair: Pair) -> float:
        """The precision that a pair's values have, even if they were widened to be saved."""
        if any(entry.packing or quantized_bits(entry.dtype) for entry in pair.entries):
            return stored_eps(pair)  # What was quantised is held to its format's own error.
        sides = zip(self._narrower, pair.entries, strict=True)
        hidden = [dtype_named(name).eps for name, entry in sides if name and _is_logged(entry)]
        return max([stored_eps(pair), *hidden])

    def drops(self, pairs: Iterable[Pair]) -> list[PrecisionDrop]:
        """For each side, the first place where it alone has a lower precision."""
        found = {n: PrecisionDrop(SIDES[n], name) for n, name in enumerate(self._narrower) if name}
        for pair in pairs:
            ref, cand = pair.entries
            if ref.dtype == cand.dtype and ref.call is cand.call is None:
                continue
            if ref.stage in COMPUTED and not any(view.dtype.is_exact for view in pair.views):
                names = [self._type_of(side, entry) for side, entry in enumerate(pair.entries)]
                eps = [dtype_named(name).eps for name in names]
                if is_low(max(eps)) and eps[0] != eps[1]:
                    n = eps.index(max(eps))
                    drop = PrecisionDrop(SIDES[n], names[n], pair.entries[n], names[1 - n])
                    found.setdefault(n, drop)
        return list(found.values())

    def _in_spite_of_upcast(self, pair: Pair) -> float:
        if not self._left_in_half:
            return 0.0
        return max(self._left_in_half.get(entry, 0.0) for entry in pair.entries)

    def _type_of(self, side: int, entry: Entry) -> str:
        trace = self._traces[side]
        calls = _makers(trace, entry) if entry.role is Role.OUTPUT else ()
        names = [entry.dtype, *(_precision_of(call, trace) for call in calls)]
        return max(names, key=lambda name: dtype_named(name).eps)

    def _of(self, pair: Pair) -> float:
        sides = zip(self._traces, self._of_calls, pair.entries, strict=True)
        calls = (
            known.get(call.id, 0.0)
            for trace, known, entry in sides
            for call in _makers(trace, entry)
        )
        is_of_call = all(entry.role in (Role.INPUT, Role.OUTPUT) for entry in pair.entries)
        return max(self.of_values(pair), 0.0 if is_of_call else self._outside_calls, *calls)


def _maker_key(entry: Entry) -> Hashable:
    """All that a tensor's precision depends on."""
    return entry.dtype, entry.call, entry.role, entry.stage, entry.packing is None


def _precision_of(call: Call, trace: Trace) -> str:
    """The type that a call says it rounds to. An upcast takes all but a device's tfloat32 away."""
    return "" if is_upcast(trace) and call.precision != "tfloat32" else call.precision


def _makers(trace: Trace, entry: Entry) -> Iterator[Call]:
    """The calls whose code made a tensor: its own and, for an input, the caller too."""
    return islice(trace.lineage(entry.call), 2 if entry.role is Role.INPUT else 1)


def _eps_of_calls(trace: Trace, paired: Set[Entry]) -> dict[int, float]:
    """The eps that each call rounds to, by the call's id.

    A kernel, or a call whose output is not compared, also passes its eps up to its caller.
    """
    eps = {c.id: dtype_named(_precision_of(c, trace)).eps for c in trace.calls.values()}
    eps |= {
        call.id: max(eps[call.id], dtype_named(call.products).eps) for call in _multiplying(trace)
    }
    for call in reversed(list(trace.calls.values())):
        is_unseen = paired.isdisjoint(trace.tensors_of(call, Role.OUTPUT))
        if (call.is_kernel or is_unseen) and call.parent is not None:
            eps[call.parent] = max(eps[call.parent], eps[call.id])
    return eps


def _eps_of_products(trace: Trace) -> float:
    names = {call.products for call in trace.calls.values()}
    names |= {call.precision for call in trace.calls.values()} & {"tfloat32"}
    return max(dtype_named(name).eps for name in (*names, str(trace.environment.get(PRODUCTS))))


def _multiplying(trace: Trace) -> Iterator[Call]:
    """The calls that may do a matrix product at their `products` precision.

    Calls that look like activations or norms are left out: leaves with no matrix, whose one input
    and one output have the same shape.
    """
    parents = {call.parent for call in trace.calls.values()}
    matrices = (e for e in trace if e.stage is Stage.PARAMETERS and len(e.shape) > 1)
    owners = {owner_key(weight_key(entry)) for entry in matrices}
    for call in (call for call in trace.calls.values() if call.products):
        given, results = (trace.tensors_of(call, role) for role in (Role.INPUT, Role.OUTPUT))
        is_one_to_one = len(given) == len(results) == 1 and given[0].shape == results[0].shape
        has_more = call.id in parents or call.is_kernel or module_key(call) in owners
        if has_more or not (is_one_to_one and owners):
            yield call


def _is_logged(entry: Entry) -> bool:
    """Whether a tensor was computed, and named by hand. A float32 run may be given narrow ones."""
    return entry.role is Role.NAMED and entry.stage in _COMPUTED_OR_BACKWARD


def _narrower_type(trace: Trace, partners: Mapping[Entry, Entry]) -> str | None:
    """The half-precision type of most of a trace's logged tensors, which NumPy had to widen."""
    wide = [e for e in trace if _is_logged(e) and e.dtype in ("float32", "float64")]
    spread = wide[:: len(wide) // tuning.MOST_TENSORS_FOR_TYPE + 1]
    telling = (entry for entry in spread if not _is_narrow_by_nature(partners.get(entry)))
    votes = Counter(filter(None, map(type_shown, telling)))
    return next((name for name in _HALF_TYPES if 2 * votes[name] > votes.total()), None)


def _is_narrow_by_nature(entry: Entry | None) -> bool:
    """Whether a float32 call gave half-precision values, as an embedding from such a file does."""
    if entry is None or entry.role not in (Role.INPUT, Role.OUTPUT):
        return False
    return entry.dtype == "float32" and type_shown(entry) in _HALF_TYPES


def type_shown(entry: Entry) -> str | None:
    """The narrowest type that holds a tensor. None if its values are too few or round to tell."""
    if entry.absent or not entry.size:
        return None
    [sample] = some_values(sample_positions(entry.size), View(entry))
    sizes = np.unique(np.abs(sample[np.isfinite(sample) & (sample != 0)]).astype(np.float64))
    if sizes.size < tuning.LEAST_FOR_PATTERN or not (sizes % 1).any():
        return None
    for name in _HALF_TYPES:
        digits = np.frexp(sizes)[0] * 2 / dtype_named(name).eps
        if not (digits % 1).any():
            # Rounded numbers use their last bit at every size. Those on a grid do only when large.
            odd = (digits[: sizes.size // 2] % 2).mean()
            return name if odd >= tuning.LEAST_ODD_SHARE else None
    return entry.dtype
