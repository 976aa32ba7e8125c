"""The object that `tracediff.check_kernel` returns."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from keyword import iskeyword
from pathlib import PurePath
from typing import Any

from tracediff.judge.model import Verdict
from tracediff.kernels.cases import REPEATED
from tracediff.kernels.diagnosis import DiagnosedCase
from tracediff.kernels.running import BoundKernel
from tracediff.kernels.traits import shared_by_failures
from tracediff.kernels.trials import CaseResult, Ending
from tracediff.kernels.values import LAYOUTS, VALUES
from tracediff.report.faults import Explanation
from tracediff.report.formats.console import labelled
from tracediff.text import clipped, counted, listed, printable
from tracediff.trace.dtypes import dtype_named

_SYMPTOMS = {
    Ending.REFUSED: "it raises {error}",
    Ending.COUNT: "it gives {found} results, not {expected}",
    Ending.SHAPE: "{name}: shape {found}, not {expected}",
    Ending.NOT_FINITE: "{name}: {count:,} of {size:,} values are NaN or infinite on one side only",
    Ending.UNWRITTEN: "it does not write into {name}, as the reference does",
    Ending.OVERWRITES: "it overwrites {name}, which the reference leaves alone",
    Ending.DIFFERS: "{name}: error {error:.1e}, where the reference's is {reference_error:.1e}",
}
_SYMPTOMS[Ending.IMPRECISE] = _SYMPTOMS[Ending.DIFFERS]
_LONGEST_ERROR = 160


@dataclass(frozen=True, eq=False, repr=False)
class KernelReport:
    """The result of a kernel's check. It is true if it passed, and `str(report)` says why not."""

    _names: tuple[str, str]
    _reference: BoundKernel
    _candidate: BoundKernel
    _trials: Sequence[CaseResult]
    _smallest: CaseResult | None
    _diagnosis: DiagnosedCase | None = None

    @property
    def first_divergence(self) -> Explanation | None:
        """The cause and the lines, from the most telling case, if they were found."""
        return self._diagnosis.explanation if self._diagnosis else None

    @property
    def verdict(self) -> Verdict:
        """It is inconclusive if no case could be run, or a gradient that was asked for."""
        if self._smallest:
            return Verdict.FAIL
        is_whole = self._ended(Ending.PASSED) and not self._without_gradients
        return Verdict.PASS if is_whole else Verdict.INCONCLUSIVE

    @property
    def passed(self) -> bool:
        return self.verdict is Verdict.PASS

    @property
    def arguments(self) -> list[Any] | None:
        """Those of the smallest failing case, as the candidate takes them."""
        if self._smallest is None:
            return None
        case, runner = self._smallest.case, self._candidate
        return runner.arguments(case, runner.tensors(case, runner.cases.inputs_of(case)))

    def to_dict(self) -> dict[str, Any]:
        """The verdict, the report's lines by their labels, and how each case came out."""
        text = self._reference.cases.text
        cases = [{"case": text(x.case), "outcome": x.ending.name.lower()} for x in self._trials]
        return {"verdict": self.verdict, "summary": dict(self._lines), "cases": cases}

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        lines = (labelled(label, text).plain for label, text in self._lines)
        return "\n".join([f"{self.verdict.upper()}  {printable(self._headline)}", "", *lines])

    def __repr__(self) -> str:
        """All of it, since that is what pytest shows of `assert check_kernel(...)`."""
        return str(self)

    def _ended(self, ending: Ending) -> list[CaseResult]:
        return [trial for trial in self._trials if trial.ending is ending]

    @property
    def _without_gradients(self) -> list[str]:
        runners = self._reference, self._candidate
        asked = self._reference.cases.has_gradients
        return [x.framework.name for x in runners if asked and not x.framework.differentiates]

    @property
    def _headline(self) -> str:
        failed, (reference, candidate) = sum(x.has_failed for x in self._trials), self._names
        judged = counted(failed + len(self._ended(Ending.PASSED)), "case")
        if failed:
            return f"{candidate} differs from {reference} in {failed:,} of {judged}"
        return f"{candidate} agrees with {reference} in {judged}"

    @cached_property
    def _lines(self) -> list[tuple[str, str]]:
        lines = [*(self._failure(self._smallest) if self._smallest else self._reach())]
        refused = [trial for trial in self._ended(Ending.REFUSED) if not trial.has_failed]
        if refused:
            first = f"{self._reference.cases.text(refused[0].case)}: {_error_text(refused[0])}"
            lines += [
                (
                    "refused",
                    f"the candidate raises in {counted(len(refused), 'case')}, such as {first}",
                )
            ]
        if dropped := self._ended(Ending.DROPPED):
            why = "on which the reference raises or is not finite, or that a constraint rules out"
            lines += [("dropped", f"{counted(len(dropped), 'case')} {why}")]
        for name in self._without_gradients[:1]:
            lines += [("open", f"{name} has no backward pass. Add gradients=False to leave it out")]
        return lines

    def _failure(self, smallest: CaseResult) -> Iterator[tuple[str, str]]:
        cases = self._reference.cases
        if shared := shared_by_failures(self._trials, cases):
            yield "when", shared
        yield "smallest", cases.text(smallest.case)
        yield "differs", _symptom(smallest)
        if smallest.ending is Ending.IMPRECISE:
            yield "likely", "lost precision, as where a sum or a saved value is kept in half"
        elif self._diagnosis:
            case, found, line = self._diagnosis
            details = {"likely": found.cause, "evidence": found.evidence, "where": found.where}
            yield from ((label, text) for label, text in details.items() if text)
            if case != smallest.case and any(details.values()):
                yield "seen in", cases.text(case)
            if line:
                yield "line", f"{PurePath(line.file).name}:{line.line}  {line.text}"
        sides = zip(
            self._names, ("reference", "candidate"), (self._reference, self._candidate), strict=True
        )
        words = [*(_spelt(*side) for side in sides), "*example"]
        words += [f"{key}={_literal(value)}" for key, value in cases.options.items()]
        words += [f"only={cases.key(smallest.case)!r}"]
        yield "again", f"report = tracediff.check_kernel({', '.join(words)})"
        targets = cases.example.names
        yield "and", f"{', '.join(targets)}{',' * (len(targets) == 1)} = report.arguments"

    def _reach(self) -> Iterator[tuple[str, str]]:
        """What a pass has tried."""
        cases, passed = self._reference.cases, [x.case for x in self._ended(Ending.PASSED)]
        ranges, held = [], []
        for old, name in cases.example.axes.items():
            sizes = {dict(case.sizes).get(old, old) for case in passed}
            if len(sizes) > 1:
                ranges += [f"{name} from {min(sizes):,} to {max(sizes):,}"]
            else:
                held += [name]
        tried = {case.variation for case in passed}
        own = dict.fromkeys(x.values.dtype.name for x in cases.example.inputs if x.is_float)
        gradients = () if self._without_gradients else cases.differentiated
        for label, items in {
            "sizes": ranges,
            "held": held,
            "values": [name for name in VALUES if name in tried],
            "layouts": [name for name in LAYOUTS if name in tried],
            "types": [*own, *dict.fromkeys(case.dtype for case in passed if case.dtype)],
            "backward": [argument.name for argument in gradients],
            "calls": ["repeated, in the same memory"] * (REPEATED in tried),
        }.items():
            yield from [(label, listed(items, len(VALUES)))] if items else ()
        shapes = (Counter(x.values.shape) for x in cases.example.inputs)
        if tied := [
            s
            for shape in shapes
            for s, n in shape.items()
            if n > 1 and s in cases.allowed_sizes and s > 1
        ]:
            yield (
                "tied",
                f"the axes of size {tied[0]} changed together. Give them other sizes to part them",
            )


def _spelt(name: str, role: str, runner: BoundKernel) -> str:
    """A kernel as its user may have written it."""
    own = name if name.isidentifier() and not iskeyword(name) else role
    return own if runner.grid is None else f"{own}[{_literal(runner.grid)}]"


def _literal(value: object) -> str:
    """A function cannot be written out."""
    return "..." if "<" in (text := repr(value)) else text


def _symptom(trial: CaseResult) -> str:
    facts = {"name": trial.name, **trial.facts, **(vars(trial.excess) if trial.excess else {})}
    if trial.ending is Ending.REFUSED:
        facts["error"] = _error_text(trial)
    if trial.excess and dtype_named(str(facts["dtype"])).is_exact:
        return f"{trial.name}: {trial.excess.error:.1%} of the elements are unequal"
    return _SYMPTOMS[trial.ending].format(**facts)


def _error_text(trial: CaseResult) -> str:
    error = trial.facts["error"]
    return clipped(
        ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]]), _LONGEST_ERROR
    )
