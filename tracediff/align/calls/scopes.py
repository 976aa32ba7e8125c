"""Decides which root calls of a step are to be compared with which, and over which positions."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from tracediff.align.calls.batches import Batch, common_window
from tracediff.align.calls.generation import Generation
from tracediff.align.calls.kernels import lone_kernels, same_cases
from tracediff.align.calls.windows import WHOLE, Crop, Window
from tracediff.align.hand_rules import HandRules
from tracediff.align.model import Parting, Shortfall
from tracediff.align.side import ModuleKey, Side, module_key
from tracediff.align.tensors.masks import real_positions
from tracediff.config.settings import MaskRule
from tracediff.grouping import grouped
from tracediff.text import counted
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Role
from tracediff.trace.stages import Stage

_PADDING = re.compile("attention_mask|pad", re.IGNORECASE)


@dataclass(frozen=True)
class Scope:
    """Root calls whose trees are aligned together. One on each side is a pair itself."""

    reference: Sequence[Call]
    candidate: Sequence[Call]
    window: Window


class Scopes:
    def __init__(
        self,
        reference: Side,
        candidate: Side,
        same_model: set[tuple[str, str]],
        mask: MaskRule,
        rules: HandRules,
    ) -> None:
        self.partings: list[Parting] = []
        self.shortfalls: list[Shortfall] = []
        self._sides = reference, candidate
        self._same_model = same_model
        self._mask = mask
        self._rules = rules
        ours, theirs = ({e.step for e in s.trace if e.stage is Stage.LOSS} for s in self._sides)
        self._steps_with_a_loss = ours & theirs

    def of_step(self, step: int) -> Iterator[Scope]:
        roots = [side.roots(step) for side in self._sides]
        settled: list[set[ModuleKey]] = [set(), set()]
        for found in lone_kernels(roots[0], roots[1], self._rules):
            if isinstance(found, Shortfall):
                self.shortfalls.append(found)
                settled[0].add(module_key(found.call))
                continue
            for keys, call in zip(settled, found, strict=True):
                keys.add(module_key(call))
            yield Scope(found[:1], found[1:], Window(real=self._real(0, found[0])))
        ours, theirs = (
            grouped((call for call in calls if module_key(call) not in keys), module_key)
            for calls, keys in zip(roots, settled, strict=True)
        )
        for key in list(ours):
            partners = [other for other in theirs if self._are_partners(key, other)]
            if len(partners) == 1 and sum(self._are_partners(k, partners[0]) for k in ours) == 1:
                yield from self._of_model(ours.pop(key), theirs.pop(partners[0]))
        if len(ours) == len(theirs) == 1:
            yield from self._of_model(*ours.values(), *theirs.values())
        elif ours and theirs:
            rest = [[call for calls in side.values() for call in calls] for side in (ours, theirs)]
            yield Scope(rest[0], rest[1], Window(real=self._real(0, rest[0][0])))

    def _are_partners(self, ours: tuple[str, str], theirs: tuple[str, str]) -> bool:
        return (ours[0], theirs[0]) in self._same_model and not (ours[1] or theirs[1])

    def _of_model(self, ours: Sequence[Call], theirs: Sequence[Call]) -> Iterator[Scope]:
        for references, candidates in same_cases(ours, theirs):
            if candidates:
                yield from self._of_case(references, candidates)
            else:
                lacking = f"{references[0].case_text or 'a call'} of {references[0].root}"
                self.shortfalls.append(Shortfall(references[0], lacking))

    def _of_case(self, ours: Sequence[Call], theirs: Sequence[Call]) -> Iterator[Scope]:
        if generation := Generation.between(self._sides, ours, theirs):
            self.partings += filter(None, [generation.parting])
            self.shortfalls += filter(None, [generation.shortfall()])
            yield from (Scope([a], [b], window) for a, b, window in generation.windows(self._mask))
        elif len(ours) != len(theirs) and (batches := self._micro_batches(ours, theirs)):
            yield from batches
        else:
            if missing := ours[len(theirs) :]:
                lacking = f"{counted(len(missing), 'call')} of {missing[0].root}"
                self.shortfalls.append(Shortfall(missing[0], lacking))
            for a, b in zip(ours, theirs, strict=False):
                yield Scope([a], [b], self._window(a, b))

    def _micro_batches(self, ours: Sequence[Call], theirs: Sequence[Call]) -> list[Scope]:
        """The same batch, split into different numbers of calls."""
        spans = []
        for side, calls in zip(self._sides, (ours, theirs), strict=True):
            inputs = [side.main_tensor(call, Role.INPUT) for call in calls]
            sizes = [entry.shape[0] if entry and entry.shape else 0 for entry in inputs]
            spans.append(list(zip(calls, accumulate(sizes), sizes, strict=True)))
        if spans[0][-1][1] != spans[1][-1][1]:
            return []
        scopes = []
        for a, end_a, size_a in spans[0]:
            for b, end_b, size_b in spans[1]:
                first_a, first_b = end_a - size_a, end_b - size_b
                start, stop = max(first_a, first_b), min(end_a, end_b)
                if start < stop:
                    rows = (
                        Crop(size_a, start - first_a, stop - first_a),
                        Crop(size_b, start - first_b, stop - first_b),
                    )
                    scopes.append(Scope([a], [b], self._window(a, b, rows)))
        return scopes

    def _window(self, ours: Call, theirs: Call, rows: tuple[Crop, Crop] = (WHOLE, WHOLE)) -> Window:
        a, b = (
            Batch(side.main_tensor(call, Role.INPUT), self._real(n, call), rows[n])
            for n, (side, call) in enumerate(zip(self._sides, (ours, theirs), strict=True))
        )
        return common_window(a, b, has_loss=ours.step in self._steps_with_a_loss)

    def _real(self, side: int, call: Call) -> Array | None:
        main = self._sides[side].main_tensor(call, Role.INPUT)
        inputs = (
            entry for entry in self._sides[side].tensors(call, Role.INPUT) if entry is not main
        )
        if call.is_kernel and not self._mask.tensor:
            # A kernel's `mask` is as likely to be part of what it computes.
            inputs = (entry for entry in inputs if _PADDING.search(entry.slot))
        return real_positions(inputs, main.shape if main else None, self._mask)
