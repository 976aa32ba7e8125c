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


def line(outcome: Outcome) -> str:
    first, fault = outcome.first, outcome.case.fault
    if outcome.passed:
        return f"{'MISSED' if fault else 'ok':12}{outcome.case.name}: used {outcome.strain:.2f}"
    flaws = {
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
    judges["Best threshold on final results, with hindsight"] = _with_hindsight(outcomes)
    for name in RIVALS if outcomes[0].rivals_passed else ():
        judges[name] = lambda outcome, name=name: outcome.rivals_passed[name]  # type: ignore[misc]
    controls = [outcome for outcome in outcomes if outcome.case.fault is None]
    faults = [outcome for outcome in outcomes if outcome.case.fault]
    full = [outcome for outcome in faults if outcome.case.dtype == "float32"]
    half = [outcome for outcome in faults if outcome.case.dtype != "float32"]
    yield "| Judge | False alarms | float32 faults caught | Half-precision faults caught |"
    yield "|---|--:|--:|--:|"
    for name, passes in judges.items():
        shares = (share([not passes(o) for o in group]) for group in (controls, full, half))
        yield f"| {name} | {' | '.join(shares)} |"


def _diagnoses(outcomes: Sequence[Outcome]) -> Iterator[str]:
    caught = [outcome for outcome in outcomes if outcome.case.fault and not outcome.passed]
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
