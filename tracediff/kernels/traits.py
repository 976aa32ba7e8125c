"""Finds what the failing cases have in common, and the passing ones lack."""

from collections.abc import Callable, Iterator, Sequence
from itertools import combinations

from tracediff.kernels.cases import Case, Cases
from tracediff.kernels.trials import CaseResult, Ending
from tracediff.kernels.values import VALUES

Trait = tuple[str, Callable[[Case], bool]]
_TILES = [2**power for power in range(1, 11)]
_LEAST_SHARE = 0.7
"""Of the cases that have the traits, the share that must fail. Odd values can hide a fault."""


def shared_by_failures(trials: Sequence[CaseResult], cases: Cases) -> str | None:
    """Such as `x.shape[1] is no multiple of 16`. One trait is preferred to two."""
    failing = [trial.case for trial in trials if trial.has_failed]
    passing = [trial.case for trial in trials if trial.ending is Ending.PASSED]
    traits = [trait for trait in _traits(failing, cases) if all(map(trait[1], failing))]
    traits = [trait for trait in traits if not all(map(trait[1], passing))]
    options = [*([trait] for trait in traits), *map(list, combinations(traits, 2))]

    def exceptions(option: Sequence[Trait]) -> int:
        return sum(all(holds(case) for _, holds in option) for case in passing)

    best = min(options, key=lambda option: exceptions(option) + len(option), default=None)
    if best is None:
        return None
    # An odd value in one argument may show the fault at only some sizes.
    is_telling = len(failing) >= _LEAST_SHARE * (len(failing) + exceptions(best))
    is_few = exceptions(best) <= (1 - _LEAST_SHARE) * len(passing)
    return " and ".join(text for text, _ in best) if is_telling or is_few else None


def _traits(failing: Sequence[Case], cases: Cases) -> Iterator[Trait]:
    first = failing[0]
    if first.variation:
        own = first.variation, first.target
        yield cases.variation_text(first), lambda case: (case.variation, case.target) == own
        kinds = list(dict.fromkeys(case.variation for case in failing))
        if all(kinds):
            what = "the values are" if first.variation in VALUES else "an argument is"
            yield f"{what} {' or '.join(kinds)}", lambda case: case.variation in kinds
    if first.dtype:
        yield f"the type is {first.dtype}", lambda case: case.dtype == first.dtype
    for old, name in cases.example.axes.items():
        yield from _of_axis(name, old, failing)


def _of_axis(name: str, old: int, failing: Sequence[Case]) -> Iterator[Trait]:
    def size(case: Case) -> int:
        return dict(case.sizes).get(old, old)

    low, high = min(map(size, failing)), max(map(size, failing))
    if low == high:
        yield f"{name} is {low}", lambda case: size(case) == low
        return
    tiles = [tile for tile in _TILES if all(size(case) % tile for case in failing)]
    if tiles and tiles[0] < high:
        yield f"{name} is no multiple of {tiles[0]}", lambda case: bool(size(case) % tiles[0])
    yield f"{name} is over {low - 1}", lambda case: size(case) >= low
    yield f"{name} is under {high + 1}", lambda case: size(case) <= high
