"""Says what each run of a check showed, for the one report that it ends with."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tracediff.check.model_inputs import ModelInputs
from tracediff.judge.model import Verdict
from tracediff.judge.noise.precision import BFLOAT16_EPS, coarsest_type, is_low
from tracediff.report.content.summary import headline
from tracediff.report.findings import Experiment, Findings
from tracediff.text import counted, listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry
from tracediff.trace.stages import COMPUTED, Stage

_COMPUTED = (*COMPUTED, Stage.LOSS, Stage.GRADIENTS, Stage.RESULTS)
_AFTER_NOISE = {
    Verdict.PASS: "the differences are within what rounding does to the reference's own code",
    Verdict.FAIL: "rounding moves the reference's own code far less than the sides differ",
    Verdict.INCONCLUSIVE: "it was measured, and does not settle the difference",
}


def of_first_runs(found: Findings) -> Experiment:
    """It names each side's half precision, which a replay's own report would not show."""
    types = map(coarsest_type, found.judgement.alignment.traces)
    sides = zip(("reference", "candidate"), types, strict=True)
    half = [f"the {side} in {name}" for side, name in sides if is_low(dtype_named(name).eps)]
    how = f"with {' and '.join(half)}, " if half else ""
    return Experiment("first runs", found.verdict, how + headline(found))


def of_replay(found: Findings, *, is_followed: bool) -> Experiment:
    how = "on the quantised model's own values" if is_followed else "in float32"
    text = f"{how}, {headline(found)}"
    if found.verdict is Verdict.PASS and (caught := found.sensitivity):
        text = f"{how}, it agrees to {caught.usual:.1e} in most tensors"
        stages = ((stage, caught.stages.get(stage, 0.0)) for stage in _COMPUTED)
        looser = {stage: error for stage, error in stages if error > BFLOAT16_EPS}
        if worst := max(looser, key=looser.__getitem__, default=None):
            text += f", but only to {looser[worst]:.1e} in some {worst}"
    return Experiment("replay", found.verdict, text)


def of_noise(found: Findings) -> Experiment:
    return Experiment("noise", found.verdict, _AFTER_NOISE[found.verdict])


def of_accuracy(found: Findings) -> Experiment:
    text = "against the reference in float32, the candidate has several times the reference's error"
    return Experiment("accuracy", found.verdict, text)


def of_text(found: Findings, tested: Collection[str]) -> Experiment:
    following = sum(entry.slot in tested for entry in found.judgement.alignment.reference)
    differ = f"of {counted(len(tested), 'value')} in which the sides differ"
    return Experiment("text", found.verdict, f"{differ}, {following or 'none'} came of the model")


def of_shaking(found: Findings, weights: Sequence[Entry]) -> Experiment:
    """The report of a failure is of these runs, so it says how they differ from the user's own."""
    outcome = "the sides differ" if found.verdict is Verdict.FAIL else headline(found)
    text = f"with other values than ones or zeros in {_names(weights)}, {outcome}"
    return Experiment("weights", found.verdict, text)


def of_given_weights(found: Findings) -> Experiment:
    first = found.faults[0][1] if found.faults else None
    details = (
        [first.cause, *(f"{Path(x.file).name}:{x.line}" for x in first.lines.candidate[:1])]
        if first
        else []
    )
    text = ", ".join(filter(None, [headline(found), *details]))
    return Experiment("weights", found.verdict, f"with the reference's weights, {text}")


def of_model_inputs(found: Findings, inputs: ModelInputs) -> Iterator[Experiment]:
    if inputs.reached:
        yield Experiment("inputs", found.verdict, f"the prompt, {', '.join(inputs.reached)}")
    yield from (Experiment("inputs", None, text) for text in inputs.unreached)


def why_not_shaken(weights: Sequence[Entry], reason: str) -> str:
    return f"all ones or zeros in {_names(weights)} could hide a dropped term, and {reason}"


def _names(weights: Sequence[Entry]) -> str:
    return listed(dict.fromkeys(weight.path for weight in weights))
