"""Views of arrays in memory, and a slow exact measurement to hold the real one against."""

from dataclasses import dataclass
from decimal import Decimal, localcontext
from fractions import Fraction

import numpy as np

from tracediff.measure.view import View
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.model import Entry, Role
from tracediff.trace.stages import Stage


@dataclass
class InMemory:
    array: np.ndarray

    def bits(self):
        return self.array


def view(values, dtype=None):
    tensor = HostTensor.of(np.array(values, dtype))
    tensor.bits.flags.writeable = False
    about = {"id": 0, "name": "x", "stage": Stage.LOGITS, "step": 0, "role": Role.NAMED}
    shape = tensor.bits.shape
    return View(Entry(dtype=tensor.dtype, shape=shape, data=InMemory(tensor.bits), **about))


def numbers(array):
    """The values as Python's own integers or floats."""
    kind = int if "int" in array.dtype.name or array.dtype == bool else float
    return [kind(value) for value in array.flat]


def root(value):
    with localcontext(prec=40):
        return float((Decimal(value.numerator) / value.denominator).sqrt())


def exact_measurement(reference, candidate, keep):
    """What `measure` must give for real numbers, one element at a time and in fractions."""
    kept = np.broadcast_to(keep, reference.shape).ravel()
    pairs = enumerate(zip(numbers(reference), numbers(candidate), strict=True))
    pairs = {place: pair for place, pair in pairs if kept[place]}
    special = {p: (a, b) for p, (a, b) in pairs.items() if not np.isfinite([a + 0.0, b]).all()}
    unequal = [p for p, (a, b) in special.items() if a != b and (a == a or b == b)]
    finite = {p: tuple(map(Fraction, pair)) for p, pair in pairs.items() if p not in special}
    errors = {place: abs(b - a) for place, (a, b) in finite.items()}
    count = Fraction(len(finite) or 1)
    squares_a = sum(a * a for a, _ in finite.values())
    squares_b = sum(b * b for _, b in finite.values())
    product = sum(a * b for a, b in finite.values())
    cosine = None
    if squares_a and squares_b:
        cosine = root(product**2 / (squares_a * squares_b)) * (1 if product > 0 else -1)
    counts = {
        "elements": len(pairs),
        "masked": reference.size - len(pairs),
        "outside": len(unequal) + sum(error > 0 for error in errors.values()),
        "reference_nans": sum(a != a for a, _ in special.values()),
        "candidate_nans": sum(b != b for _, b in special.values()),
        "shared_nans": sum(a != a and b != b for a, b in special.values()),
        "reference_infinities": sum(abs(a) == np.inf for a, _ in special.values()),
        "candidate_infinities": sum(abs(b) == np.inf for _, b in special.values()),
        "unequal_non_finite": len(unequal),
        "unequal_bits": 0,
    }
    if reference.dtype == candidate.dtype:
        a, b = reference.ravel(), candidate.ravel()
        counts["unequal_bits"] = sum(
            a[p : p + 1].tobytes() != b[p : p + 1].tobytes() for p in pairs
        )
    sizes = {
        "max_abs": float(max(errors.values(), default=0)),
        "mean_abs": float(sum(errors.values()) / count),
        "error_size": root(sum(error**2 for error in errors.values()) / count),
        "reference_size": root(squares_a / count),
        "candidate_size": root(squares_b / count),
    }
    return Expected(counts, sizes, cosine, errors, unequal)


@dataclass
class Expected:
    counts: dict
    sizes: dict
    cosine: float | None
    errors: dict
    """The exact error at each flat place that is finite on both sides."""
    unequal_non_finite: list
