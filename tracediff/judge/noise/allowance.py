"""An allowance: the error that a pair may have, with the named terms that it was worked out from.

    rounding = term(TermName.ROUNDING, 8 * eps)
    allowed = rounding.at_least(term(TermName.INPUT_ERROR, seen)).times(TermName.ONE_CALL, 16)

`allowed.limit` holds the figures, and `allowed.terms(Measure.TYPICAL)` says how one came about.
"""

from enum import StrEnum, auto

from tracediff.frozen import Frozen
from tracediff.measure.measurement import Measurement


class Measure(StrEnum):
    """One of the three figures of a `Noise`."""

    TYPICAL = "typical"
    WORST = "worst"
    SCALE = "scale"


class Noise(Frozen, frozen=True):
    """Relative errors: of the typical row, of the worst row, and of the tensor's norm.

    `a | b` is the larger of each figure, and `a & b` the smaller.
    """

    typical: float = 0.0
    worst: float = 0.0
    scale: float = 0.0

    @classmethod
    def seen_in(cls, measured: Measurement) -> "Noise":
        return cls(measured.typical_row, measured.worst_row, scale_error(measured))

    @classmethod
    def even(cls, error: float) -> "Noise":
        return cls(error, error, error)

    def __getitem__(self, measure: Measure) -> float:
        figure: float = getattr(self, measure)
        return figure

    def __le__(self, other: "Noise") -> bool:
        return (
            self.typical <= other.typical
            and self.worst <= other.worst
            and self.scale <= other.scale
        )

    def __or__(self, other: "Noise") -> "Noise":
        return Noise(
            max(self.typical, other.typical),
            max(self.worst, other.worst),
            max(self.scale, other.scale),
        )

    def __and__(self, other: "Noise") -> "Noise":
        return Noise(
            min(self.typical, other.typical),
            min(self.worst, other.worst),
            min(self.scale, other.scale),
        )

    def __add__(self, other: "Noise") -> "Noise":
        return Noise(
            self.typical + other.typical, self.worst + other.worst, self.scale + other.scale
        )

    def __mul__(self, factor: "float | Noise") -> "Noise":
        by = _as_noise(factor)
        return Noise(self.typical * by.typical, self.worst * by.worst, self.scale * by.scale)


def scale_error(measured: Measurement) -> float:
    """The relative difference of the two sides' norms."""
    gap = abs(measured.candidate_size - measured.reference_size)
    return gap / measured.size if gap else 0.0


class TermName(StrEnum):
    """What a term of an allowance stands for. `report/content/wording.py` has the words."""

    # Rounding
    ROUNDING = auto()
    UNDERFLOW = auto()
    ONE_CALL = auto()
    ONE_KERNEL = auto()
    WHOLE_MODEL = auto()
    LONG_SUM = auto()
    CHANCE_IN_SCALE = auto()
    CEILING = auto()
    # The forward pass
    INPUT_ERROR = auto()
    WEIGHT_ERROR = auto()
    BIAS_ERROR = auto()
    CHANNEL_ERROR = auto()
    ACCOUNTED_ERROR = auto()
    CARRIED_ON = auto()
    BFLOAT16_SCALE = auto()
    CONDITIONING = auto()
    UNSEEN_CALLS = auto()
    PREPROCESSING = auto()
    STRESS = auto()
    OUTLIERS = auto()
    INNER_VALUE = auto()
    RESULT_ERROR = auto()
    ORDINARY_RESULT = auto()
    DIGITS = auto()
    # Training
    LOGITS_ERROR = auto()
    LOSS = auto()
    CROSS_ENTROPY = auto()
    FALLEN_LOSS = auto()
    FORWARD_ERROR = auto()
    BACKWARD = auto()
    KINKS = auto()
    CROSSED_KINKS = auto()
    GRADIENT_ERROR = auto()
    OPTIMIZER = auto()
    SETTINGS_ROUNDING = auto()
    SCHEDULE = auto()
    EARLIER_VALUE = auto()
    STATISTIC = auto()
    DRIFT = auto()
    ROWS = auto()
    NOISY_STEPS = auto()
    SCALE_SHARE = auto()
    # Quantisation
    FORMAT = auto()
    QUANTIZED_ACTIVATIONS = auto()
    SMALL_ROWS = auto()
    TIPPED_CODES = auto()
    # Measurement
    MEASURED = auto()
    SOURCES_SHARE = auto()
    NOISE_MARGIN = auto()
    SUMMARY = auto()


class Operator(StrEnum):
    """How a term, or another allowance, joins what stands before it."""

    START = auto()
    TIMES = auto()
    PLUS = auto()
    AT_LEAST = auto()
    AT_MOST = auto()


class Term(Frozen, frozen=True):
    """One step of the sum that gives a figure. Its operator is START, TIMES or PLUS."""

    operator: Operator
    name: TermName
    value: float


class Allowance(Frozen, frozen=True, eq=False):
    """The error that a pair may have, as an expression. Start one with `term`."""

    limit: Noise
    _name: TermName
    _operator: Operator = Operator.START
    _left: "Allowance | None" = None
    _right: "Allowance | None" = None

    def times(self, name: TermName, gain: float | Noise) -> "Allowance":
        return self._with(Operator.TIMES, term(name, gain), self.limit * gain)

    def plus(self, name: TermName, error: float | Noise) -> "Allowance":
        added = term(name, error)
        return self._with(Operator.PLUS, added, self.limit + added.limit) if error else self

    def at_least(self, floor: "Allowance") -> "Allowance":
        if floor.limit <= self.limit:
            return self
        return self._with(Operator.AT_LEAST, floor, self.limit | floor.limit)

    def at_most(self, ceiling: "Allowance") -> "Allowance":
        if self.limit <= ceiling.limit:
            return self
        return self._with(Operator.AT_MOST, ceiling, self.limit & ceiling.limit)

    def terms(self, measure: Measure) -> list[Term]:
        """The terms that give one figure when taken from left to right.

        Of a floor or a ceiling, only the side that decided the figure is there.
        """
        if self._left is None or self._right is None:
            return [Term(Operator.START, self._name, self.limit[measure])]
        if self._operator in (Operator.TIMES, Operator.PLUS):
            last = Term(self._operator, self._name, self._right.limit[measure])
            return [*self._left.terms(measure), last]
        is_left = self._left.limit[measure] == self.limit[measure]
        return (self._left if is_left else self._right).terms(measure)

    def _with(self, operator: Operator, right: "Allowance", limit: Noise) -> "Allowance":
        return Allowance(limit, right._name, operator, self, right)


def term(name: TermName, error: float | Noise) -> Allowance:
    """The allowance of one term. A plain number stands for all three figures."""
    return Allowance(_as_noise(error), name)


def _as_noise(value: float | Noise) -> Noise:
    return value if isinstance(value, Noise) else Noise(value, value, value)
