"""`tracediff check`."""

import os
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tracediff.capture.options import Options
from tracediff.cli.comparison import Comparison, comparison_options
from tracediff.cli.completion import BACKEND, DTYPE, PATH, PATH_OR_URL
from tracediff.cli.options import as_words
from tracediff.cli.program import model_input_options, sandbox_option
from tracediff.cli.record import recording_options
from tracediff.errors import TracediffError
from tracediff.trace.stages import Stage

if TYPE_CHECKING:
    from tracediff.runs.command import Command
    from tracediff.runs.runner import Program
    from tracediff.trace.model import Trace

_FOLDER = Path("traces", "check")
_OF_EACH = ("model", "backend", "dtype", "device")
_OF_BOTH = ("prompt", "generate", "layers", "padded", "length")


class _ProgramsAmongOptions(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A program such as "-m package.run" is no option. With a space before it, click agrees."""
        spaced = [f" {word}" if word.startswith("-m ") else word for word in args]
        return super().parse_args(ctx, spaced)


@click.command(cls=_ProgramsAmongOptions)
@click.argument(
    "programs", nargs=-1, type=PATH_OR_URL, metavar='["REFERENCE.py ARGS" "PORT.py ARGS"]'
)
@click.option("-o", "--output", type=PATH, metavar="DIR", help=f"Where traces go. [{_FOLDER}]")
@click.option("--force", is_flag=True, help="Replace the traces that are already in DIR.")
@click.option("--no-replay", is_flag=True, help="Stop after the first comparison.")
@sandbox_option
@click.option("--model", multiple=True, metavar="NAME_OR_DIR", help="Check a pretrained model.")
@click.option("--backend", multiple=True, type=BACKEND, help="Give two: the reference's first.")
@click.option("--dtype", multiple=True, type=DTYPE, help="One for both sides, or two. [float32]")
@click.option("--device", multiple=True, metavar="DEVICE", help="One for both sides, or two.")
@model_input_options
@recording_options
@comparison_options
def check(
    programs: tuple[str, ...],
    output: Path | None,
    force: bool,
    no_replay: bool,
    no_sandbox: bool,
    **given: Any,
) -> None:
    """Record two programs, and say whether the second agrees with the first.

    Put each program in quotes with its arguments. The reference may be a trace instead.
    If rounding could hide a fault or explain a
    difference, experiments follow, which change none of your files. The traces are kept.
    """
    from tracediff.check.checking import TRACES, Checker, runner_for
    from tracediff.check.experiments import of_model_inputs
    from tracediff.check.model_inputs import ModelInputs
    from tracediff.report.result import Result
    from tracediff.runs.command import Command
    from tracediff.runs.runner import Program
    from tracediff.streams import warn
    from tracediff.trace.destination import check_claim
    from tracediff.trace.journal import journals
    from tracediff.trace.model import Trace
    from tracediff.trace.opening import open as open_trace

    model = {key: given.pop(key) for key in (*_OF_EACH, *_OF_BOTH)}
    comparison = Comparison.take(given)
    recorded = Options.parse(stages=(), **given)
    if programs and any(value not in (None, ()) for value in model.values()):
        raise click.UsageError("give two programs, or --model with its options, but not both.")
    if len(programs) != 2 and not model["model"]:
        raise click.UsageError(
            'give two programs, each in quotes with its arguments: "reference.py ARGS" '
            '"port.py ARGS". Or give --model with two of --backend.'
        )
    inputs = ModelInputs() if programs else ModelInputs.chosen(_checked(model))
    ref: Program | Trace
    if programs:
        is_trace = _is_trace(programs[0])
        ref = (
            open_trace(programs[0])
            if is_trace
            else Program(Command.parse(programs[0], "reference"))
        )
        cand = Program(Command.parse(programs[1], "candidate"))
    else:
        words = _model_words(model | {"padded": None, "length": None} | inputs.options)
        ref, cand = map(Program, map(Command, words))
    folder = output or _FOLDER
    # A trace that is given stays, though it may be the one that an earlier check left here.
    kept = Path(ref.path).resolve() if isinstance(ref, Trace) else None
    names = [name for name in TRACES if (folder / name).resolve() != kept]
    traces = [folder / name for name in names]
    if output and not force and (earlier := next(filter(journals, traces), None)):
        raise TracediffError(f"{earlier} holds a trace. Add --force to replace it.")
    comparison.check_files([*traces, *filter(None, [kept])])
    comparison.check_settings()
    for trace in traces:
        check_claim(trace, force=True)
    stages = set(map(Stage.parse, comparison.stages))
    with runner_for(folder, names, sandboxes=not no_sandbox) as runner:
        findings = Checker(
            runner,
            reference=ref,
            candidate=cand,
            folder=folder,
            recorded=recorded,
            record_options=list(as_words(click.get_current_context().command, given)),
            config=comparison.config,
            compare=lambda a, b, **changes: replace(comparison, **changes).result(a, [b]).worst,
            reruns=not no_replay,
            isolates=not stages or Stage.ACTIVATIONS in stages,
        ).findings()
        done = [*findings.experiments, *of_model_inputs(findings, inputs)]
        is_repeatable = bool(programs) and isinstance(ref, Program)
        again = [
            _again(folder, cand.command, shown) if is_repeatable else None
            for shown in (False, True)
        ]
        findings = replace(findings, experiments=done, again=again[0])
        warn(f"the traces are in {folder}")
        status = comparison.report(
            Result([findings]), again=again[1], programs=_by_trace(folder, ref, cand)
        )
    sys.exit(status)


def _is_trace(word: str) -> bool:
    from tracediff.trace.journal import journals

    is_one_word = " " not in word.strip() or os.path.exists(word)  # noqa: PTH110
    return is_one_word and ("://" in word or word.endswith(".zip") or bool(journals(Path(word))))


def _again(folder: Path, candidate: "Command", with_arguments: bool) -> str:
    """The check of the same candidate, against the reference's trace."""
    elsewhere = [] if folder == _FOLDER else ["-o", str(folder), "--force"]
    line = candidate.line(with_arguments=with_arguments)
    return shlex.join(["tracediff", "check", str(folder / "reference"), line, *elsewhere])


def _by_trace(folder: Path, *sides: "Program | Trace") -> dict[str, Sequence[str]]:
    from tracediff.runs.runner import Program

    named = zip(("reference", "candidate"), sides, strict=True)
    plain = {k: x.command for k, x in named if isinstance(x, Program) and x.command.is_plain}
    return {str(folder / name): command.words for name, command in plain.items()}


def _checked(given: Mapping[str, Any]) -> Mapping[str, Any]:
    for key in _OF_EACH:
        if len(given[key]) > 2:
            raise click.UsageError(f"give --{key} once for both sides, or once for each.")
    if not given["backend"] or all(len(set(given[key])) < 2 for key in _OF_EACH):
        raise click.UsageError(
            "give --backend twice, the reference's first, as in --backend torch --backend mlx. "
            "Or give it once, and two of --model, --dtype or --device."
        )
    return given


def _model_words(given: Mapping[str, Any]) -> Iterator[list[str]]:
    for side in (0, -1):
        own = {key: given[key][side] for key in _OF_EACH if given[key]}
        own |= {key: given[key] for key in _OF_BOTH if given[key] is not None}
        yield [f"--{key}={value}" for key, value in own.items()]
