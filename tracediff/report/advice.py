"""The command that takes the search further."""

import shlex

from tracediff.judge.draws import ONE_SIDED
from tracediff.judge.model import Judgement, Status, Verdict
from tracediff.judge.precision import is_low
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage


def next_command(judgement: Judgement) -> str | None:
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    if not judgement.faults:
        if any(gap.verdict is Verdict.FAIL for gap in judgement.gaps):
            return shlex.join(
                ["tracediff", "align", reference.path, candidate.path, "-o", "map.toml"]
            )
        return None
    ruling = judgement.faults[0].ruling
    if ruling.reason.endswith(ONE_SIDED):
        return "put both models in the same mode, and record them again"
    if ruling.status is Status.INCONCLUSIVE:
        return "record both sides again with: tracediff record --no-dropout ..."
    is_forward = ruling.entry.stage in (Stage.ACTIVATIONS, Stage.LOGITS)
    if is_forward and judgement.alignment.calls and (replay := _replay(judgement)):
        return replay
    has_output_gradients = any(entry.role is Role.OUTPUT_GRADIENT for entry in candidate)
    if ruling.entry.role is Role.GRADIENT and candidate.calls and not has_output_gradients:
        return "record both sides again with: tracediff record --activation-grads ..."
    trace, entry = candidate, ruling.pair.candidate.entry
    if entry.stage is Stage.GRADIENTS and entry.absent:
        trace, entry = reference, ruling.entry
    return shlex.join(["tracediff", "show", trace.path, entry.name])


def _replay(judgement: Judgement) -> str | None:
    """Isolation finds the faults that this one hides. After that, a reproducer is next."""
    reference, candidate = judgement.alignment.reference, judgement.alignment.candidate
    fault = judgement.faults[0]
    if "replay" in candidate.environment:
        words = ["extract", reference.path, fault.reference, "-o", "reproducer"]
        return shlex.join(["tracediff", *words]) if fault.calls else None
    program = candidate.environment.get("program")
    if not isinstance(program, list):
        return None
    upcast = ["--upcast"] if is_low(fault.ruling.pair.candidate.dtype.eps) else []
    output = "-o", f"{candidate.path}-replay"
    return shlex.join(
        ["tracediff", "replay", reference.path, "--isolate", *upcast, *output, *map(str, program)]
    )
