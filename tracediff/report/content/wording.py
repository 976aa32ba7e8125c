"""The words for what the judge decides as data: allowances, excuses and gaps."""

import shlex

from tracediff.align.model import TokenMismatch, Unpaired
from tracediff.explain.wording import check_text, draw_text, figure
from tracediff.judge.excuses.ties import is_at_near_tie
from tracediff.judge.model import (
    Check,
    Doubt,
    Excuse,
    Gap,
    Judgement,
    PrecisionDrop,
    Problem,
    Reason,
    Ruling,
    Unit,
)
from tracediff.judge.noise.allowance import Operator, Term, TermName
from tracediff.text import counted, listed
from tracediff.trace.model import UNSEEN_UPDATE, Entry

TERMS = {
    TermName.ROUNDING: "the type's rounding",
    TermName.UNDERFLOW: "underflow",
    TermName.ONE_CALL: "one call",
    TermName.ONE_KERNEL: "the rounding of one kernel",
    TermName.WHOLE_MODEL: "the rounding of a whole model",
    TermName.LONG_SUM: "a long float32 sum",
    TermName.CHANCE_IN_SCALE: "chance in the norm",
    TermName.CEILING: "a fixed limit",
    TermName.INPUT_ERROR: "the error in its inputs",
    TermName.WEIGHT_ERROR: "the error in its weights",
    TermName.BIAS_ERROR: "the error in its bias",
    TermName.CHANNEL_ERROR: "the error in one channel's gain",
    TermName.ACCOUNTED_ERROR: "the part of its inputs' error that is accounted for",
    TermName.CARRIED_ON: "carrying that on",
    TermName.BFLOAT16_SCALE: "a norm in bfloat16",
    TermName.CONDITIONING: "conditioning",
    TermName.UNSEEN_CALLS: "the share of calls that were not compared",
    TermName.PREPROCESSING: "preparing an input in float32",
    TermName.STRESS: "the stressed input",
    TermName.OUTLIERS: "the outliers' rounding",
    TermName.INNER_VALUE: "the least error that counts in an inner value",
    TermName.RESULT_ERROR: "its sources' error after its operations",
    TermName.ORDINARY_RESULT: "ordinary code after a model",
    TermName.DIGITS: "the digits that were not printed",
    TermName.LOGITS_ERROR: "the error in the logits",
    TermName.LOSS: "a mean over tokens",
    TermName.CROSS_ENTROPY: "what the logits' error does to a cross-entropy",
    TermName.FALLEN_LOSS: "the fall of the loss",
    TermName.FORWARD_ERROR: "the error of the forward pass",
    TermName.BACKWARD: "the backward pass",
    TermName.KINKS: "the ReLUs that the forward error may flip",
    TermName.CROSSED_KINKS: "the ReLUs that were seen to flip",
    TermName.GRADIENT_ERROR: "the error in its gradient",
    TermName.OPTIMIZER: "the optimizer",
    TermName.SETTINGS_ROUNDING: "the optimizer's constants in float32",
    TermName.SCHEDULE: "the rounding of the learning rate",
    TermName.EARLIER_VALUE: "the error that it had before",
    TermName.STATISTIC: "the error of the batch's statistic",
    TermName.DRIFT: "the trainings' drift",
    TermName.ROWS: "one matrix among several",
    TermName.NOISY_STEPS: "steps that noise alone takes",
    TermName.SCALE_SHARE: "the norm's share",
    TermName.FORMAT: "the quantised format",
    TermName.QUANTIZED_ACTIVATIONS: "quantising its activations",
    TermName.SMALL_ROWS: "its weights' error in small rows",
    TermName.TIPPED_CODES: "codes that noise tips",
    TermName.MEASURED: "its measured noise",
    TermName.SOURCES_SHARE: "its sources' error against their noise",
    TermName.NOISE_MARGIN: "the margin on a measurement",
    TermName.SUMMARY: "an estimate from a summary",
}

_OTHER_QUANTITY = "not the same quantity"
_OTHER_BOUNDARY = f"{_OTHER_QUANTITY}, or of no effect with this input"
REASONS = {
    Reason.NEAR_TIE: "a near tie in {source} went the other way in {rows}",
    Reason.REROUTED: "a near tie in {source} rerouted {tokens}",
    Reason.ROUTED: "its tokens were routed by a near tie",
    Reason.REORDERED: "the same experts were chosen, in another order",
    Reason.TIED_GROUPS: "a near tie in {source} can account for the rows that differ",
    Reason.QUANTIZED_STEP: "{values} of {source} lay at the edge of a quantised step",
    Reason.SAMPLED_QUANTIZED_STEP: (
        "values of {source} at the edge of a quantised step can account for it"
    ),
    Reason.TIPPED_RESULT: "near ties in its sources can account for it",
    Reason.TIPPED_CODES: "rounding tipped values over a threshold of the quantiser",
    Reason.REPLAYED: "rounding can account for it, and it agrees in a float32 replay",
    Reason.ZERO_GRADIENT: "the gradient is zero but for rounding",
    Reason.WITHIN_FLOOR: "one rounding of the inputs moves the reference's own as far",
    Reason.UNUSED_GRADIENT: "neither side updates it in this step",
    Reason.ZERO_RESULT: "it is zero but for the rounding in its sources",
    Reason.FOLDED_NORM: "the batch norm after it is folded in, with the right values",
    Reason.OTHER_FORM: "it is stored in another form, and what is computed from it agrees",
    Reason.FORM_AFTER_DIFFERENCE: "it may be stored in another form, and its input already differs",
    Reason.DIVIDED_LOSS: (
        "one side divides the losses of its micro-batches, and the gradients agree"
    ),
    Reason.LOSS_SCALE: "the {side} scales its loss by {factor:g}; it is judged without that factor",
    Reason.SCALED_MOMENTUM: "one side keeps its momentum multiplied by the learning rate",
    Reason.COMPENSATED_SETTING: (
        "the updates agree, so one side makes up for this setting in its own code"
    ),
    Reason.SAME_VALUES: "the bytes differ, as in the sign of a zero, and the values do not",
    Reason.TOLERANCE_ON_VALUES: "the tolerance is for the decoded values",
    Reason.TOLERANCE_ON_CODES: "its codes are within mismatch_fraction",
    Reason.MASK_ENCODING: "the two sides encode this mask differently, and the results agree",
    Reason.STALE_BUFFER: "a kernel overwrites this buffer, which may have held anything before",
    Reason.OTHER_RESULT: f"{_OTHER_QUANTITY}: it has another name, and is known as another tensor",
    Reason.OTHER_MEANING: (
        f"{_OTHER_QUANTITY}: each side has the other's under another name, or what is made of it"
    ),
    Reason.OTHER_RUN: "the two sides run their models on other shapes, and their results agree",
    Reason.OTHER_BYTES: "its format is not known, and rounding may have changed its bytes",
    Reason.PERCENTAGE: "one side gives it in percent",
    Reason.UNPROVEN: "it may come of a clock or a setting, and not of the model",
    Reason.OTHER_TOTAL: f"{_OTHER_QUANTITY}: neither the sum nor the mean of a step's losses fits",
    Reason.OTHER_SHAPE: _OTHER_QUANTITY + ": the shapes are {reference} and {candidate}",
    Reason.DISPATCH_ORDER: (
        f"{_OTHER_QUANTITY}: each side hands rows to its experts in its own order"
    ),
    Reason.RESULTS_AGREE: f"{_OTHER_BOUNDARY}: its results agree",
    Reason.CONSUMER_AGREES: f"{_OTHER_BOUNDARY}: what follows agrees",
    Reason.PARENT_AGREES: f"{_OTHER_BOUNDARY}: its parent agrees",
    Reason.UNSEEN_TIE: "two sketches cannot show whether a near tie went the other way",
    Reason.UNSEEN_FORM: (
        "it may be stored in another form, which a sketch of its results cannot show"
    ),
}

DOUBTS = {
    Doubt.TIPPED_CHOICE: "rounding may have tipped a choice, such as a top-k or a threshold",
    Doubt.NEAR_MISS: "it is only just beyond an estimate, so it may be magnified rounding",
    Doubt.MAGNIFIED: "both sides ran the same operations, which may have magnified rounding",
    Doubt.ESTIMATE: "its code may magnify rounding this much, but that is only an estimate",
    Doubt.DRIFT: "a ReLU that rounding took across zero may have turned this update",
    Doubt.LONG_SUM: "it is a sum over many rows, which some kernels keep in half precision",
}

_PAIR_IT = "Pair it in the config, or leave it out with --tol 'all:NAME:ignore'"
_CHECK_NAMES = "Check the names with `tracediff show`, or pair them in the config"
_FULL_TRACES = "Compare the full traces"
_OPEN = "{owned_names} (step {step})"
_TOO_NOISY = "{label} (step {step}) cannot be judged"
PROBLEMS = {
    Problem.NO_STEP: "the candidate has no step {steps}",
    Problem.NO_STAGE: "the candidate has no {stage} at step {steps}",
    Problem.NO_MATCHING_STAGE: "the candidate has no matching {stage} at step {steps}",
    Problem.SHORTFALL: "the candidate lacks {lacking}",
    Problem.IDLE_KERNEL: "the candidate's {kernel} gives no {names}{for_case}",
    Problem.NO_MAIN_OUTPUT: "the candidate lacks {name}, and the modules that make it",
    Problem.NO_OUTPUT: f"no output could be compared. {_CHECK_NAMES}",
    Problem.NOTHING_COMPARED: f"nothing could be compared. {_CHECK_NAMES}",
    Problem.REQUIRED: "the candidate lacks {names}",
    Problem.UNSAVED: "the candidate does not save {names}",
    Problem.OVERWRITTEN: "only the candidate writes over its input, in {names}",
    Problem.EXTRA_STEPS: "the candidate trains on, in step {steps}",
    Problem.EXTRA_VALUES: "only the candidate has {names}",
    Problem.BROKEN_SANITY_RULE: "the candidate's {name} ({stage}, step {step}) is {check}{so_too}",
    Problem.UNMET_SANITY_RULE: "the candidate has no {rule}, which must be {asked}",
    Problem.INCOMPLETE: "the {side} is incomplete: {ending}",
    Problem.UNREAD_FILE: "{file} was not compared: {reason} Or leave it out: --tol {ignore}",
    Problem.STAGE_NOT_RECORDED: "neither trace has {stage}, which was asked for",
    Problem.UNSEEN_UPDATES: f"no update was compared: {UNSEEN_UPDATE}",
    Problem.REPLACED_UNPAIRED: (
        "the replay replaced {names}, which now pair with nothing. "
        "Compare with the reference and the config of the replay"
    ),
    Problem.ISOLATED: (
        "the candidate was replayed with --isolate, so only its activations show a fault. "
        "Add --stage activations"
    ),
    Problem.OTHER_TOKENS: "{mismatch}. Check how each side chooses a token",
    Problem.OTHER_ROW_ORDER: (
        "{name} holds its rows in another order, that of each side's batches. "
        "Put them back in order or, if that is meant, leave it out: --tol {ignore}"
    ),
    Problem.CHILD_PROCESS: (
        "the {side} runs its model in a child process, which was not recorded. "
        "Run it in one process, or give what the children return to `tracediff.log`"
    ),
    Problem.ONLY_ESTIMATED: (
        f"{_TOO_NOISY}: its error is far above rounding, and only an estimate allows it. "
        "Use `tracediff check`, or record the reference with --noise"
    ),
    Problem.GRADIENT_NOT_COMPARED: (
        f"{_OPEN} has a gradient on one side only. Differentiate the same arguments on both"
    ),
    Problem.LOSS_NOT_COMPARED: (
        f"{_OPEN} was not compared, nor was anything else of its step. {_PAIR_IT}"
    ),
    Problem.USED_RESULT: (
        f"{_OPEN} is a result that the reference uses, and the candidate lacks. {_PAIR_IT}"
    ),
    Problem.UNMATCHED_RUN: (
        f"{_OPEN} comes from a run that the candidate has no match for. {_PAIR_IT}"
    ),
    Problem.UPDATE_NOT_COMPARED: (
        f"{_OPEN} is updated, and that update was not compared. {_PAIR_IT}"
    ),
    Problem.NO_EVIDENCE: f"{_OPEN} was not compared, and nothing vouches for it. {_PAIR_IT}",
    Problem.ERROR_HAS_GROWN: (
        f"{_TOO_NOISY}: its error has grown from call to call until it could hide any fault, as it "
        "also does in a chaotic loop. Run fewer iterations, or use `tracediff replay --isolate`"
    ),
    Problem.QUANTIZATION_NOISE: (
        f"{_TOO_NOISY}: it has little in common with the reference's, through a fault or through "
        "quantisation. Compare the model before it is quantised, or use "
        "`tracediff replay --isolate`"
    ),
    Problem.DRIFTED_APART: (
        f"{_TOO_NOISY}: the two trainings have drifted too far apart for any fault to show. "
        "Compare fewer steps"
    ),
    Problem.NEEDS_ELEMENTS: "a sketch is not enough to compare {names}. " + _FULL_TRACES,
    Problem.UNSEEN_TIE: REASONS[Reason.UNSEEN_TIE] + " in {name}. Give the full trace of one side",
    Problem.UNSEEN_FORM: "{name} differs: " + f"{REASONS[Reason.UNSEEN_FORM]}. {_FULL_TRACES}",
    Problem.UNPROVEN_TOLERANCE: "a sketch cannot show that {key} holds for {names}. "
    + _FULL_TRACES,
}
_MOST_INDICES = 8


def allowance_text(check: Check) -> str | None:
    """How a check's limit came about, as `1.5e-05 = 9.5e-07 for A, times 16 for B`.

    None if the user gave the limit, or if things must simply be equal.
    """
    if check.allowance is None:
        return None
    terms = list(filter(_is_worth_saying, check.terms))
    sum_of_terms = ", ".join(map(_term_text, terms)) if terms[1:] else TERMS[terms[0].name]
    if isinstance(check.allowed, int):
        return f"{figure(check.allowance.limit.typical)} of each element's step = {sum_of_terms}"
    return f"{figure(check.allowed)} = {sum_of_terms}"


def _is_worth_saying(term: Term) -> bool:
    """A gain of 1 is not, unless it shows that the conditioning was estimated."""
    is_idle = term.operator is Operator.TIMES and term.value == 1
    return not is_idle or term.name is TermName.CONDITIONING


def _term_text(term: Term) -> str:
    if term.operator is Operator.TIMES:
        return f"times {term.value:.3g} for {TERMS[term.name]}"
    plus = "plus " if term.operator is Operator.PLUS else ""
    return f"{plus}{figure(term.value)} for {TERMS[term.name]}"


def reason_text(ruling: Ruling) -> str | None:
    """Why a pair is excused or inconclusive."""
    if ruling.excuse:
        return excuse_text(ruling.excuse)
    if ruling.doubt:
        return DOUBTS[ruling.doubt]
    return draw_text(ruling.draw) if ruling.draw else None


def excuse_text(excuse: Excuse) -> str:
    """Why a difference is no fault."""
    counts = {f"{noun}s": counted(len(excuse.indices), noun) for noun in ("row", "token", "value")}
    return REASONS[excuse.reason].format_map({**counts, **(excuse.facts or {})})


def extent_text(excuse: Excuse) -> str:
    """What an excuse covers, such as `rows 3, 17`."""
    unit = excuse.unit.removesuffix("s") if len(excuse.indices) == 1 else excuse.unit
    whole = "the whole tensor in " if excuse.unit is Unit.STEPS else ""
    return f"{whole}{unit} {listed(excuse.indices, _MOST_INDICES)}"


def unpaired_reasons(judgement: Judgement) -> dict[Unpaired, str]:
    """Why each tensor has no partner: its excuse, if the judge set its pair aside."""
    excuses = {e: own for pair, own in judgement.other_quantities.items() for e in pair.entries}
    return {
        item: excuse_text(excuses[item.entry]) if item.entry in excuses else item.reason
        for item in judgement.unpaired
    }


def gap_text(gap: Gap) -> str:
    """What keeps a comparison from passing and, where there is one, the way out."""
    return PROBLEMS[gap.problem].format_map(_about_entries(gap) | _about_facts(gap))


def _about_entries(gap: Gap) -> dict[str, object]:
    if (first := gap.entry) is None:
        return {}
    in_part = gap.facts.get("in_part")
    parts = in_part if isinstance(in_part, set) else set()
    names = dict.fromkeys(f"part of {e.name}" if e in parts else e.name for e in gap.entries)
    others = dict.fromkeys(entry.name for entry in gap.entries[1:])
    return {
        "name": first.name,
        "label": first.label,
        "stage": first.stage,
        "step": first.step,
        "names": listed(names),
        "owned_names": listed(dict.fromkeys(map(_owned_name, gap.entries))),
        "steps": listed(dict.fromkeys(entry.step for entry in gap.entries)),
        "so_too": f"; so too {listed(others)}" if others else "",
        "ignore": shlex.quote(f"{first.stage}:{first.name}:ignore"),
    }


def _about_facts(gap: Gap) -> dict[str, object]:
    facts = dict(gap.facts)
    facts["for_case"] = f" for {facts['case']}" if facts.get("case") else ""
    if gap.broken_rule:
        facts["check"] = check_text(gap.broken_rule)
    if isinstance(mismatch := facts.get("mismatch"), TokenMismatch):
        facts["mismatch"] = mismatch_text(mismatch)
    if isinstance(asked := facts.get("asked"), list):
        facts["asked"] = " and ".join(asked)
    if "file" in facts:
        facts["ignore"] = shlex.quote(f"all:{facts['file']}:ignore")
    return facts


def _owned_name(entry: Entry) -> str:
    return entry.name if entry.path or not entry.root else f"{entry.root}'s {entry.name}"


def mismatch_text(mismatch: TokenMismatch) -> str:
    """Where two generations chose different tokens, and whether that was a near tie."""
    where = f"position {mismatch.position}" + (f" of row {mismatch.row}" if mismatch.row else "")
    tokens = f"{mismatch.reference_token} against {mismatch.candidate_token}"
    text = f"the tokens part at {where} ({tokens}), and nothing after that is compared there"
    if mismatch.margin is None or mismatch.noise is None:
        return text
    tie = "a near tie" if is_at_near_tie(mismatch) else "not a near tie"
    scores = f"the scores are {mismatch.margin:.2g} apart, and off by {mismatch.noise:.2g}"
    return f"{text}; {tie}: {scores}"


def drop_text(drop: PrecisionDrop) -> str:
    """Where one side alone has a lower precision."""
    if drop.entry is None:
        return f"the {drop.side} holds {drop.dtype} values in a wider type; judged as {drop.dtype}"
    other = "candidate" if drop.side == "reference" else "reference"
    return (
        f"the {drop.side} drops to {drop.dtype} at {drop.entry.label}, "
        f"where the {other} has {drop.other_dtype}; that is allowed for"
    )
