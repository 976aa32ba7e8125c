"""Finds the results that two programs mean to be equal: by their name, key, file or label."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import PurePath

from tracediff.align.side import Side
from tracediff.grouping import grouped
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import PRINTED, UNLABELLED, Entry, Outlet, Role


def namesakes(
    ref: Sequence[Entry], cand: Sequence[Entry], *, runs_alike: bool
) -> Iterator[tuple[Entry, Entry, str]]:
    """Each two results with one intent, and what states it.

    `runs_alike` says that both programs ran their models on batches of the same shapes.
    """
    taken: set[Entry] = set()
    namesake_files = [{_file(e) for e in side if "/" in _file(e)} for side in (ref, cand)]
    ambiguous = {PurePath(file).name for file in namesake_files[0] ^ namesake_files[1]}
    ref, cand = ([e for e in side if _file(e) not in ambiguous] for side in (ref, cand))
    places = [Counter(map(_line, side)) for side in (ref, cand)]
    for why, key in _STATEMENTS_OF_INTENT:
        a, b = (grouped((e for e in side if e not in taken), key) for side in (ref, cand))
        found = [(a[k][0], b[k][0]) for k in a if k and len(a[k]) == len(b.get(k, ())) == 1]
        taken.update(entry for both in found for entry in both)
        unlike = {_line(x) for x, y in found if _counts_other_steps(x, y)}
        unlike |= {_line(x) for x, y in found if places[0][_line(x)] != places[1][_line(y)]}
        for x, y in found:
            is_same_work = runs_alike and x.code == y.code
            if is_same_work or (_line(x) not in unlike and _states_intent(x, y)):
                yield x, y, why
    yield from _only_prints([*filter(is_printed, ref)], [*filter(is_printed, cand)], taken)


def have_like_runs(reference: Side, candidate: Side) -> bool:
    """Whether their models returned the same amounts, so that their loops went round alike."""
    ref, cand = (
        Counter(
            output.size
            for call in side.children.get(None, ())
            if (output := side.main_tensor(call, Role.OUTPUT))
        )
        for side in (reference, candidate)
    )
    return ref == cand


def is_printed(entry: Entry) -> bool:
    return entry.slot.startswith(PRINTED)


def _file(entry: Entry) -> str:
    """Its name. That has the folder too, if an earlier file of another folder had the name."""
    return entry.slot.partition(":")[0] if entry.outlet is Outlet.FILE else ""


def _name(entry: Entry) -> Hashable:
    return entry.outlet is Outlet.FILE, entry.slot


def _key(entry: Entry) -> Hashable:
    """Its name inside its container or file. That is weaker, so it takes the same size too."""
    if is_printed(entry) or entry.resolution or entry.outlet is Outlet.LOOP:
        return None
    if entry.outlet is Outlet.FILE:
        key = entry.slot.partition(":")[2] or PurePath(entry.slot).stem
    else:
        key = entry.slot.partition(".")[2] or entry.slot
    return (key, entry.size) if key[:1].isalpha() or key[-1:].isalpha() else None


def _saved_key(entry: Entry) -> Hashable:
    """The `_key` of a result that was saved to a file, or None for any other.

    It is tried first, since a saved value is often also held in a variable under the same key.
    """
    return _key(entry) if entry.outlet is Outlet.FILE else None


_STATEMENTS_OF_INTENT: Sequence[tuple[str, Callable[[Entry], Hashable]]] = (
    ("results with the same name", _name),
    ("results with the same key", _saved_key),
    ("results with the same key", _key),
)


def _states_intent(a: Entry, b: Entry) -> bool:
    """Whether two results' shared name shows that they are meant to be equal.

    It does not for a loop's leftover variables, or for prints of different lengths.
    """
    return Outlet.LOOP not in (a.outlet, b.outlet) and (a.size == b.size or not is_printed(a))


def _line(entry: Entry) -> str:
    """What the numbers on one printed line have in common. Any other result stands alone."""
    return entry.slot.partition(".")[0] if is_printed(entry) else entry.slot


def _counts_other_steps(a: Entry, b: Entry) -> bool:
    """Whether each is a rising count on printed lines, and the two differ, as `step 9` from 10."""
    if not (is_printed(a) and a.size > 1 and _is_exact(a) and a.checksum != b.checksum):
        return False
    return all(
        e.size == len(values := e.read()) and (values[1:] > values[:-1]).all() for e in (a, b)
    )


def _only_prints(
    ref: Sequence[Entry], cand: Sequence[Entry], taken: set[Entry]
) -> Iterator[tuple[Entry, Entry, str]]:
    """The arrays of each side's one print, if they are alike in their count, sizes and types."""
    forms = [[(e.size, _is_exact(e)) for e in side] for side in (ref, cand)]
    are_alone = all(len({e.code for e in side}) == 1 for side in (ref, cand))
    is_plain = all(
        e.size > 1 and e.outlet is Outlet.PRINT and e.slot.startswith(UNLABELLED)
        for e in (*ref, *cand)
    )
    if are_alone and is_plain and forms[0] == forms[1] and taken.isdisjoint(ref):
        yield from ((a, b, "all that each side prints") for a, b in zip(ref, cand, strict=True))


def _is_exact(entry: Entry) -> bool:
    return dtype_named(entry.dtype).is_exact
