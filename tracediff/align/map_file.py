"""Writes an alignment as a config file that the user can read, edit and compare with."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from tracediff.align.model import Alignment, Pair, PairKind
from tracediff.align.names import without_numbers
from tracediff.align.side import belongs_to_weight
from tracediff.grouping import grouped
from tracediff.measure.layouts import Layout, as_written
from tracediff.text import counted, printable
from tracediff.trace.model import Role

_NUMBER = re.compile(r"(?<![\d-])(0|[1-9]\d*)(?!\d)")
_VARIABLES = "nm"
_SEPARATOR = "\0"
MAP_START = "# How tracediff pairs "
_HEADER = (
    MAP_START
    + """\
{reference} with {candidate}.
# Edit it, and pass it to `tracediff compare --config`. Its rules win over inference, and what
# they leave out is still inferred."""
)
_PATTERN_SYNTAX = re.compile(r"[*{}\0]")


@dataclass(frozen=True, eq=False)
class RuleLine:
    """A name of the reference, and the texts that go with it."""

    name: str
    texts: tuple[str, ...]
    remark: str
    count: int = 1


def merged_into_patterns(lines: Sequence[RuleLine], all_names: Sequence[str]) -> list[RuleLine]:
    """The rule lines, with those that differ only in layer numbers merged into patterns.

    A pattern is used only if it holds for every one of `all_names` that it matches.
    """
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
                pattern = RuleLine(template, texts, covered[0].remark, len(covered))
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


def _split(line: RuleLine) -> tuple[str, ...]:
    return tuple(_NUMBER.split(_SEPARATOR.join(line.texts)))


def _fitted(lines: Sequence[RuleLine], values: Sequence[list[int]]) -> tuple[str, ...] | None:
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


def map_file(alignment: Alignment) -> str:
    trace = alignment.reference
    weights = [entry.path for entry in trace if belongs_to_weight(entry)]
    named = [entry.name for entry in trace if entry.role is Role.NAMED]
    # A rule for some parts of a weight would say that the rest needs no partner.
    lone = {item.entry for item in alignment.unpaired}
    whole = (pair for pair in alignment.weights if pair.reference.entry not in lone)
    sections = {
        "Weights. A layout holds for the gradient, the optimizer state and the update too.": _rules(
            list(map(_weight_line, whole)), weights
        ),
        "Modules.": _rules(_module_lines(alignment), [call.path for call in trace.calls.values()]),
        "Tensors named by hand.": _rules(_named_lines(alignment), named),
        "Left unpaired.": list(_unpaired(alignment)),
    }
    paths = {"reference": printable(trace.path), "candidate": printable(alignment.candidate.path)}
    parts = [f"# ---- {title}\n" + "\n".join(body) for title, body in sections.items() if body]
    return "\n\n".join([_HEADER.format(**paths), *parts]) + "\n"


def _weight_line(pair: Pair) -> RuleLine:
    layouts = [_layout(view.layout) for view in (pair.reference, pair.candidate)]
    if pair.kind is PairKind.REORDERED_CHANNELS:
        layouts = ["", ""]  # Inference must see the reordering, to apply it to the outputs too.
    return RuleLine(pair.reference.entry.path, (pair.candidate.entry.path, *layouts), pair.evidence)


def _module_lines(alignment: Alignment) -> list[RuleLine]:
    """The rule lines for the modules that pair one to one.

    A fused or scanned module is left out, since its pairing follows from its weights.
    """
    paths = {(ref.path, cand.path): why for ref, cand, why in alignment.calls}
    ref_count, cand_count = (Counter(key[side] for key in paths) for side in (0, 1))
    return [
        RuleLine(ref, (cand, "", ""), why)
        for (ref, cand), why in paths.items()
        if ref and cand and ref_count[ref] == cand_count[cand] == 1
    ]


def _named_lines(alignment: Alignment) -> list[RuleLine]:
    lines = []
    for pair in alignment.pairs:
        ref, cand = pair.entries
        if Role.NAMED in (ref.role, cand.role) and not belongs_to_weight(ref):
            layouts = (_layout(view.layout) for view in (pair.reference, pair.candidate))
            lines.append(RuleLine(ref.name, (cand.name, *layouts), pair.evidence))
    return lines


def _rules(lines: Sequence[RuleLine], all_names: Sequence[str]) -> list[str]:
    distinct = {(line.name, line.texts): line for line in lines}.values()
    plain = [line for line in distinct if not _PATTERN_SYNTAX.search(line.name + line.texts[0])]
    return list(map(_rule, merged_into_patterns(plain, all_names)))


def _rule(line: RuleLine) -> str:
    candidate, *layouts = line.texts
    times = f", {line.count} times" if line.count > 1 else ""
    rule = [
        f"\n[[pair]]  # {printable(line.remark)}{times}",
        f"reference = {_string(line.name)}",
        f"candidate = {_string(candidate)}",
    ]
    for side, layout in zip(("reference", "candidate"), layouts, strict=True):
        if layout:
            rule.append(f"{side}_layout = [{re.sub(r'{[^= }]+}', _quoted, layout)}]")
    return "\n".join(rule)


def _layout(layout: Layout) -> str:
    return ", ".join(f"{{ {name} = {numbers} }}" for name, numbers in map(as_written, layout))


def _unpaired(alignment: Alignment) -> Iterator[str]:
    kinds = grouped(alignment.unpaired, lambda u: (u.side, without_numbers(u.entry.name), u.reason))
    for (side, _, reason), items in kinds.items():
        more = f" and {counted(len(items) - 1, 'other')} like it" if len(items) > 1 else ""
        yield printable(f"# {side}: {items[0].entry.name}{more}: {reason}")


def _quoted(placeholder: re.Match[str]) -> str:
    return f'"{placeholder[0]}"'


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
