"""Pairs kernels: those called alone by name and case, and fused ones by what they compute."""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from tracediff.align.calls.windows import Window
from tracediff.align.hand_rules import HandRules
from tracediff.align.model import Shortfall
from tracediff.align.names import without_numbers
from tracediff.align.side import Side
from tracediff.align.tensors.pairing import CallPair, TensorPairer
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Call, Role

_SAME_QUANTITY = 1e-3
_ROUNDING_EPS = 3


def same_cases(
    ours: Sequence[Call], theirs: Sequence[Call]
) -> Iterator[tuple[list[Call], list[Call]]]:
    """For each case of the reference, both sides' calls. Labels count if both sides have them."""
    if not all(any(call.case for call in calls) for calls in (ours, theirs)):
        yield list(ours), list(theirs)
        return
    others = grouped(theirs, _case_key)
    yield from ((calls, others.get(key, [])) for key, calls in grouped(ours, _case_key).items())


def lone_kernels(
    ours: Sequence[Call], theirs: Sequence[Call], rules: HandRules
) -> Iterator[tuple[Call, Call] | Shortfall]:
    """Each call of each kernel that the other side has too, with its partner or its lack of one."""
    a, b = (
        grouped((c for c in calls if c.is_kernel), lambda c: c.path) for calls in (ours, theirs)
    )
    names = {calls[0].path: others[0].path for _, calls, others, _ in rules.matches(a, b)}
    names |= {name: name for name in a if name in b and name not in (*names, *names.values())}
    rest = [name for name in a if name not in names], [n for n in b if n not in names.values()]
    if len(rest[0]) == len(rest[1]):
        names |= dict(zip(*rest, strict=True))
    # With modules about, the candidate may have a kernel's work inside one of them.
    is_all_kernels = bool(theirs) and all(call.is_kernel for call in (*ours, *theirs))
    for name, calls in a.items():
        if name not in names and is_all_kernels:
            yield Shortfall(calls[0], f"the kernel {name}; if it has another name, add a [[pair]]")
        for references, candidates in same_cases(calls, b[names[name]]) if name in names else ():
            for call, other in zip_longest(references, candidates[: len(references)]):
                lacking = call.case_text or f"call {call.occurrence + 1}"
                yield (call, other) if other else Shortfall(call, f"{lacking} of {name}")


class FusedMatcher:
    """Pairs a kernel with the module, or the last of the modules, that it replaces.

    Only values can show that. A kernel that is wrong in every layer is found in its caller.
    """

    def __init__(self, reference: Side, candidate: Side, pairer: TensorPairer) -> None:
        self._sides = reference, candidate
        self._pairer = pairer

    def match(
        self, ours: list[Call], theirs: list[Call], paired: Sequence[CallPair], window: Window
    ) -> list[CallPair]:
        if not any(call.is_kernel for call in (*ours, *theirs)):
            return []
        inside = [
            grouped(calls, lambda call: call.parent)  # What a kernel replaces has its caller.
            for calls in (ours, theirs)
        ]
        trials = [
            CallPair(a, b, window, "a kernel that computes the same")
            for pair in paired
            for a in inside[0].get(pair.reference.id, ())
            for b in inside[1].get(pair.candidate.id, ())
            if a.is_kernel or b.is_kernel
        ]
        distances = {trial: self._distance(trial) for trial in trials}
        shown = {_kind(trial) for trial in trials if distances[trial] <= 1}
        taken: set[Call] = set()
        pairs = []
        for trial in sorted(trials, key=distances.__getitem__):
            calls = trial.reference, trial.candidate
            is_same = _kind(trial) in shown and distances[trial] < math.inf
            if is_same and taken.isdisjoint(calls):
                taken.update(calls)
                pairs.append(trial)
        return pairs

    def _distance(self, trial: CallPair) -> float:
        """Between the results, in units of what rounding allows."""
        calls = trial.reference, trial.candidate
        eps = max(dtype_named(call.precision).eps for call in calls)
        distance = self._pairer.main_distance(trial, Role.OUTPUT)
        return math.inf if distance is None else distance / max(_SAME_QUANTITY, _ROUNDING_EPS * eps)


def _kind(pair: CallPair) -> tuple[object, ...]:
    """What a pair has in common with its like in every other layer."""
    return tuple(
        (
            without_numbers(call.path.rpartition(".")[0]),
            call.path.rpartition(".")[2],
            call.occurrence,
        )
        for call in (pair.reference, pair.candidate)
    )


def _case_key(call: Call) -> str:
    return repr(sorted(call.case.items()))
