"""The benchmark's results as Markdown."""

from collections.abc import Callable, Iterator, Sequence

from benchmarks.faults.rivals import RIVALS
from benchmarks.faults.running import Outcome

Passes = Callable[[Outcome], bool]


def tables(outcomes: Sequence[Outcome]) -> Iterator[str]:
    held_out = [outcome for outcome in outcomes if outcome.case.held_out]
    for title, chosen in (("All cases", outcomes), ("Held out", held_out)):
        if chosen:
            yield f"\n{title}:\n"
            yield from _verdicts(chosen)
            yield from _diagnoses(chosen)
    if sketched := [outcome.sketched for outcome in outcomes if outcome.sketched]:
        yield "\nWith a sketch of the reference:"
        yield from _diagnoses(sketched)
        yield from _lost_by_sketches(outcomes)


def lines(outcome: Outcome) -> Iterator[str]:
    yield line(outcome)
    if outcome.sketched:
        yield f"  sketch: {line(outcome.sketched)}"


def line(outcome: Outcome) -> str:
    first, fault = outcome.first, outcome.case.fault
    if outcome.passed:
        return f"{'MISSED' if fault else 'ok':12}{outcome.case.name}: used {outcome.share:.2f}"
    flaws = {
        "UNDECIDED": outcome.is_inconclusive,
        "FALSE ALARM": fault is None,
        "MISPLACED": not outcome.is_located,
        "WRONG CAUSE": outcome.has_wrong_cause,
        "no cause": not outcome.has_right_cause,
    }
    label = next((flaw for flaw, applies in flaws.items() if applies), "ok")
    found = (
        f"{first.stage} {first.step} {first.reference} ({first.kind})" if first else "inconclusive"
    )
    return f"{label:12}{outcome.case.name}: {found}"


def _verdicts(outcomes: Sequence[Outcome]) -> Iterator[str]:
    judges: dict[str, Passes] = {"**tracediff**": lambda outcome: outcome.passed}
    if outcomes[0].sketched:
        judges["tracediff, from a sketch"] = _from_sketch
    judges["Best threshold on final results, with hindsight"] = _with_hindsight(outcomes)
    for name in RIVALS if outcomes[0].rivals_passed else ():
        judges[name] = lambda outcome, name=name: outcome.rivals_passed[name]  # type: ignore[misc]
    controls = [outcome for outcome in outcomes if outcome.case.fault is None]
    faults = [outcome for outcome in outcomes if outcome.case.fault]
    full = [outcome for outcome in faults if outcome.case.dtype == "float32"]
    half = [outcome for outcome in faults if outcome.case.dtype != "float32"]
    yield "| Judge | False alarms | float32 faults caught | Faults caught in fewer bits |"
    yield "|---|--:|--:|--:|"
    for name, passes in judges.items():
        shares = (share([not passes(o) for o in group]) for group in (controls, full, half))
        yield f"| {name} | {' | '.join(shares)} |"


def _from_sketch(outcome: Outcome) -> bool:
    """A comparison that a sketch leaves undecided raises no alarm, and catches nothing."""
    assert outcome.sketched is not None
    return not _fails(outcome.sketched)


def _fails(outcome: Outcome) -> bool:
    return not (outcome.passed or outcome.is_inconclusive)


def _lost_by_sketches(outcomes: Sequence[Outcome]) -> Iterator[str]:
    lost: dict[str, list[str]] = {}
    for full in outcomes:
        if (sketched := full.sketched) and (kind := _loss(full, sketched)):
            lost.setdefault(kind, []).append(f"`{full.case.name}`")
    if lost:
        yield "\n| What a sketch loses | Count | Cases |"
        yield "|---|--:|---|"
        yield from (
            f"| {kind} | {len(names)} | {', '.join(names)} |" for kind, names in lost.items()
        )


def _loss(full: Outcome, sketched: Outcome) -> str | None:
    if sketched.is_inconclusive and not full.is_inconclusive:
        return "Undecided"
    if full.case.fault is None:
        return "A false alarm" if full.passed and not sketched.passed else None
    if sketched.passed:
        return None if full.passed else "The fault is missed"
    return "The fault is misplaced" if full.is_located and not sketched.is_located else None


def _diagnoses(outcomes: Sequence[Outcome]) -> Iterator[str]:
    caught = [outcome for outcome in outcomes if outcome.case.fault and _fails(outcome)]
    yield (
        f"\nOf the faults caught, {share([o.is_located for o in caught])} are in the right stage "
        f"and module; {share([o.has_right_cause for o in caught])} get the right cause, and "
        f"{share([o.has_wrong_cause for o in caught])} a wrong one."
    )


def _with_hindsight(outcomes: Sequence[Outcome]) -> Passes:
    """For each type, the lowest threshold that passes all of these very controls."""
    limits: dict[str, float] = {}
    for outcome in outcomes:
        if outcome.case.fault is None:
            limits[outcome.case.dtype] = max(limits.get(outcome.case.dtype, 0), outcome.final_error)
    return lambda outcome: outcome.final_error <= limits.get(outcome.case.dtype, 0.0)


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.0%})"
