"""The words for the judge's checks and draws, which both causes and reports quote."""

import math

from tracediff.judge.model import Check, Draw, Facts, Quantity
from tracediff.text import counted

_NOUNS = {
    Quantity.ERROR: "error",
    Quantity.WORST_ROW: "worst row's error",
    Quantity.SCALE: "error in scale",
    Quantity.BESIDE_OUTLIERS: "error beside the largest channels",
    Quantity.SIZE: "error in size",
    Quantity.DRIFT: "drift",
    Quantity.UPDATE_ERROR: "the update's error",
    Quantity.SCORES: "error in the scores",
    Quantity.INNER_TERM: "error in its {operation}",
    Quantity.ERROR_RATIO: "ratio of errors",
    Quantity.UPDATED_ELEMENTS: "elements updated differently:",
    Quantity.UNEQUAL_ELEMENTS: "unequal elements",
    Quantity.UNEQUAL_PART: "unequal {part}:",
    Quantity.NON_FINITE: "NaN or infinite",
    Quantity.SHARED_NAN: "NaN",
    Quantity.OUTSIDE: "elements outside atol and rtol:",
    Quantity.REL_L2: "rel_l2",
    Quantity.MAX_ABS: "max_abs",
    Quantity.KL: "KL divergence",
    Quantity.ARGMAX: "rows with another argmax:",
    Quantity.UNCHECKED_ROWS: "rows",
    Quantity.PRESENT_SIZE: "size of the one that is not absent",
    Quantity.FINITE: "finite",
    Quantity.NONZERO: "nonzero",
    Quantity.SHAPE: "shape",
    Quantity.DTYPE: "dtype",
    Quantity.ABSENT_GRADIENT: "absent gradient",
    Quantity.EPS: "eps",
    Quantity.DROPOUT: "dropout",
    Quantity.SETTING: "setting",
    Quantity.REPLICAS: "replicas",
}
_SENTENCES = {
    Quantity.UNCHECKED_ROWS: "a sketch has no rows to check",
    Quantity.FINITE: "not finite: {nans:,} NaN and {infinities:,} infinite",
    Quantity.NONZERO: "all zeros",
    Quantity.SHAPE: "shape {candidate}, not {reference}",
    Quantity.DTYPE: "{candidate}, not {reference}",
    Quantity.EPS: "eps is {candidate:g}, not {reference:g}",
    Quantity.DROPOUT: "the dropout in effect is {candidate:g}, not {reference:g}",
    Quantity.SETTING: "{name} is {candidate:.6g}, not {reference:.6g}",
}
"""For the checks whose two figures would mean little."""


def quantity_name(check: Check) -> str:
    """What a check is of, such as `worst row's error`."""
    return _noun(check).rstrip(":")


def check_text(check: Check) -> str:
    """A check in words, such as `error 3.1e-02, allowed 1.5e-05`."""
    facts = check.facts or {}
    figures = f"{_noun(check)} {figure(check.observed)}, allowed {figure(check.allowed)}"
    match check.quantity:
        case quantity if quantity in _SENTENCES:
            return _SENTENCES[quantity].format_map(facts)
        case Quantity.ERROR_RATIO:
            return (
                f"{check.observed:.1f} times as far from float32 as the reference, "
                f"allowed {check.allowed:g}"
            )
        case Quantity.UPDATED_ELEMENTS:
            elements = "sampled elements" if facts["is_sampled"] else "elements"
            return (
                f"the update's error is {check.error:.1e}; {check.observed:,} of "
                f"{facts['moved']:,} {elements} are beyond rounding, allowed {check.allowed:,}"
            )
        case Quantity.UNEQUAL_ELEMENTS if facts and not check.holds:
            return f"{figures} (integers are held to mismatch_fraction alone)"
        case Quantity.NON_FINITE if facts:
            return _non_finite(facts)
        case Quantity.SHARED_NAN:
            nans = counted(int(check.observed), "NaN")
            return f"{nans} on both sides (set equal_nan to allow that)"
        case Quantity.REL_L2 if check.observed == math.inf:
            return "the reference is all zeros, and the candidate is not"
        case Quantity.ABSENT_GRADIENT:
            how = "absent" if facts["is_absent"] else "all zeros"
            return f"the {facts['side']}'s gradient is {how}"
        case Quantity.REPLICAS if isinstance(between := facts["check"], Check):
            return f"the {facts['side']}'s replicas disagree: {check_text(between)}"
    return figures


def draw_text(draw: Draw) -> str:
    """Why a difference after a draw proves nothing."""
    what = "dropout is active" if draw.is_dropout else "a random draw, such as dropout, was made"
    why = "the two sides draw different numbers"
    if draw.only_side:
        why = f"only the {draw.only_side} draws: was it left in training mode?"
    return f"{what} just before {draw.entry.name}, and {why}"


def figure(value: float) -> str:
    """A count in full, or an error to two digits."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.1e}" if value else "0"


def _noun(check: Check) -> str:
    noun = _NOUNS[check.quantity].format_map(check.facts or {})
    return noun.replace("_", " ") if check.quantity is Quantity.UNEQUAL_PART else noun


def _non_finite(counts: Facts) -> str:
    found = [
        f"{own[0]:,} NaN and {own[1]:,} infinite in the {side}"
        for side, own in counts.items()
        if isinstance(own, tuple) and any(own)
    ]
    return "; ".join(found) or "NaN or infinite on one side, and absent on the other"
