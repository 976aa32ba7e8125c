"""The cases of a sweep over inputs: which fail, and what sets those apart."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

from tracediff.grouping import grouped
from tracediff.judge.model import Judgement, Ruling, Verdict
from tracediff.trace.model import CASE, Call, Role

_MOST_TRAITS_NAMED = 2
_MOST_VALUES_NAMED = 3

Traits = Mapping[str, Any]


@dataclass(frozen=True)
class CaseRow:
    """The calls that share their labels, or one call of a kernel that has none."""

    root: str
    """The first kernel or model that differs, or else the first."""
    name: str
    labels: Traits
    traits: Traits
    """What else may vary: the settings, and the sizes and types of the inputs."""
    verdict: Verdict
    culprit: Ruling | None


def cases_of(judgement: Judgement) -> list[CaseRow]:
    trace = judgement.alignment.reference
    if not any(map(_is_case, trace.calls.values())):
        return []
    by_root = grouped(
        (ruling for ruling in judgement.rulings if ruling.entry.call is not None),
        lambda ruling: trace.root_of(ruling.entry.call),
    )
    roots = grouped(filter(_is_case, by_root), lambda root: root.case_text or root.id)
    cases = [_case(judgement, {call: by_root[call] for call in calls}) for calls in roots.values()]
    return cases if len(cases) > 1 else []


def in_common(cases: Sequence[CaseRow]) -> str | None:
    """What is true of every case that fails, and of no other."""
    failing = [case for case in cases if case.verdict is Verdict.FAIL]
    roots = {case.root for case in failing}
    # Unlabelled calls of another kernel say nothing about this one.
    alike = (case for case in cases if case.labels or case.root in roots)
    passing = [case for case in alike if case.verdict is Verdict.PASS]
    if not (failing and passing):
        return None
    labels = [case.labels for case in failing], [case.labels for case in passing]
    traits = [case.traits for case in failing], [case.traits for case in passing]
    for found in (_alone(*labels), _alone(*traits), _together(*labels), _together(*traits)):
        if named := list(islice(found, _MOST_TRAITS_NAMED)):
            return "; or ".join(named)
    return None


def _is_case(call: Call) -> bool:
    return call.parent is None and (call.is_kernel or bool(call.case))


def _case(judgement: Judgement, calls: Mapping[Call, Sequence[Ruling]]) -> CaseRow:
    trace = judgement.alignment.reference
    differing = (
        (call, r) for call, rulings in calls.items() for r in rulings if not r.status.agrees
    )
    root, culprit = next(differing, (next(iter(calls)), None))
    traits = {key: value for key, value in root.settings.items() if not key.startswith(CASE)}
    for entry in trace.tensors_of(root, Role.INPUT):
        argument = entry.slot or "input"
        traits[f"{argument}.dtype"] = entry.dtype
        traits |= {f"{argument}.shape[{axis}]": size for axis, size in enumerate(entry.shape)}
    return CaseRow(
        root=root.path or root.type,
        name=root.case_text or f"call {root.occurrence + 1}",
        labels=root.case,
        traits=traits,
        verdict=judgement.ledger.of_values(r.entry for own in calls.values() for r in own).verdict,
        culprit=culprit,
    )


def _alone(failing: Sequence[Traits], passing: Sequence[Traits]) -> Iterator[str]:
    for key in failing[0]:
        bad, good = ([traits.get(key) for traits in group] for group in (failing, passing))
        if not any(value in good for value in bad):
            yield from _rules(key, bad, good)


def _rules(key: str, bad: Sequence[Any], good: Sequence[Any]) -> Iterator[str]:
    values = list(dict.fromkeys(map(str, bad)))
    if len(values) > 1 and all(type(value) is int for value in (*bad, *good)):
        tile = math.gcd(*good)
        tile &= -tile  # Tiles are powers of two.
        if tile > 1 and all(value % tile for value in bad):
            yield f"{key} is no multiple of {tile}"
        if min(bad) > max(good):
            yield f"{key} is over {max(good)}"
        if max(bad) < min(good):
            yield f"{key} is under {min(good)}"
    # A value that each case has to itself, as a seed may be, explains nothing.
    if len(values) == 1 or len(values) < min(len(bad), _MOST_VALUES_NAMED + 1):
        yield f"{key}={' or '.join(values)}"


def _together(failing: Sequence[Traits], passing: Sequence[Traits]) -> Iterator[str]:
    shared = [(k, v) for k, v in failing[0].items() if all(t.get(k) == v for t in failing)]
    for both in combinations(shared, 2):
        if not any(all(traits.get(key) == value for key, value in both) for traits in passing):
            yield " and ".join(f"{key}={value}" for key, value in both)
