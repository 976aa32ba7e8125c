"""Finds out by experiment which of a program's texts and numbers follow from its model.

One does if it stays in a plain repeat, whose clocks jump, and moves when the model's values are
grossly changed. A timing fails the first test, and a batch's size the second.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracediff.capture.options import Options
from tracediff.capture.rounding import Rounding
from tracediff.errors import TracediffError
from tracediff.measure.engine import measure
from tracediff.measure.view import View
from tracediff.replay import processes
from tracediff.replay.mode import Mode
from tracediff.replay.passes import Pass
from tracediff.runs.runner import Program, Runner
from tracediff.scratch import scratch_folder
from tracediff.streams import warn
from tracediff.trace.journal import add_fields
from tracediff.trace.model import Descends, Entry, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.stages import Stage

_GROSS = (Rounding(mantissa_bits=0, seed=1), Rounding(mantissa_bits=-2, seed=2))
"""Each value goes to a power of 2 and, if a count or a sampled word has stayed, to one of 16."""
_MOST_UNREPEATED = 1e-3
"""What kernels that are not deterministic may move a result by."""


@dataclass
class DescentTest:
    """The runs of one program, each made when it is first needed."""

    runner: Runner
    program: Program
    path: Path
    """The trace of its plain run."""
    recorded: Options
    _moved: dict[Rounding | None, set[str]] = field(default_factory=dict)
    _stopped: set[Rounding] = field(default_factory=set)

    def settle(self, slots: Collection[str], trace: Path) -> None:
        """Marks these results, in a trace of the program, as following from the model or not."""
        repeated = set(slots) - self._moved_by(None)
        following: set[str] = set()
        for rounding in _GROSS:
            following |= repeated & self._moved_by(rounding) if following < repeated else set()
        if following < repeated and len(self._stopped) == len(_GROSS):
            raise TracediffError("the program stops early once its model's values are changed.")
        answers = {slot: Descends.SURELY if slot in following else Descends.NO for slot in slots}
        results = _results(open_trace(trace))
        add_fields(trace, {results[x].id: {"descends": answers[x]} for x in slots if x in results})

    def _moved_by(self, rounding: Rounding | None) -> set[str]:
        if rounding not in self._moved:
            warn(f"testing what follows from the model: run {len(self._moved) + 1}")
            self._moved[rounding] = self._run(rounding)
        return self._moved[rounding]

    def _run(self, rounding: Rounding | None) -> set[str]:
        """The results that it moved. None are known of a changed run that stops early."""
        plain, recorded = open_trace(self.path), replace(self.recorded, skews_clocks=not rounding)
        self.runner.prepare_reruns(self.program)
        with scratch_folder(self.runner.scratch) as folder:
            one = Pass(self.path, folder / "run", Mode(), recorded=recorded, rounding=rounding)
            try:
                processes.run_silently(self.runner, self.program, one)
            except processes.RerunError as error:
                if rounding is None:
                    raise TracediffError(f"the program did not run again: {error}.") from None
                self._stopped.add(rounding)
                return set()
            again = open_trace(one.output)
            if rounding and _outputs(plain) == _outputs(again):
                raise TracediffError("only PyTorch, MLX and JAX let a model's values be changed.")
            found = _results(again)
            return {slot for slot, x in _results(plain).items() if _has_moved(x, found.get(slot))}


def _results(trace: Trace) -> Mapping[str, Entry]:
    return {entry.slot: entry for entry in trace if entry.outlet}


def _outputs(trace: Trace) -> list[str | None]:
    return [entry.checksum for entry in trace if entry.stage is Stage.LOGITS]


def _has_moved(entry: Entry, again: Entry | None) -> bool:
    if again is None or again.shape != entry.shape:
        return True
    if again.checksum == entry.checksum:
        return False
    is_exact = View(entry).dtype.is_exact or View(entry).is_sampled
    return is_exact or measure(View(entry), View(again)).relative_error > _MOST_UNREPEATED
