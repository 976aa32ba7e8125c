"""The command that takes the search further."""

import shlex
from collections.abc import Sequence
from itertools import groupby

from tracediff.judge.model import Doubt, Judgement, Problem, Status, Verdict
from tracediff.judge.noise.precision import is_low
from tracediff.judge.quantized.formats import part_name
from tracediff.report.figures.predictions import is_hidden_by_quantization
from tracediff.trace.free_text import HIDDEN
from tracediff.trace.model import EXTRACTS_TO, Role, Trace
from tracediff.trace.sketch import sketch_of
from tracediff.trace.stages import Stage


def next_command(judgement: Judgement, *, is_widespread: bool) -> str | None:
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    if not judgement.divergences:
        return _without_fault(judgement)
    ruling = judgement.divergences[0].ruling
    if not candidate.complete:
        return None  # Its program would end in the same way again.
    if ruling.draw and ruling.draw.only_side:
        return "put both models in the same mode, and record them again"
    if ruling.doubt:
        return _experiment(judgement)
    if ruling.status is Status.INCONCLUSIVE:
        if all(trace.environment.get("no_dropout") for trace in (reference, candidate)):
            return "turn this draw off in both programs, or give them the same numbers"
        return "record both sides again with: tracediff record --no-dropout ..."
    if ruling.entry.role is Role.WEIGHT_SAMPLE:
        steps = f"0:3,{ruling.entry.step}"
        return f"record both sides again with: tracediff record --steps {steps} ..."
    is_forward = ruling.entry.stage in (Stage.ACTIVATIONS, Stage.LOGITS)
    if is_forward and judgement.alignment.calls and (replay := _replay(judgement)):
        return replay
    is_of_weight = ruling.entry.role is Role.GRADIENT
    if is_of_weight and candidate.calls and not candidate.has_activation_gradients:
        return "record both sides again with: tracediff record --activation-grads ..."
    if is_widespread:
        return None  # No one tensor would show more than the report does.
    trace, entry = candidate, ruling.pair.candidate.entry
    if entry.stage is Stage.GRADIENTS and entry.absent:
        trace, entry = reference, ruling.entry
    name = entry.name.rpartition(":")[0] if part_name(ruling.pair) else entry.label
    return _command("show", trace.path, name)


def with_weights(judgement: Judgement) -> str | None:
    """The command that checks the logic of a candidate whose weights are not loaded."""
    return _isolation(judgement, "--weights")


def _without_fault(judgement: Judgement) -> str | None:
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    gap = next((gap for gap in judgement.gaps if gap.verdict is Verdict.FAIL), None)
    if gap is None and any(gap.problem is Problem.ONLY_ESTIMATED for gap in judgement.gaps):
        return _noise(reference)
    if gap is None:
        return _isolation(judgement) if is_hidden_by_quantization(judgement) else None
    if gap.entry and gap.broken_rule:
        return _command("show", candidate.path, gap.entry.name)
    return _command("align", reference.path, candidate.path, "-o", "map.toml")


def _replay(judgement: Judgement) -> str | None:
    """Isolation finds the faults that this one hides. After that, a reproducer is next."""
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    divergence = judgement.divergences[0]
    if any(sketch_of(entry) for entry in reference if entry.role is not Role.RESULT):
        return "compare with the full trace of the reference, to learn more about the cause"
    if candidate.runs_graphs:
        suffix = candidate.environment.get(EXTRACTS_TO)
        region = "extract", candidate.path, divergence.candidate, "-o", f"region{suffix}"
        return _command(*region) if suffix and divergence.calls else None
    if candidate.is_replay:
        words = "extract", reference.path, divergence.reference, "-o", "reproducer"
        return _command(*words) if divergence.calls else None
    is_half = is_low(divergence.ruling.pair.candidate.dtype.eps)
    return _isolation(judgement, *(["--upcast"] if is_half else []))


def _isolation(judgement: Judgement, *options: str) -> str | None:
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    if candidate.runs_graphs and not judgement.alignment.folded:  # It can be followed, not fed.
        reference, candidate, options = candidate, reference, ("--upcast",)
    program = candidate.environment.get("program")
    has_ranks = reference.ranks > 1 or candidate.ranks > 1
    if not isinstance(program, list) or has_ranks or candidate.runs_graphs:
        return None
    output = "--force", "-o", f"{candidate.path}-replay"
    return _with_program(
        _command("replay", reference.path, "--isolate", *options, *output), program
    )


def _experiment(judgement: Judgement) -> str | None:
    """What settles a doubt: measured noise or, for a choice that it cannot foresee, a replay."""
    is_choice = judgement.divergences[0].ruling.doubt is Doubt.TIPPED_CHOICE
    if (is_choice or judgement.is_noise_measured) and (replay := _isolation(judgement, "--upcast")):
        return replay
    return _noise(judgement.alignment.reference)


def _noise(reference: Trace) -> str:
    if not isinstance(program := reference.environment.get("program"), list):
        return "record the reference again with: tracediff record --noise ..."
    return _with_program(
        _command("record", "--noise", "--force", "-o", f"{reference.path}-noise"), program
    )


def _with_program(command: str, program: Sequence[object]) -> str:
    words = [command]
    for is_hidden, run in groupby(map(str, program), HIDDEN.__eq__):
        # Unquoted, so that a shell refuses the line until they are filled in.
        blank = "<its prompt>" if words[-1].endswith("--prompt") else "<its arguments>"
        words.append(blank if is_hidden else shlex.join(run))
    return " ".join(words)


def _command(*words: str) -> str:
    return shlex.join(["tracediff", *words])
