"""Unpairs tensors that differ only because two ports draw a module's boundary differently.

One port scales inside its embedding and the other just after it. The two outputs then differ
grossly, but they are not the same quantity, and what consumes them agrees.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracediff.align.model import OTHER_QUANTITY, Pair
from tracediff.align.names import without_numbers
from tracediff.align.sampling import UNRELATED
from tracediff.align.side import Side, is_stack, module_key, owner_key
from tracediff.align.tensors.gates import is_muted
from tracediff.align.tensors.masks import is_mask
from tracediff.align.tensors.pairing import CallPair
from tracediff.grouping import grouped
from tracediff.measure.floats import LARGEST_READ, finite_floats
from tracediff.measure.layouts import Slice
from tracediff.measure.sketches.samples import known_values
from tracediff.measure.view import View
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Role

_GROSS = 0.02
_HEALING = 30
"""How many times closer than the tensor itself its consumers must be."""
_HEALING_IN_FEW_BITS = 12
_HEALING_AFTER_ACTIVATION = 4
"""The same where only one module holds its activation, which is reason to expect a difference."""
_NO_ACTIVATION = "linear"
_ROUNDING_FLOOR = 1e-4
_ROUNDING_EPS = 4
_FEW = 0.25


@dataclass(frozen=True, eq=False)
class Placed:
    """A paired input or output, with how far apart it is: infinitely, if its shapes differ."""

    pair: Pair
    calls: CallPair
    distance: float
    arity: tuple[int, int]
    """How many tensors each call takes. A first layer may take no residual, and so differ."""
    is_leaf: bool
    coarsest: float
    """The eps of the coarsest arithmetic or weight in either trace, whatever its tensors say."""

    @property
    def role(self) -> Role:
        return self.pair.reference.entry.role

    @property
    def eps(self) -> float:
        return max(self.pair.reference.dtype.eps, self.pair.candidate.dtype.eps, self.coarsest)

    @property
    def kind(self) -> Hashable:
        """What this tensor has in common with its like in every other layer."""
        ours, theirs = self.pair.entries
        # The numbered members of a Sequential are no layers of one kind.
        is_member = ours.path.rpartition(".")[2].isdigit() and self.is_leaf
        name = ours.name if is_member else without_numbers(ours.name)
        return name, theirs.slot, self.calls.candidate.type, self.arity, self.activations

    @property
    def activations(self) -> tuple[str, ...]:
        """The function that each module says it ends with, as a Keras layer may."""
        calls = self.calls.reference, self.calls.candidate
        return tuple(str(call.settings.get("activation", _NO_ACTIVATION)) for call in calls)

    @property
    def is_activated_on_one_side(self) -> bool:
        return (
            self.is_leaf
            and self.role is Role.OUTPUT
            and self.activations.count(_NO_ACTIVATION) == 1
        )

    def heals(self, other: "Placed") -> bool:
        healing = _HEALING if self.coarsest < _GROSS else _HEALING_IN_FEW_BITS
        healing = _HEALING_AFTER_ACTIVATION if other.is_activated_on_one_side else healing
        return self.distance <= min(self._rounding, other.distance / healing)

    def differs_in_few(self) -> bool:
        """Other than as a mask or a clamp does, which leaves one value in their place."""
        pair = self.pair
        if not pair.is_measurable or pair.reference.size > LARGEST_READ or self.calls.is_root:
            return False
        if self.is_activated_on_one_side:  # An activation may leave most values as they were.
            return False
        ours, theirs = map(finite_floats, known_values(pair.reference, pair.candidate))
        differs = np.abs(ours - theirs) > 4 * self._rounding * np.sqrt(np.mean(np.abs(ours) ** 2))
        is_filled = differs.sum() > 1 and any(
            np.ptp(np.abs(side[differs])) == 0 for side in (ours, theirs)
        )
        return bool(differs.mean() < _FEW and not is_filled)

    @property
    def _rounding(self) -> float:
        return max(_ROUNDING_FLOOR, _ROUNDING_EPS * self.eps)


def different_quantities(reference: Side, placed: Sequence[Placed]) -> dict[Placed, str]:
    """The pairs that should not be, each with the reason."""
    finder = _Finder(reference, placed)
    # What follows a tensor that a replay replaced agrees, whatever the tensor was.
    suspects = [i for i in placed if i.distance > _GROSS and not i.pair.candidate.entry.fed]
    # A boundary lies in the code, so it shows in most calls of that code, and in most elements.
    votes = Counter((item.kind, item.distance <= _GROSS) for item in placed)
    suspects = [item for item in suspects if votes[item.kind, False] > votes[item.kind, True]]
    reasons = ((item, finder.reason(item)) for item in suspects)
    found = {item: reason for item, reason in reasons if reason and not item.differs_in_few()}
    # After a bug nothing agrees, so later layers follow what earlier ones showed.
    by_kind = {item.kind: reason for item, reason in found.items() if not item.calls.is_root}
    for item in suspects:
        if item.kind in by_kind and not votes[item.kind, True]:
            found.setdefault(item, by_kind[item.kind])
    # A cache may hold the very tensor that was found to be another quantity.
    by_bits = {_bits(item.pair.reference): reason for item, reason in found.items()}
    for item in suspects:
        if item.pair.reference.entry.cached and _bits(item.pair.reference) in by_bits:
            found.setdefault(item, by_bits[_bits(item.pair.reference)])
    return found


class _Finder:
    def __init__(self, reference: Side, placed: Sequence[Placed]) -> None:
        self._reference = reference
        outputs = [item for item in placed if item.role is Role.OUTPUT]
        self._outputs = grouped(outputs, lambda item: item.calls.reference.id)
        self._stacked = {owner_key(k) for k, w in reference.weights.items() if is_stack(w.shape)}
        self._sharing = [
            grouped(placed, lambda item: _bits(item.pair.reference)),
            grouped(placed, lambda item: _bits(item.pair.candidate)),
        ]

    def reason(self, item: Placed) -> str | None:
        ours, theirs = item.pair.entries
        if item.calls.is_root:
            if item.role is Role.INPUT and is_mask(ours) and self._results_heal(item, ours.call):
                return "the two sides encode this mask differently, and the results agree"
            if item.role is Role.OUTPUT and self._is_another_result(item):
                return f"{OTHER_QUANTITY}: it has another name, and is known as another tensor"
            return None
        if not item.pair.is_measurable:
            if not self._shapes_recover(item):
                return None
            return f"{OTHER_QUANTITY}: the shapes are {ours.shape} and {theirs.shape}"
        if item.distance > UNRELATED and self._is_dispatched(item):
            return f"{OTHER_QUANTITY}: each side hands rows to its experts in its own order"
        # Another run of the model on the same input has the same bits, but is no evidence.
        relatives = [other for other in self._alike(item) if self._is_same_run(item, other)]
        if any(self._continues(item, other) for other in relatives):
            return None
        if item.role is Role.INPUT:
            if self._results_vouch(item, ours.call):
                return f"{OTHER_QUANTITY}: the module's boundary differs, and its results agree"
        elif any(o.pair.reference.entry.id > ours.id and o.heals(item) for o in relatives):
            return f"{OTHER_QUANTITY}: the module's boundary differs, and what follows agrees"
        # In half precision a real fault in a small branch could pass for this.
        parent = self._paired_parent(item)
        if item.eps < _ROUNDING_FLOOR and self._results_vouch(item, parent):
            return f"{OTHER_QUANTITY}: the module's boundary differs, and its parent agrees"
        return None

    def _alike(self, item: Placed) -> Iterator[Placed]:
        """The pairs that have this one's bits on either side."""
        views = item.pair.reference, item.pair.candidate
        return (o for side, view in enumerate(views) for o in self._sharing[side][_bits(view)])

    def _is_dispatched(self, item: Placed) -> bool:
        """Within a call that is given indices, and has experts or results of another shape."""
        trace, parent = self._reference.trace, item.calls.reference.parent
        results = [] if parent is None else self._outputs.get(parent, [])
        if not results:
            return False
        call = results[0].calls.reference
        if module_key(call) not in self._stacked and any(r.pair.is_measurable for r in results):
            return False
        given = trace.tensors_of(call, Role.INPUT)
        has_indices = any(dtype_named(entry.dtype).kind == "integer" for entry in given)
        return has_indices and self._shapes_recover(item)

    def _is_another_result(self, item: Placed) -> bool:
        """Beside a result that they share, two models may each return something of their own."""
        ours, theirs = item.pair.entries
        names = [entry.slot for entry in (ours, theirs) if entry.slot.isidentifier()]
        beside = self._outputs[item.calls.reference.id]
        has_shared = any(
            o.distance <= _GROSS and not o.pair.reference.dtype.is_exact for o in beside
        )
        is_known = any(other.distance <= _GROSS for other in self._alike(item))
        return len(set(names)) == 2 and has_shared and is_known and item.distance > UNRELATED

    def _is_same_run(self, *items: Placed) -> bool:
        trace = self._reference.trace
        a, b = (trace.root_of(item.calls.reference.id) for item in items)
        return a is b or (a.step == b.step and module_key(a) != module_key(b))

    def _continues(self, item: Placed, other: Placed) -> bool:
        """Whether both sides hand this very tensor from one paired call to another."""
        same_bits = all(
            a.checksum == b.checksum
            for a, b in zip(item.pair.entries, other.pair.entries, strict=True)
        )
        return same_bits and other.role is not item.role and other.calls is not item.calls

    def _results_heal(self, item: Placed, call: int | None) -> bool:
        results = [] if call is None else self._outputs.get(call, [])
        measured = [other for other in results if other.pair.is_measurable]
        return bool(measured) and all(other.heals(item) for other in measured)

    def _results_vouch(self, item: Placed, call: int | None) -> bool:
        if call is None or not self._results_heal(item, call):
            return False
        return not is_muted(self._reference, item.pair.reference.entry, call)

    def _paired_parent(self, item: Placed) -> int | None:
        """The innermost call around a tensor that does more than hand it back."""
        bits = item.pair.reference.entry.checksum
        for call in self._reference.trace.lineage(item.calls.reference.parent):
            results = [o.pair.reference.entry.checksum for o in self._outputs.get(call.id, ())]
            if results and bits not in results:
                return call.id
        return None

    def _shapes_recover(self, item: Placed) -> bool:
        """A wrong shape that is a fault carries on to the model's results."""
        root = self._reference.trace.root_of(item.calls.reference.id)
        return all(other.pair.is_measurable for other in self._outputs.get(root.id, ()))


def _bits(view: View) -> Hashable:
    """One stretch of tokens, or one part of a fused tensor, says nothing about another."""
    cuts = tuple((step.start, step.stop) for step in view.layout if isinstance(step, Slice))
    return view.entry.checksum, cuts
