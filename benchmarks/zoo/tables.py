"""The results in words: a table of counts, and a line for each pair that needs a look."""

from collections import Counter
from collections.abc import Iterator, Sequence

from benchmarks.zoo.results import CHECK, COMPARE, NOISE, WAYS, Outcome, Pair

_COLUMNS = (
    "Correct pairs",
    "False alarms",
    "Undecided",
    "Faults",
    "Caught",
    "In the right module",
    "Undecided",
    "Missed",
    "Crashes",
)


def summary(pairs: Sequence[Pair], unbuilt: int) -> Iterator[str]:
    judged = [pair for pair in pairs if not pair.skipped]
    architectures = {(pair.seed, pair.architecture) for pair in pairs}
    yield (
        f"Architectures: {len(architectures)}, and {unbuilt} that could not be built. "
        f"Pairs: {len(judged)}, and {len(pairs) - len(judged)} that could not be made."
    )
    yield ""
    yield from _table(judged)
    if lines := list(_wrong_or_undecided(judged)):
        yield ""
        yield from lines


def progress_line(pair: Pair) -> str:
    outcomes = ", ".join(f"{way} {pair.outcome(way)}" for way in pair.answers)
    return f"{pair.architecture} {pair.kind}: {pair.skipped or outcomes}"


def _table(pairs: Sequence[Pair]) -> Iterator[str]:
    """`check` gets the pairs that `compare` finds hard, so only its random fifth gives a rate."""
    rows = (
        ("compare", COMPARE, pairs),
        ("compare, with --noise", NOISE, pairs),
        ("check, all that it ran on", CHECK, pairs),
        ("check, a random fifth", CHECK, [pair for pair in pairs if pair.is_sampled]),
    )
    yield f"| Judged by | Precision | {' | '.join(_COLUMNS)} |"
    yield f"|---|---|{'--:|' * len(_COLUMNS)}"
    for title, way, chosen in rows:
        for precision, is_half in (("float32", False), ("half", True)):
            group = [pair for pair in chosen if way in pair.answers and pair.is_half == is_half]
            if group:
                yield f"| {title} | {precision} | {' | '.join(map(str, _counts(group, way)))} |"


def _counts(pairs: Sequence[Pair], way: str) -> list[int]:
    correct = Counter(pair.outcome(way) for pair in pairs if not pair.fault)
    faulty = Counter(pair.outcome(way) for pair in pairs if pair.fault)
    caught = [pair.answers[way] for pair in pairs if pair.outcome(way) is Outcome.CAUGHT]
    return [
        correct.total(),
        correct[Outcome.FALSE_ALARM],
        correct[Outcome.UNDECIDED],
        faulty.total(),
        faulty[Outcome.CAUGHT],
        sum(answer.first is not None and answer.first.is_at_fault for answer in caught),
        faulty[Outcome.UNDECIDED],
        faulty[Outcome.MISSED],
        correct[Outcome.CRASHED] + faulty[Outcome.CRASHED],
    ]


def _wrong_or_undecided(pairs: Sequence[Pair]) -> Iterator[str]:
    """Each line ends with the headline of the last way that was not right."""
    for pair in pairs:
        ways = [way for way in WAYS if way in pair.answers]
        if wrong := [way for way in ways if not pair.outcome(way).is_right]:
            moved = "not finite" if pair.moved is None else f"{pair.moved:.1e}"
            facts = f"seed {pair.seed}, moved {moved}"
            if pair.fault:
                facts += f", {pair.fault} alone {pair.effect:.1e}"
            yield f"{progress_line(pair)} ({facts}) {pair.answers[wrong[-1]].headline}"
