"""Excuses two tensors that differ only because two ports draw a module's boundary differently.

One port scales inside its embedding and the other just after it. The two outputs then differ
grossly, but they are not the same quantity, and what consumes them agrees. Such a pair is set
aside before any is measured, by the distances of the aligner's samples.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.align.names import without_numbers
from tracediff.align.padding import is_mask
from tracediff.align.sampling import UNRELATED, sample_positions
from tracediff.align.side import Side, is_stack, module_key, owner_key
from tracediff.align.tensors.of_calls import may_be_junk
from tracediff.grouping import grouped
from tracediff.judge import margins, tuning
from tracediff.judge.model import Excuse, Reason
from tracediff.judge.noise.precision import FLOAT32_EPS, stored_eps
from tracediff.judge.noise.rounding import least_noise
from tracediff.measure.engine import measure
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.layouts import Slice
from tracediff.measure.values import known_values, obstacle, some_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.operations import Graph
from tracediff.trace.quantized.formats import quantized_bits

_NO_ACTIVATION = "linear"


@dataclass(frozen=True, eq=False, slots=True)
class _Boundary:
    """A paired input or output of two calls."""

    pair: Pair
    calls: tuple[Call, Call]
    distance: float
    """How far apart its samples are: infinitely, if its shapes differ."""
    arity: tuple[int, int]
    """How many tensors each call takes. A first layer may take no residual, and so differ."""
    is_leaf: bool
    hidden_eps: float
    """The coarsest arithmetic or weight that can have reached it, whatever its type says."""

    @property
    def role(self) -> Role:
        return self.pair.reference.entry.role

    @property
    def is_root(self) -> bool:
        return self.calls[0].parent is None and self.calls[1].parent is None

    @property
    def is_gross(self) -> bool:
        return self.distance > tuning.LEAST_BOUNDARY_DISTANCE

    @property
    def eps(self) -> float:
        return max(self.pair.reference.dtype.eps, self.pair.candidate.dtype.eps, self.hidden_eps)

    @property
    def rounding(self) -> float:
        return max(tuning.LEAST_BOUNDARY_ROUNDING, tuning.BOUNDARY_ROUNDING_GAIN * self.eps)

    @property
    def place_in_code(self) -> Hashable:
        """What this tensor has in common with its like in every other layer."""
        ref, cand = self.pair.entries
        # The numbered members of a Sequential are no layers of one kind.
        is_member = ref.path.rpartition(".")[2].isdigit() and self.is_leaf
        name = ref.name if is_member else without_numbers(ref.name)
        return name, cand.slot, self.calls[1].type, self.arity, self.activations

    @property
    def activations(self) -> tuple[str, ...]:
        """The function that each module says it ends with, as a Keras layer may."""
        return tuple(str(call.settings.get("activation", _NO_ACTIVATION)) for call in self.calls)

    @property
    def is_activated_on_one_side(self) -> bool:
        is_result = self.is_leaf and self.role is Role.OUTPUT
        return is_result and self.activations.count(_NO_ACTIVATION) == 1

    def vouches_for(self, other: "_Boundary") -> bool:
        """Whether this tensor has only rounding, and is many times closer than the other."""
        if other.is_activated_on_one_side:
            closer = 1  # The difference is expected, however small.
        elif self.hidden_eps >= tuning.LEAST_BOUNDARY_DISTANCE:
            closer = tuning.LEAST_CLOSER_IN_FEW_BITS
        else:
            closer = tuning.LEAST_CLOSER
        return self.distance <= self.rounding and self.distance * closer <= other.distance

    def differs_in_few(self) -> bool:
        """Whether few elements differ, and not as a mask or a clamp would make them."""
        pair = self.pair
        if not pair.is_measurable or pair.reference.size > LARGEST_READ or self.is_root:
            return False
        if self.is_activated_on_one_side:  # An activation may leave most values as they were.
            return False
        ref, cand = map(finite_floats, known_values(*pair.views))
        differs = np.abs(ref - cand) > margins.peak_error(self.rounding * _size(ref))
        is_filled = differs.sum() > 1 and any(
            np.ptp(np.abs(side[differs])) == 0 for side in (ref, cand)
        )
        return bool(differs.mean() < tuning.LEAST_BOUNDARY_SHARE and not is_filled)


def other_quantities(alignment: Alignment) -> dict[Pair, Excuse]:
    """The pairs whose two tensors are not the same quantity."""
    if all(x <= tuning.LEAST_BOUNDARY_DISTANCE for x in alignment.distances.values()):
        return {}
    reference = Side(alignment.reference)
    boundaries = list(_boundaries(alignment, reference))
    finder = _Finder(reference, alignment.candidate, boundaries)
    # What follows a tensor that a replay replaced agrees, whatever the tensor was.
    suspects = [item for item in boundaries if item.is_gross and not item.pair.candidate.entry.fed]
    # A boundary lies in the code, so it shows in most calls of that code, and in most elements.
    gross = Counter(item.place_in_code for item in boundaries if item.is_gross)
    close = Counter(item.place_in_code for item in boundaries if not item.is_gross)
    suspects = [item for item in suspects if gross[item.place_in_code] > close[item.place_in_code]]
    reasons = ((item, finder.reason(item)) for item in suspects)
    found = {item: reason for item, reason in reasons if reason and not item.differs_in_few()}
    # After a bug nothing agrees, so later layers follow what earlier ones showed.
    by_place = {item.place_in_code: reason for item, reason in found.items() if not item.is_root}
    for item in suspects:
        if item.place_in_code in by_place and not close[item.place_in_code]:
            found.setdefault(item, by_place[item.place_in_code])
    # A cache may hold the very tensor that was found to be another quantity.
    by_bits = {_bits(item.pair.reference): reason for item, reason in found.items()}
    for item in suspects:
        if item.pair.reference.entry.cached and _bits(item.pair.reference) in by_bits:
            found.setdefault(item, by_bits[_bits(item.pair.reference)])
    return {item.pair: _excuse(item.pair, reason) for item, reason in found.items()}


def stale_buffers(alignment: Alignment) -> dict[Pair, Excuse]:
    """The buffers for a kernel's results that are alike, as reused memory is, but no copies."""
    buffers = (p for p in alignment.distances if may_be_junk(alignment.traces, *p.entries))
    return {pair: _excuse(pair, Reason.STALE_BUFFER) for pair in buffers if not _is_copy(pair)}


def _is_copy(pair: Pair) -> bool:
    if not pair.is_measurable or obstacle(*pair.views):
        return False
    measured = measure(*pair.views)
    is_finite = not (measured.unequal_non_finite or measured.shared_nans)
    return is_finite and measured.worst_row <= max(
        stored_eps(pair) / 2, least_noise(FLOAT32_EPS).worst
    )


def _excuse(pair: Pair, reason: Reason) -> Excuse:
    ref, cand = pair.entries
    return Excuse.of_whole(reason, ref, reference=ref.shape, candidate=cand.shape)


def _boundaries(alignment: Alignment, reference: Side) -> Iterator[_Boundary]:
    traces = alignment.traces
    hidden = [_hidden_eps(trace) for trace in traces]
    for pair, distance in alignment.distances.items():
        ref, cand = (next(t.lineage(e.call)) for t, e in zip(traces, pair.entries, strict=True))
        arity = (
            len(traces[0].tensors_of(ref, Role.INPUT)),
            len(traces[1].tensors_of(cand, Role.INPUT)),
        )
        eps = max(hidden[0][ref.root], hidden[1][cand.root])
        yield _Boundary(pair, (ref, cand), distance, arity, ref.id not in reference.children, eps)


def _hidden_eps(trace: Trace) -> dict[str, float]:
    """For each model, the coarsest rounding that no output's type shows, in it or before it.

    That is of calls that round more than their tensors, and of quantised values.
    """
    shown = {entry.dtype for entry in trace if entry.role is Role.OUTPUT}
    dtypes = grouped({(entry.root, entry.dtype) for entry in trace}, lambda item: item[0])
    found, coarsest = {}, 0.0
    for root, calls in grouped(trace.calls.values(), lambda call: call.root).items():
        stated = {name for call in calls for name in (call.precision, call.products)} - shown
        bits = (quantized_bits(dtype) for own in (root, "") for _, dtype in dtypes.get(own, ()))
        steps = (math.ldexp(1, -count) for count in bits if count)
        found[root] = coarsest = max([coarsest, *(dtype_named(x).eps for x in stated), *steps])
    return found


class _Finder:
    """Looks for the consumer that shows a gross difference to be no fault."""

    def __init__(self, reference: Side, candidate: Trace, boundaries: Sequence[_Boundary]) -> None:
        self._reference = reference
        self._graphs = reference.graph, Graph(candidate)
        self._has_crashed = not candidate.complete
        outputs = [item for item in boundaries if item.role is Role.OUTPUT]
        self._outputs = grouped(outputs, lambda item: item.calls[0].id)
        self._stacked = {owner_key(k) for k, w in reference.weights.items() if is_stack(w.shape)}
        self._sharing = [
            grouped(boundaries, lambda item: _bits(item.pair.reference)),
            grouped(boundaries, lambda item: _bits(item.pair.candidate)),
        ]

    def reason(self, item: _Boundary) -> Reason | None:
        entry = item.pair.reference.entry
        if item.is_root:
            if item.role is Role.INPUT and is_mask(entry) and self._results_agree(item, entry.call):
                return Reason.MASK_ENCODING
            is_other = item.role is Role.OUTPUT and self._is_another_result(item)
            return Reason.OTHER_RESULT if is_other else None
        if not item.pair.is_measurable:
            return Reason.OTHER_SHAPE if self._shapes_recover(item) else None
        if item.distance > UNRELATED and self._is_dispatched(item):
            return Reason.DISPATCH_ORDER
        # Another run of the model on the same input has the same bits, but is no evidence.
        relatives = [other for other in self._alike(item) if self._is_same_run(item, other)]
        if any(_is_handed_on(item, other) for other in relatives):
            return None
        if item.role is Role.INPUT:
            if self._results_vouch(item, entry.call):
                return Reason.RESULTS_AGREE
        elif any(o.pair.reference.entry.id > entry.id and o.vouches_for(item) for o in relatives):
            return Reason.CONSUMER_AGREES
        # In half precision a real fault in a small branch could pass for this.
        is_fine = item.eps < tuning.LEAST_BOUNDARY_ROUNDING
        if is_fine and self._results_vouch(item, self._paired_parent(item)):
            return Reason.PARENT_AGREES
        return Reason.CONSUMER_AGREES if self._is_made_by_caller(item) else None

    def _is_made_by_caller(self, item: _Boundary) -> bool:
        """Whether one side's output is read by one operation only, which makes the other side's."""
        made = list(map(Graph.maker, self._graphs, item.pair.entries))
        if item.role is not Role.OUTPUT or made[0] is None or made[1] is None:
            return False
        for graph, own, other in zip(self._graphs, made, made[::-1], strict=True):
            assert own is not None and other is not None
            readers = graph.readers(own)
            # One that takes a second tensor, as a residual sum does, could hide a weak branch.
            if len(readers) == 1 and len(readers[0].operands) == 1:
                gap = readers[0].gap_to(other)
                if gap <= item.rounding and gap * tuning.LEAST_CLOSER <= item.distance:
                    return True
        return False

    def _alike(self, item: _Boundary) -> Iterator[_Boundary]:
        """The pairs that have this one's bits on either side."""
        sides = zip(self._sharing, item.pair.views, strict=True)
        return (other for sharing, view in sides for other in sharing[_bits(view)])

    def _is_dispatched(self, item: _Boundary) -> bool:
        """Whether it is in a call that takes indices, and has experts or other shapes."""
        parent = item.calls[0].parent
        if parent is None or not (results := self._outputs.get(parent)):
            return False
        call = results[0].calls[0]
        if module_key(call) not in self._stacked and any(r.pair.is_measurable for r in results):
            return False
        given = self._reference.tensors(call, Role.INPUT)
        has_indices = any(dtype_named(entry.dtype).kind == "integer" for entry in given)
        return has_indices and self._shapes_recover(item)

    def _is_another_result(self, item: _Boundary) -> bool:
        """Whether each model returns something of its own here, beside a result that they share."""
        names = {entry.slot for entry in item.pair.entries if entry.slot.isidentifier()}
        beside = self._outputs[item.calls[0].id]
        has_shared = any(not (o.is_gross or o.pair.reference.dtype.is_exact) for o in beside)
        is_known = any(not other.is_gross for other in self._alike(item))
        return len(names) == 2 and has_shared and is_known and item.distance > UNRELATED

    def _is_same_run(self, *items: _Boundary) -> bool:
        a, b = (self._reference.trace.root_of(item.calls[0].id) for item in items)
        return a is b or (a.step == b.step and module_key(a) != module_key(b))

    def _results_agree(self, item: _Boundary, call: int | None) -> bool:
        results = [] if call is None else self._outputs.get(call, [])
        measured = [other for other in results if other.pair.is_measurable]
        return bool(measured) and all(other.vouches_for(item) for other in measured)

    def _results_vouch(self, item: _Boundary, call: int | None) -> bool:
        if call is None or not self._results_agree(item, call):
            return False
        return not _is_gated_off(self._reference, item.pair.reference.entry, call)

    def _paired_parent(self, item: _Boundary) -> int | None:
        """The innermost call around a tensor that does more than hand it back."""
        bits = item.pair.reference.entry.checksum
        for call in self._reference.trace.lineage(item.calls[0].parent):
            results = [o.pair.reference.entry.checksum for o in self._outputs.get(call.id, ())]
            if results and bits not in results:
                return call.id
        return None

    def _shapes_recover(self, item: _Boundary) -> bool:
        """Whether the model's results have the right shapes, as they would not after a fault.

        If the candidate crashed before it had any, the outermost call that ended speaks for them.
        """
        around = [*self._reference.trace.lineage(item.calls[0].id)][::-1]
        results = [self._outputs.get(call.id, ()) for call in around]
        if not self._has_crashed:
            return all(other.pair.is_measurable for other in results[0])
        ended = next(filter(None, results), None)
        return ended is not None and all(other.pair.is_measurable for other in ended)


def _is_handed_on(item: _Boundary, other: _Boundary) -> bool:
    """Whether both sides hand this very tensor from one paired call to another."""
    sides = zip(item.pair.entries, other.pair.entries, strict=True)
    has_same_bits = all(a.checksum == b.checksum for a, b in sides)
    return has_same_bits and other.role is not item.role and other.calls != item.calls


def _bits(view: View) -> Hashable:
    """A view's content. One stretch of tokens, or one fused part, says nothing about another."""
    cuts = tuple((step.start, step.stop) for step in view.layout if isinstance(step, Slice))
    return view.entry.checksum, cuts


def _is_gated_off(side: Side, branch: Entry, call_id: int) -> bool:
    """Whether a tensor can hardly show in the results of the call that it goes into.

    LayerScale and zero initialisation shut a branch so. The results then agree whatever it holds.
    """
    call = side.trace.calls[call_id]
    children = side.children.get(call.id, ())
    own = (side.weights[key] for key in side.owned.get(module_key(call), ()))
    # A table that a block keeps, such as a class token, may be zero and gate nothing.
    gates = [
        weight
        for weight in own
        if weight.role is Role.PARAMETER and not weight.name.endswith("bias")
        if not children or len(weight.shape) < 2 or weight.size == 1
    ]
    inner = [
        e for c in children for role in (Role.INPUT, Role.OUTPUT) for e in side.tensors(c, role)
    ]
    gates += [entry for entry in inner if entry.role is Role.OUTPUT and not entry.cached]
    if any(_size(*_samples(gate)) < tuning.LEAST_OPEN_GATE for gate in filter(_is_float, gates)):
        return True
    result = side.main_tensor(call, Role.OUTPUT)
    if result is None or not (_is_float(result) and _is_float(branch)):
        return False
    earlier = (e for e in (*side.tensors(call, Role.INPUT), *inner) if e.id < branch.id)
    alike = (entry for entry in earlier if _is_float(entry) and entry.shape == result.shape)
    least = tuning.LEAST_OPEN_GATE * _size(*_samples(branch))
    return any(_size(np.subtract(*_samples(result, entry))) < least for entry in alike)


def _is_float(entry: Entry) -> bool:
    return bool(entry.size) and not (entry.absent or dtype_named(entry.dtype).is_exact)


def _samples(*entries: Entry) -> list[Array]:
    values = some_values(sample_positions(entries[0].size), *map(View, entries))
    return [own.real.astype(np.float64) for own in values]


def _size(values: Array) -> float:
    with np.errstate(all="ignore"):
        return float(np.sqrt(np.square(values).mean()))
