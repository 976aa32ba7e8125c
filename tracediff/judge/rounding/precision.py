"""The precision that a pair was computed in, which can be coarser than its own type says."""

from collections.abc import Hashable, Iterable, Iterator, Set
from itertools import islice

from tracediff.align.model import Alignment, Pair, weight_key
from tracediff.align.side import module_key, owner_key
from tracediff.judge.rounding.widening import is_named_result, narrower_type
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import PRODUCTS, Call, Entry, Role, Trace
from tracediff.trace.quantized.formats import quantized_bits
from tracediff.trace.stages import COMPUTED, Stage

FLOAT32_EPS = dtype_named("float32").eps
BFLOAT16_EPS = dtype_named("bfloat16").eps
_SIDES = ("reference", "candidate")


def stored_eps(pair: Pair) -> float:
    return max(pair.reference.dtype.eps, pair.candidate.dtype.eps)


def underflow(pair: Pair) -> float:
    """The rounding step near zero, where it no longer shrinks with the value."""
    return max(pair.reference.dtype.smallest, pair.candidate.dtype.smallest)


def is_low(eps: float) -> bool:
    return eps > FLOAT32_EPS


class Precisions:
    def __init__(self, alignment: Alignment) -> None:
        self._traces = alignment.reference, alignment.candidate
        paired = {entry for pair in alignment.pairs for entry in pair.entries}
        self._of_calls = [_eps_of_calls(trace, paired) for trace in self._traces]
        # What is made in no call, such as a gradient, may round wherever the calls were free to.
        self._outside_calls = max(map(_eps_of_products, self._traces))
        self.coarsest_call = max((e for own in self._of_calls for e in own.values()), default=0.0)
        self._narrower = [narrower_type(trace) for trace in self._traces]
        self._known: dict[Hashable, float] = {}

    def drops(self, pairs: Iterable[Pair]) -> Iterator[str]:
        """Where one side alone first has a lower precision, which widens the later allowances."""
        found = {
            side: f"the {_SIDES[side]} holds {name} values in a wider type; judged as {name}"
            for side, name in enumerate(self._narrower)
            if name
        }
        for pair in pairs:
            views = pair.reference, pair.candidate
            ours, theirs = pair.entries
            if ours.dtype == theirs.dtype and ours.call is theirs.call is None:
                continue
            if ours.stage in COMPUTED and not any(v.dtype.is_exact for v in views):
                names = [self._type_of(side, view.entry) for side, view in enumerate(views)]
                eps = [dtype_named(name).eps for name in names]
                if is_low(max(eps)) and eps[0] != eps[1]:
                    side = eps.index(max(eps))
                    found.setdefault(
                        side,
                        f"the {_SIDES[side]} drops to {names[side]} at {views[side].entry.label}, "
                        f"where the {_SIDES[1 - side]} has {names[1 - side]}; that is allowed for",
                    )
        yield from found.values()

    def _type_of(self, side: int, entry: Entry) -> str:
        trace = self._traces[side]
        calls = _makers(trace, entry) if entry.role is Role.OUTPUT else ()
        names = [entry.dtype, *(_precision_of(call, trace) for call in calls)]
        return max(names, key=lambda name: dtype_named(name).eps)

    def of_values(self, pair: Pair) -> float:
        """The precision that a pair's values have, even if they were widened to be saved."""
        if any(entry.packing or quantized_bits(entry.dtype) for entry in pair.entries):
            return stored_eps(pair)  # What was quantised is held to its format's own error.
        sides = zip(self._narrower, pair.entries, strict=True)
        hidden = [dtype_named(name).eps for name, entry in sides if name and is_named_result(entry)]
        return max([stored_eps(pair), *hidden])

    def of(self, pair: Pair) -> float:
        key = _kind(pair.reference.entry), _kind(pair.candidate.entry)
        if key not in self._known:
            self._known[key] = self._of(pair)
        return self._known[key]

    def _of(self, pair: Pair) -> float:
        sides = zip(self._traces, self._of_calls, pair.entries, strict=True)
        calls = (
            known.get(call.id, 0.0)
            for trace, known, entry in sides
            for call in _makers(trace, entry)
        )
        is_of_call = all(entry.role in (Role.INPUT, Role.OUTPUT) for entry in pair.entries)
        return max(self.of_values(pair), self._outside_calls * (not is_of_call), *calls)


def _kind(entry: Entry) -> Hashable:
    """All that a tensor's precision depends on."""
    return entry.dtype, entry.call, entry.role, entry.stage, entry.packing is None


def is_upcast(trace: Trace) -> bool:
    mode = trace.environment.get("replay")
    return isinstance(mode, dict) and bool(mode.get("upcast"))


def _precision_of(call: Call, trace: Trace) -> str:
    """An upcast takes half precision away, but not what a device does to float32."""
    return "" if is_upcast(trace) and call.precision != "tfloat32" else call.precision


def _makers(trace: Trace, entry: Entry) -> Iterator[Call]:
    """An input was made by the caller's code, so the caller's precision counts too."""
    return islice(trace.lineage(entry.call), 2 if entry.role is Role.INPUT else 1)


def _eps_of_calls(trace: Trace, paired: Set[Entry]) -> dict[int, float]:
    """A call whose result is not compared rounds on its caller's account, and so does a kernel."""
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
    """The calls that would round a product, less those that show none: activations and norms."""
    parents = {call.parent for call in trace.calls.values()}
    matrices = (e for e in trace if e.stage is Stage.PARAMETERS and len(e.shape) > 1)
    owners = {owner_key(weight_key(entry)) for entry in matrices}
    for call in (call for call in trace.calls.values() if call.products):
        given, results = (trace.tensors_of(call, role) for role in (Role.INPUT, Role.OUTPUT))
        is_one_to_one = len(given) == len(results) == 1 and given[0].shape == results[0].shape
        has_more = call.id in parents or call.is_kernel or module_key(call) in owners
        if has_more or not (is_one_to_one and owners):
            yield call
