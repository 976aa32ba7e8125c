"""What rounding costs at a given precision: in a call, a kernel, a long sum or a whole model."""

import math

from tracediff.judge import tuning
from tracediff.judge.noise.allowance import Allowance, Noise, TermName, term
from tracediff.judge.noise.precision import BFLOAT16_EPS, FLOAT32_EPS, is_low

EXACT = term(TermName.INPUT_ERROR, 0.0)
"""An input error of zero, for code whose inputs agree bit for bit."""


def least_noise(eps: float) -> Noise:
    """The error that one call leaves, even in exact inputs."""
    return (tuning.HALF_ROUNDING if is_low(eps) else tuning.FLOAT32_ROUNDING) * eps


def after_one_call(given: Allowance, eps: float) -> Allowance:
    """The most that one call may make of the error in what it was given."""
    if eps > BFLOAT16_EPS:
        return after_one_call(given, BFLOAT16_EPS).at_least(_narrow_rounding(eps))
    gain = tuning.HALF_CALL_GAIN if is_low(eps) else tuning.FLOAT32_CALL_GAIN
    return term(TermName.ROUNDING, least_noise(eps)).at_least(given).times(TermName.ONE_CALL, gain)


def after_one_kernel(eps: float) -> Allowance:
    """The most for a kernel, which may fuse several operations that each round."""
    if is_low(eps) and eps <= BFLOAT16_EPS:
        return term(TermName.ONE_KERNEL, tuning.HALF_KERNEL_ROUNDING * eps)
    return after_whole_model(eps)


def after_whole_model(eps: float) -> Allowance:
    """The most that a whole model may build up, where nothing shows how it got there."""
    if eps > BFLOAT16_EPS:
        return after_whole_model(BFLOAT16_EPS).at_least(_narrow_rounding(eps))
    if is_low(eps):
        return term(TermName.WHOLE_MODEL, tuning.HALF_MODEL_ROUNDING * eps)
    share = max(eps / FLOAT32_EPS, tuning.LEAST_FLOAT64_SHARE)
    return term(TermName.WHOLE_MODEL, tuning.FLOAT32_MODEL_ERROR * share)


def error_of_sum(terms: int, *, has_one_sign: bool) -> float:
    """What a plain float32 loop loses. Terms of one sign are all rounded the same way."""
    biased = tuning.BIASED_SUM_ROUNDING * terms if has_one_sign else 0.0
    return (tuning.SUM_ROUNDING * math.sqrt(terms) + biased) * FLOAT32_EPS


def _narrow_rounding(eps: float) -> Allowance:
    return term(TermName.ROUNDING, tuning.NARROW_ROUNDING * eps)
