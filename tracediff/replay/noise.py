"""Measures how far rounding moves each value of a trace, by perturbed runs of its program.

One run is rounded almost as float32 is. It gives the noise for a float32 candidate, and it shows
which values the program repeats at all. The others are rounded as in half precision.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tracediff.align.aligner import align
from tracediff.capture.options import Options
from tracediff.capture.rounding import Rounding
from tracediff.config.settings import Config
from tracediff.errors import TracediffError
from tracediff.judge.judging import measure_pairs
from tracediff.judge.noise.allowance import Noise
from tracediff.judge.noise.measured import NoiseTable, as_stored, largest_errors
from tracediff.judge.noise.precision import BFLOAT16_EPS, coarsest_eps, is_low
from tracediff.replay import processes
from tracediff.replay.mode import Mode
from tracediff.replay.passes import Pass
from tracediff.runs.command import Command
from tracediff.runs.runner import Program, Runner
from tracediff.scratch import scratch_folder
from tracediff.streams import warn
from tracediff.trace.destination import check_claim, move_in
from tracediff.trace.journal import add_fields, journals
from tracediff.trace.model import Entry, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage

_FINE = Rounding(mantissa_bits=20, seed=0)
"""Three bits short of float32, so that it outweighs the run's own rounding."""
_COARSE_RUNS = 3
"""One run alone can show a third of the real error."""
_MOST_UNREPEATED = 0.1
"""The most of a value's noise that a plain repeat may show too. More comes of a random draw."""


def record_with_noise(
    words: Sequence[str],
    output: Path,
    options: Options,
    option_words: Sequence[str],
    *,
    force: bool,
    sandboxes: bool,
) -> int:
    """`record --noise` on the program that `words` name. Returns its plain run's exit status."""
    check_claim(output, force=force)
    program, status = Program(Command(words)), 1
    with Runner.beside(output.resolve().parent, sandboxes=sandboxes) as runner:
        path = runner.traces / "trace"
        try:
            places = f"--output={path}", f"--shown-as={output}"
            if not (status := runner.run(program, "record", *places, *option_words, stdout=None)):
                add_noise(runner, program, path, options)
        except TracediffError as error:
            raise TracediffError(f"{output} is whole, but holds no noise: {error}") from None
        finally:
            if journals(path):
                move_in({output: path}, force=force, keeps_previous=bool(status))
    return status


def add_noise(
    runner: Runner, program: Program, path: Path, recorded: Options, eps: float = BFLOAT16_EPS
) -> None:
    """Stores the noise in the trace at `path`, which `program` made with the options `recorded`.

    It serves candidates whose precision is `eps` or finer.
    """
    trace = open_trace(path)
    if trace.ranks > 1 or trace.runs_graphs:
        what = "several ranks" if trace.ranks > 1 else "a runtime's graph"
        raise TracediffError(f"the noise of {what} cannot be measured. Use --baseline instead.")
    runner.prepare_reruns(program)
    fields: dict[int, dict[str, list[float]]] = defaultdict(dict)
    for name, table in _Runs(runner, program, trace, recorded).tables(eps).items():
        for id, noise in table.items():
            fields[id][name] = as_stored(noise)
    if not fields:
        raise TracediffError(
            "no noise could be measured. The program must repeat itself, so give it a seed, and "
            "must run its model in PyTorch, MLX or JAX."
        )
    add_fields(path, fields)


@dataclass(frozen=True)
class _Runs:
    """The perturbed runs of the program that made a trace."""

    runner: Runner
    program: Program
    trace: Trace
    recorded: Options

    def tables(self, eps: float) -> dict[str, NoiseTable]:
        """By the name of the entries' field that stores each."""
        is_half = is_low(coarsest_eps(self.trace))
        bits = round(-math.log2(min(eps, BFLOAT16_EPS)))
        roundings = [Rounding(bits, seed) for seed in range(_COARSE_RUNS if is_low(eps) else 0)]
        warn(f"measuring the noise: run 1 of {1 + len(roundings)}")
        repeat = self._errors(None if is_half else _FINE, Mode())
        # Feeding is slow, so it is only for weights that are drawn anew, or that must be widened.
        is_drawn = any(e.id in repeat for e in self.trace if _is_start(e))
        mode = Mode(weights=(is_drawn or is_half) and self._can_be_fed, upcast=is_half)
        if is_drawn and mode.weights:
            repeat = self._errors(None if is_half else _FINE, Mode(weights=True))
        drawn = self._unrepeated(repeat, Mode(weights=is_drawn and mode.weights), is_plain=is_half)
        errors: dict[int, Noise] = {}
        for number, rounding in enumerate(roundings, 2):
            warn(f"measuring the noise: run {number} of {1 + len(roundings)}")
            for id, error in self._errors(rounding, mode).items():
                errors[id] = errors.get(id, Noise()) | error
        coarse = {
            id: error * 2.0**bits
            for id, error in errors.items()
            if drawn.get(id, Noise()).typical <= _MOST_UNREPEATED * error.typical
        }
        fine = {id: x * (1 / _FINE.eps) for id, x in repeat.items() if not (is_half or id in drawn)}
        return {"noise": coarse, "fine_noise": fine}

    def _unrepeated(self, errors: NoiseTable, mode: Mode, *, is_plain: bool) -> NoiseTable:
        """Of a run's errors, those that rounding did not cause. A plain run tells, if any is large.

        `is_plain` says that the run was one.
        """
        large = [id for id, x in errors.items() if x.typical > _MOST_UNREPEATED * BFLOAT16_EPS]
        if is_plain or not large:
            return errors if is_plain else {}
        warn("measuring the noise: one more run, to tell magnified rounding from a random draw")
        plain = self._errors(None, mode)
        return {
            id: error
            for id, error in plain.items()
            if error.typical > _MOST_UNREPEATED * errors.get(id, Noise()).typical
        }

    @property
    def _can_be_fed(self) -> bool:
        calls = self.trace.calls.values()
        has_modules = any(not (call.is_function or call.is_kernel) for call in calls)
        return has_modules and not any(sketch_of(e) for e in self.trace if not e.outlet)

    def _errors(self, rounding: Rounding | None, mode: Mode) -> NoiseTable:
        """Makes one run, and measures its values against the trace's."""
        trace, path = self.trace, Path(self.trace.path).absolute()
        with scratch_folder(self.runner.scratch) as folder:
            one = Pass(
                path,
                folder / "run",
                mode,
                dry_run=path if mode.weights else None,
                recorded=self.recorded,
                rounding=rounding,
            )
            try:
                processes.run_silently(self.runner, self.program, one)
            except processes.RerunError as error:
                raise TracediffError(f"the program did not run again: {error}.") from None
            config = Config(strict=False)
            pairs = measure_pairs(align(trace, open_trace(one.output), config), config, ())
        return largest_errors((pair, found, 1.0) for pair, (found, _) in pairs.measured.items())


def _is_start(entry: Entry) -> bool:
    """Whether it is a weight before training, or an input of the very first call."""
    is_first_input = entry.stage is Stage.INPUTS and entry.call == 0
    return is_first_input or (entry.stage is Stage.PARAMETERS and not entry.step)
