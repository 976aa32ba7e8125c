"""Folds pairs of names that differ only in their numbers into one pattern."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from tracediff.grouping import grouped

_NUMBER = re.compile(r"(?<![\d-])(0|[1-9]\d*)(?!\d)")
_VARIABLES = "nm"
_SEPARATOR = "\0"


@dataclass(frozen=True, eq=False)
class Line:
    """A name of the reference, and the texts that go with it."""

    name: str
    texts: tuple[str, ...]
    remark: str
    count: int = 1


def folded(lines: Sequence[Line], all_names: Sequence[str]) -> list[Line]:
    """A pattern is used only if it holds for every one of `all_names` that it matches."""
    matches = grouped(
        ((template, name) for name in dict.fromkeys(all_names) for template, _ in _templates(name)),
        lambda item: item[0],
    )
    # The parts of a fused weight share its name, and are told apart by their order.
    parts = {
        line: part
        for same_name in grouped(lines, lambda line: line.name).values()
        for part, line in enumerate(same_name)
    }
    options = grouped(
        ((template, line, values) for line in lines for template, values in _templates(line.name)),
        lambda item: (item[0], parts[item[1]], _split(item[1])[0::2]),
    )
    result = {line: line for line in lines}
    for (template, *_), members in sorted(options.items(), key=_most_general_first):
        covered = [line for _, line, _ in members]
        is_free = all(result[line] is line for line in covered)
        if is_free and 1 < len(covered) == len(matches[template]):
            texts = _fitted(covered, [values for _, _, values in members])
            if texts is not None:
                pattern = Line(template, texts, covered[0].remark, len(covered))
                result |= dict.fromkeys(covered, pattern)
    return list(dict.fromkeys(result.values()))


def _most_general_first(
    option: tuple[tuple[str, int, object], Sequence[object]],
) -> tuple[int, int]:
    (template, *_), members = option
    return -len(members), template.count("{")


def _templates(name: str) -> Iterator[tuple[str, list[int]]]:
    """The name with one or two of its numbers made variables, and the values that they have."""
    pieces = _NUMBER.split(name)
    for count in range(1, len(_VARIABLES) + 1):
        for places in combinations(range(1, len(pieces), 2), count):
            variables = {place: f"{{{v}}}" for place, v in zip(places, _VARIABLES, strict=False)}
            template = "".join(variables.get(place, piece) for place, piece in enumerate(pieces))
            yield template, [int(pieces[place]) for place in places]


def _split(line: Line) -> tuple[str, ...]:
    return tuple(_NUMBER.split(_SEPARATOR.join(line.texts)))


def _fitted(lines: Sequence[Line], values: Sequence[list[int]]) -> tuple[str, ...] | None:
    pieces = []
    for column in zip(*map(_split, lines), strict=True):
        piece = column[0] if len(set(column)) == 1 else _formula(list(map(int, column)), values)
        if piece is None:
            return None
        pieces.append(piece)
    return tuple("".join(pieces).split(_SEPARATOR))


def _formula(numbers: list[int], values: Sequence[list[int]]) -> str | None:
    for variable, given in zip(_VARIABLES, zip(*values, strict=True), strict=False):
        span = max(given) - min(given)
        factor = (max(numbers) - min(numbers)) // span if span else 0
        offsets = {number - factor * value for number, value in zip(numbers, given, strict=True)}
        if factor and len(offsets) == 1:
            offset = offsets.pop()
            scaled = f"{factor}*{variable}" if factor > 1 else variable
            return f"{{{scaled}{offset:+}}}" if offset else f"{{{scaled}}}"
    return None
