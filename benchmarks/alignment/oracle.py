"""Scores an alignment against the values of a correct float32 port, with no help from the aligner.

The weights are random or pretrained, so two tensors that hold the same values in the correct port
are the same quantity. A faulty port makes the same calls in the same order, so its pairs are
checked on the correct port's tensors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tracediff.align.model import Alignment, Pair
from tracediff.measure.view import View
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.stages import Stage

_SAME = 1e-4


@dataclass(frozen=True)
class Score:
    counterparts: int
    missed: Sequence[str]
    pairs: int
    wrong: Sequence[str]


class Oracle:
    def __init__(self, reference: Trace, correct: Trace) -> None:
        self._traces = reference, correct
        self._sorted = cache(_sorted_values)
        self._expected = [*self._weights(0), *self._weights(1), *self._activations()]

    def score(self, alignment: Alignment) -> Score:
        paired = {(side, e.id) for pair in alignment.pairs for side, e in enumerate(pair.entries)}
        missed = [
            name
            for side, entries, needed in self._expected
            for name in [e.label for e in entries if (side, e.id) not in paired][
                len(entries) - needed :
            ]
        ]
        wrong = [pair.reference.entry.label for pair in alignment.pairs if not self._is_right(pair)]
        total = sum(needed for _, _, needed in self._expected)
        return Score(total, missed, len(alignment.pairs), wrong)

    def _is_right(self, pair: Pair) -> bool:
        if not pair.is_measurable:
            return False
        correct = View(self._traces[1].by_id[pair.candidate.entry.id], pair.candidate.layout)
        ours, theirs = (view.read().astype(np.float64) for view in (pair.reference, correct))
        return _are_same(ours, theirs)

    def _weights(self, side: int) -> Iterator[tuple[int, list[Entry], int]]:
        """The weights all of whose values the other side has too. Tied ones count once."""
        ours, theirs = (
            [e for e in self._traces[n] if e.stage is Stage.PARAMETERS and "float" in e.dtype]
            for n in (side, 1 - side)
        )
        known = np.unique(np.concatenate([entry.read().reshape(-1) for entry in theirs]))
        ties: dict[object, list[Entry]] = {}
        for entry in ours:
            values = entry.read().reshape(-1)[:4096]
            if (known[np.searchsorted(known, values) % known.size] == values).all():
                ties.setdefault(entry.checksum, []).append(entry)
        return ((side, entries, 1) for entries in ties.values())

    def _activations(self) -> Iterator[tuple[int, list[Entry], int]]:
        """The main input and output of each call that turns the same values into the same values.

        Where wrappers repeat one call, as many count as the side with fewer has.
        """
        ours, theirs = ([c for c in t.calls.values() if self._main(t, c)] for t in self._traces)
        reference, correct = self._traces
        kinds: dict[tuple[int, ...], list[Call]] = {}
        for call in theirs:
            main = self._main(correct, call)
            found = (c.id for c in ours if all(map(self._match, self._main(reference, c), main)))
            kinds.setdefault(tuple(found), []).append(call)
        for likes, calls in kinds.items():
            for role in (0, 1) if likes else ():
                entries = [self._main(correct, call)[role] for call in calls]
                yield 1, entries, min(len(likes), len(calls))
        yield from self._time_steps(kinds.get((), []))

    def _time_steps(self, unmatched: Sequence[Call]) -> Iterator[tuple[int, list[Entry], int]]:
        """Calls that each do one time step of what the reference does in one call."""
        reference, correct = self._traces
        outputs = [main[1] for c in reference.calls.values() if (main := self._main(reference, c))]
        for path in dict.fromkeys(call.path for call in unmatched):
            steps = [self._main(correct, call) for call in unmatched if call.path == path]
            whole = np.sort(np.concatenate([self._sorted(output) for _, output in steps]))
            if len(steps) > 1 and any(_are_same(self._sorted(e), whole) for e in outputs):
                yield from ((1, [entry], 1) for step in steps for entry in step)

    def _match(self, ours: Entry, theirs: Entry) -> bool:
        if ours.size != theirs.size:
            return False
        a, b = self._sorted(ours), self._sorted(theirs)
        return _are_same(a[::64], b[::64]) and _are_same(a, b)

    @staticmethod
    def _main(trace: Trace, call: Call) -> list[Entry]:
        roles = (trace.tensors_of(call, role) for role in (Role.INPUT, Role.OUTPUT))
        main = [entries[0] for entries in roles if entries]
        return main if len(main) == 2 else []


def _sorted_values(entry: Entry) -> Any:
    return np.sort(entry.read().astype(np.float64), axis=None)


def _are_same(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and np.linalg.norm(a - b) <= _SAME * np.linalg.norm(a))
