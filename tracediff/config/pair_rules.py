"""Hand-written rules that say which tensors pair, and in what layout."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any

from tracediff.config import tables
from tracediff.errors import TracediffError
from tracediff.measure.layouts import STEPS, Layout, Slice, step_of

_KEYS = ("reference", "candidate", "reference_layout", "candidate_layout")
_PLACEHOLDER = re.compile(r"\*|\{ *(?:(\d+) *\* *)?([A-Za-z]\w*) *([+-] *\d+)? *\}", re.ASCII)
_STEP_HELP = (
    "{permute = [1, 0]}, {reshape = [8, -1]}, {flip = [2]} or {slice = [AXIS, START, STOP]}"
)

RawLayout = tuple[tuple[str, tuple[int | str, ...]], ...]


@dataclass(frozen=True)
class Counterpart:
    """What a rule says about one name of the reference."""

    rule: "PairRule"
    name: str
    reference_layout: Layout
    candidate_layout: Layout

    @property
    def gives_layout(self) -> bool:
        return self.rule.gives_layout

    @property
    def slices_reference(self) -> bool:
        return any(isinstance(step, Slice) for step in self.reference_layout)


@dataclass(frozen=True, eq=False)
class PairRule:
    """`*` stands for any text and `{n}` for a number, which may be used as in `{2*n+1}`."""

    reference: str
    candidate: str
    reference_layout: RawLayout
    candidate_layout: RawLayout
    gives_layout: bool

    @classmethod
    def of(cls, value: Any) -> "PairRule":
        given = tables.table(value, "[[pair]]", _KEYS)
        if "reference" not in given:
            raise TracediffError("a [[pair]] needs `reference`: the name or pattern to pair.")
        reference = tables.text(given["reference"], "`reference` in [[pair]]")
        rule = cls(
            reference,
            tables.text(given.get("candidate", reference), f"`candidate` of {reference!r}"),
            _raw_layout(given.get("reference_layout", []), reference),
            _raw_layout(given.get("candidate_layout", []), reference),
            gives_layout="reference_layout" in given or "candidate_layout" in given,
        )
        rule._check_placeholders()
        return rule

    def counterpart(self, name: str) -> Counterpart | None:
        if (match := self._regex.fullmatch(name)) is None:
            return None
        found = match.groupdict()
        return Counterpart(
            self,
            _fill(self.candidate, found),
            _layout(self.reference_layout, found),
            _layout(self.candidate_layout, found),
        )

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        pattern, end, stars = "", 0, 0
        for match in _PLACEHOLDER.finditer(self.reference):
            pattern += re.escape(self.reference[end : match.start()])
            end = match.end()
            if match[0] == "*":
                pattern, stars = f"{pattern}(?P<_{stars}>.*)", stars + 1
            elif match[1] or match[3]:
                raise TracediffError(f"{self}: arithmetic belongs on the candidate's side.")
            else:
                seen = f"(?P<{match[2]}>" in pattern
                pattern += f"(?P={match[2]})" if seen else f"(?P<{match[2]}>[0-9]{{1,18}})"
        return re.compile(pattern + re.escape(self.reference[end:]), re.DOTALL)

    def _check_placeholders(self) -> None:
        for template in (self.reference, self.candidate):
            if set(_PLACEHOLDER.sub("", template)) & set("{}"):
                raise TracediffError(
                    f"cannot read the braces in {template!r}. Write {{n}}, {{n+1}} or {{2*n+1}}."
                )
        # A `*` may match text, so it can never stand for a number.
        found = {name: "text" if name[0] == "_" else "1" for name in self._regex.groupindex}
        try:
            _fill(self.candidate, found)
            _layout(self.reference_layout + self.candidate_layout, found)
        except (KeyError, ValueError):
            raise TracediffError(
                f"{self} uses a placeholder that `reference` does not have, or text where a "
                "number belongs. Every `*` and `{n}` must first appear in `reference`."
            ) from None

    def __str__(self) -> str:
        return f"the [[pair]] for {self.reference!r}"


def _raw_layout(value: Any, name: str) -> RawLayout:
    steps = []
    for step in tables.as_list(value):
        what = f"the layout of {name!r}"
        if not isinstance(step, Mapping):
            raise TracediffError(f"cannot read {step!r} in {what}. Write {_STEP_HELP}.")
        for kind, numbers in tables.table(step, what, list(STEPS)).items():
            valid = isinstance(numbers, list) and all(type(n) in (int, str) for n in numbers)
            if not valid or (kind == "slice" and len(numbers) != 3):
                raise TracediffError(f"cannot read {kind} in {what}. Write {_STEP_HELP}.")
            steps.append((kind, tuple(numbers)))
    return tuple(steps)


def _layout(raw: RawLayout, found: Mapping[str, str]) -> Layout:
    return tuple(step_of(kind, tuple(int(_fill(str(n), found)) for n in ns)) for kind, ns in raw)


def _fill(template: str, found: Mapping[str, str]) -> str:
    stars = count()

    def value(match: re.Match[str]) -> str:
        if match[0] == "*":
            return found[f"_{next(stars)}"]
        if not (match[1] or match[3]):
            return found[match[2]]
        return str(
            int(match[1] or 1) * int(found[match[2]]) + int((match[3] or "0").replace(" ", ""))
        )

    return _PLACEHOLDER.sub(value, template)
