"""Decides which root calls of a step are to be compared with which, and over which positions."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest

from tracediff.align.calls.windows import Window
from tracediff.align.hand_rules import HandRules
from tracediff.align.model import Shortfall, TokenMismatch
from tracediff.align.names import without_numbers
from tracediff.align.padding import real_in_call
from tracediff.align.runs.histories import Histories
from tracediff.align.runs.matching import match_runs
from tracediff.align.runs.model import ModelRun
from tracediff.align.runs.windows import windows_of
from tracediff.align.sampling import Sampler
from tracediff.align.side import ModuleKey, Side, module_key
from tracediff.align.tensors.of_calls import CallPair, TensorPairer
from tracediff.config.settings import MaskRule
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.text import counted
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import NOT_FINITE, REFUSED, Call, Role
from tracediff.trace.stages import Stage

_MOST_PARTS = 32
"""The most pieces of one batch whose inner calls are aligned. Later ones pair only as models."""
_SAME_QUANTITY = 1e-3
_ROUNDING_EPS = 3


@dataclass(frozen=True)
class RootGroup:
    """Root calls whose trees are aligned together. One on each side is a pair itself."""

    reference: Sequence[Call]
    candidate: Sequence[Call]
    window: Window
    is_opaque: bool = False


class RootMatcher:
    """Groups each step's root calls with the other side's, and notes what has no match."""

    def __init__(
        self,
        reference: Side,
        candidate: Side,
        same_model: set[tuple[str, str]],
        mask: MaskRule,
        rules: HandRules,
        sampler: Sampler,
    ) -> None:
        self._sampler = sampler
        self.token_mismatches: list[TokenMismatch] = []
        self.shortfalls: list[Shortfall] = []
        self.spare_runs: set[Call] = set()
        self._sides = reference, candidate
        self._same_model = same_model
        self._same_module: dict[ModuleKey, ModuleKey] = {}
        self._mask = mask
        self._rules = rules
        ref, cand = ({e.step for e in s.trace if e.stage is Stage.LOSS} for s in self._sides)
        self._steps_with_a_loss = ref & cand

    def of_step(self, step: int) -> Iterator[RootGroup]:
        roots = [side.roots(step) for side in self._sides]
        settled: list[set[ModuleKey]] = [set(), set()]
        for found in lone_kernels(roots[0], roots[1], self._rules):
            if isinstance(found, Shortfall):
                self.shortfalls.append(found)
                settled[0].add(module_key(found.call))
                continue
            for keys, call in zip(settled, found, strict=True):
                keys.add(module_key(call))
            if not _is_dropped(*found):
                yield RootGroup(found[:1], found[1:], Window(real=self._real(0, found[0])))
        ref, cand = (
            grouped((call for call in calls if module_key(call) not in keys), module_key)
            for calls, keys in zip(roots, settled, strict=True)
        )
        for key in list(ref):
            partners = [other for other in cand if self._are_partners(key, other)]
            if len(partners) == 1 and sum(self._are_partners(k, partners[0]) for k in ref) == 1:
                yield from self._of_model(ref.pop(key), cand.pop(partners[0]))
        if decoders := self._decoders(ref, cand):
            yield from self._of_model(ref.pop(decoders[0]), cand.pop(decoders[1]))
        if any(calls[0].brief for side in (ref, cand) for calls in side.values()):
            yield from self._of_known_modules(ref, cand)
        elif len(ref) == len(cand) == 1:
            yield from self._of_model(*ref.values(), *cand.values())
        elif ref and cand:
            rest = [[call for calls in side.values() for call in calls] for side in (ref, cand)]
            self.shortfalls += self._fewer_runs(ref, cand)
            yield RootGroup(rest[0], rest[1], Window(real=self._real(0, rest[0][0])))

    def learn(self, ref: Call, cand: Call) -> None:
        """Two calls that were paired show which modules to pair where there is less to go by."""
        if ref.parent is None and cand.parent is None:
            self._same_module.setdefault(module_key(ref), module_key(cand))

    def _decoders(
        self, ref: Mapping[ModuleKey, list[Call]], cand: Mapping[ModuleKey, list[Call]]
    ) -> tuple[ModuleKey, ModuleKey] | None:
        """The one pair of modules that both generate tokens, with one output width. Otherwise None.

        This finds a decoder that runs beside its encoder, whatever path each side calls it by.
        """
        found = [
            (a, b)
            for a, b in product(ref, cand)
            if (a[0], b[0]) in self._same_model
            if self._width(0, ref[a][0]) == self._width(1, cand[b][0])
            if all(map(self._decodes, (0, 1), (ref[a], cand[b])))
        ]
        return found[0] if len(found) == 1 else None

    def _width(self, side: int, call: Call) -> tuple[int, ...]:
        output = self._sides[side].main_tensor(call, Role.OUTPUT)
        return View(output).original_shape[-1:] if output else ()

    def _decodes(self, side: int, calls: Sequence[Call]) -> bool:
        return Histories(self._runs(side, calls)).is_generation

    def _fewer_runs(
        self, ref: Mapping[ModuleKey, list[Call]], cand: Mapping[ModuleKey, list[Call]]
    ) -> Iterator[Shortfall]:
        """A shortfall for each module of which the candidate lacks two or more calls.

        Only for inference, on a module with weights whose inputs all have one shape. Other shapes
        may be another way to split the same work.
        """
        for key in (key for key in ref if key in cand and not self._sides[0].trained_runs):
            sides = zip(self._sides, (ref[key], cand[key]), strict=True)
            given = [side.main_tensor(call, Role.INPUT) for side, calls in sides for call in calls]
            missing = ref[key][len(cand[key]) :]
            # Some decoding loops work one step ahead of what they return.
            if (
                len(missing) > 1
                and len({entry and entry.shape for entry in given}) == 1
                and self._sides[0].owned.get(key)
            ):
                yield Shortfall(missing[0], f"{counted(len(missing), 'call')} of {missing[0].path}")

    def _of_known_modules(
        self, ref: Mapping[ModuleKey, list[Call]], cand: Mapping[ModuleKey, list[Call]]
    ) -> Iterator[RootGroup]:
        partners = {key: self._same_module.get(key, key) for key in ref}
        lone = [key for key in ref if partners[key] not in cand]
        others = [key for key in cand if key not in partners.values()]
        known = self._same_module, set(self._same_module.values())
        for key in lone:  # A model that is built anew, as on resuming, has a new name.
            alike = [k for k in others if cand[k][0].type == self._type_paired_with(key, ref)]
            fitting = others if len(ref) == len(cand) == 1 else alike
            if len(fitting) == 1 and not (key in known[0] and fitting[0] in known[1]):
                partners[key] = fitting[0]
                others.remove(fitting[0])
        for key, other in partners.items():
            yield from self._of_model(ref[key], cand[other]) if other in cand else ()

    def _type_paired_with(self, key: ModuleKey, ref: Mapping[ModuleKey, list[Call]]) -> str:
        partner = self._same_module.get(key)
        return (self._sides[1].calls_of[partner] if partner else ref[key])[0].type

    def _are_partners(self, ref: tuple[str, str], cand: tuple[str, str]) -> bool:
        if ref[1] or cand[1]:
            return False
        known = {root for roots in self._same_model for root in roots}
        # A model that first runs in a later step, such as a weight average, has only its name.
        is_namesake = ref == cand and ref[0] not in known
        return (ref[0], cand[0]) in self._same_model or is_namesake

    def _of_model(self, ref: Sequence[Call], cand: Sequence[Call]) -> Iterator[RootGroup]:
        for references, candidates in same_cases(ref, cand):
            if candidates:
                yield from self._of_case(references, candidates)
            else:
                lacking = f"{references[0].case_text or 'a call'} of {references[0].root}"
                self.shortfalls.append(Shortfall(references[0], lacking))

    def _of_case(self, ref: Sequence[Call], cand: Sequence[Call]) -> Iterator[RootGroup]:
        has_loss = ref[0].step in self._steps_with_a_loss
        a, b = self._runs(0, ref), self._runs(1, cand)
        matches = match_runs(a, b, self._sampler, has_loss=has_loss)
        self.token_mismatches += matches.token_mismatches
        self.shortfalls += matches.shortfalls
        windows = windows_of(matches, has_loss=has_loss)
        if not (matches.token_mismatches or matches.shortfalls):
            self.spare_runs |= set(ref) - {run.call for run, _, _ in windows}
        parts: Counter[ModelRun] = Counter()
        for run, other, window in windows:
            parts[run] += not all(rows.is_whole for rows in window.rows)
            yield RootGroup([run.call], [other.call], window, is_opaque=parts[run] > _MOST_PARTS)

    def _runs(self, side: int, calls: Sequence[Call]) -> list[ModelRun]:
        return [ModelRun(self._sides[side], call, self._real(side, call)) for call in calls]

    def _real(self, side: int, call: Call) -> Array | None:
        own = self._sides[side]
        given, main = own.tensors(call, Role.INPUT), own.main_tensor(call, Role.INPUT)
        return real_in_call(call, given, main, self._mask, own.graph)


def same_cases(
    ref: Sequence[Call], cand: Sequence[Call]
) -> Iterator[tuple[list[Call], list[Call]]]:
    """For each case of the reference, both sides' calls. Labels count if both sides have them."""
    if not all(any(call.case for call in calls) for calls in (ref, cand)):
        yield list(ref), list(cand)
        return
    others = grouped(cand, _case_key)
    yield from ((calls, others.get(key, [])) for key, calls in grouped(ref, _case_key).items())


def lone_kernels(
    ref: Sequence[Call], cand: Sequence[Call], rules: HandRules
) -> Iterator[tuple[Call, Call] | Shortfall]:
    """Each call of each kernel that the other side has too, with its partner or its lack of one."""
    a, b = (grouped((c for c in calls if c.is_kernel), lambda c: c.path) for calls in (ref, cand))
    names = {calls[0].path: others[0].path for _, calls, others, _ in rules.matches(a, b)}
    names |= {name: name for name in a if name in b and name not in (*names, *names.values())}
    rest = [name for name in a if name not in names], [n for n in b if n not in names.values()]
    if len(rest[0]) == len(rest[1]):
        names |= dict(zip(*rest, strict=True))
    # With modules about, the candidate may have a kernel's work inside one of them.
    is_all_kernels = bool(cand) and all(call.is_kernel for call in (*ref, *cand))
    for name, calls in a.items():
        if name not in names and is_all_kernels:
            yield Shortfall(calls[0], f"the kernel {name}; if it has another name, add a [[pair]]")
        for references, candidates in same_cases(calls, b[names[name]]) if name in names else ():
            for call, other in zip_longest(references, candidates[: len(references)]):
                lacking = call.case_text or f"call {call.occurrence + 1}"
                yield (call, other) if other else Shortfall(call, f"{lacking} of {name}")


def _is_dropped(ref: Call, cand: Call) -> bool:
    """Whether it is a swept case that a side refused, or in which the reference is not finite."""
    return REFUSED in ref.settings or NOT_FINITE in ref.settings or REFUSED in cand.settings


class FusedMatcher:
    """Pairs a kernel with the module, or the last of the modules, that it replaces.

    Only values can show that. A kernel that is wrong in every layer is found in its caller.
    """

    def __init__(self, reference: Side, candidate: Side, pairer: TensorPairer) -> None:
        self._sides = reference, candidate
        self._pairer = pairer

    def match(
        self, ref: list[Call], cand: list[Call], paired: Sequence[CallPair], window: Window
    ) -> list[CallPair]:
        if not any(call.is_kernel for call in (*ref, *cand)):
            return []
        inside = [
            grouped(calls, lambda call: call.parent)  # What a kernel replaces has its caller.
            for calls in (ref, cand)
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
