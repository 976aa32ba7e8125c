"""Writes an alignment as a config file that the user can read, edit and compare with."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tracediff.align.model import Alignment, Pair
from tracediff.align.names import without_numbers
from tracediff.align.patterns import Line, folded
from tracediff.align.side import belongs_to_weight
from tracediff.align.weights.weight_layouts import REORDERED
from tracediff.grouping import grouped
from tracediff.measure.layouts import Layout, as_written
from tracediff.text import counted, printable
from tracediff.trace.model import Role

MAP_START = "# How tracediff pairs "
_HEADER = (
    MAP_START
    + """\
{reference} with {candidate}.
# Edit it, and pass it to `tracediff compare --config`. Its rules win over inference, and what
# they leave out is still inferred."""
)
_PATTERN_SYNTAX = re.compile(r"[*{}\0]")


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


def _weight_line(pair: Pair) -> Line:
    layouts = [_layout(view.layout) for view in (pair.reference, pair.candidate)]
    if pair.evidence.endswith(REORDERED):
        layouts = ["", ""]  # Inference must see the reordering, to apply it to the outputs too.
    return Line(pair.reference.entry.path, (pair.candidate.entry.path, *layouts), pair.evidence)


def _module_lines(alignment: Alignment) -> list[Line]:
    """A module that stands for several, being fused or scanned, follows from its weights."""
    paths = {(ours.path, theirs.path): why for ours, theirs, why in alignment.calls}
    ours_count, theirs_count = (Counter(key[side] for key in paths) for side in (0, 1))
    return [
        Line(ours, (theirs, "", ""), why)
        for (ours, theirs), why in paths.items()
        if ours and theirs and ours_count[ours] == theirs_count[theirs] == 1
    ]


def _named_lines(alignment: Alignment) -> list[Line]:
    lines = []
    for pair in alignment.pairs:
        ours, theirs = pair.entries
        if Role.NAMED in (ours.role, theirs.role) and not belongs_to_weight(ours):
            layouts = (_layout(view.layout) for view in (pair.reference, pair.candidate))
            lines.append(Line(ours.name, (theirs.name, *layouts), pair.evidence))
    return lines


def _rules(lines: Sequence[Line], all_names: Sequence[str]) -> list[str]:
    distinct = {(line.name, line.texts): line for line in lines}.values()
    plain = [line for line in distinct if not _PATTERN_SYNTAX.search(line.name + line.texts[0])]
    return list(map(_rule, folded(plain, all_names)))


def _rule(line: Line) -> str:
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
