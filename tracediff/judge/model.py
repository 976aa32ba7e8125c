"""What the judge decides, as data: about one pair, one divergence and the whole comparison.

None of it holds a sentence. `explain/wording.py` and `report/content/wording.py` have the words.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from functools import cached_property

from tracediff.align.model import Alignment, Pair, SideName, Unpaired
from tracediff.config.tolerances import NONE_GIVEN, Tolerance, ToleranceRule
from tracediff.frozen import Frozen
from tracediff.judge.noise.allowance import Allowance, Measure, Noise, Term
from tracediff.measure.measurement import Measurement
from tracediff.measure.values import Obstacle
from tracediff.trace.model import Call, Entry
from tracediff.trace.operations import Operation
from tracediff.trace.stages import Stage

Facts = Mapping[str, object]
"""The names and figures that a finding's sentence quotes."""


class Verdict(StrEnum):
    """The answer on a comparison, or on a part of one."""

    PASS = "pass"
    FAIL = "fail"
    INCONCLUSIVE = "inconclusive"


class Status(StrEnum):
    """How one pair came out of its checks. The ledger takes it as evidence."""

    PASS = "pass"
    EXCUSED = "excused"
    """It differs, for a reason that is no fault."""
    FAIL = "fail"
    INHERITED = "inherited"
    """It differs, and so does something that it was computed from."""
    INCONCLUSIVE = "inconclusive"
    """It differs, but a random draw or rounding may explain that."""

    @classmethod
    def after(cls, difference: "Ruling | None") -> "Status":
        """The status of a pair that differs, given the difference that it was computed from."""
        if difference is None:
            return cls.FAIL
        return cls.INCONCLUSIVE if difference.status is cls.INCONCLUSIVE else cls.INHERITED

    @property
    def agrees(self) -> bool:
        return self in (Status.PASS, Status.EXCUSED)


class Quantity(StrEnum):
    """What a check holds to a limit."""

    # Relative errors, against an allowance
    ERROR = auto()
    WORST_ROW = auto()
    SCALE = auto()
    BESIDE_OUTLIERS = auto()
    SIZE = auto()
    DRIFT = auto()
    UPDATE_ERROR = auto()
    SCORES = auto()
    INNER_TERM = auto()
    ERROR_RATIO = auto()
    # Counts
    UPDATED_ELEMENTS = auto()
    UNEQUAL_ELEMENTS = auto()
    UNEQUAL_PART = auto()
    NON_FINITE = auto()
    SHARED_NAN = auto()
    # Tolerances that the user gives
    OUTSIDE = auto()
    REL_L2 = auto()
    MAX_ABS = auto()
    KL = auto()
    ARGMAX = auto()
    UNCHECKED_ROWS = auto()
    PRESENT_SIZE = auto()
    FINITE = auto()
    NONZERO = auto()
    # What either is so or is not
    SHAPE = auto()
    DTYPE = auto()
    ABSENT_GRADIENT = auto()
    EPS = auto()
    DROPOUT = auto()
    SETTING = auto()
    REPLICAS = auto()


_MEASURES = {Quantity.WORST_ROW: Measure.WORST, Quantity.SCALE: Measure.SCALE}


class Check(Frozen, frozen=True):
    """One quantity of a pair, against its limit."""

    quantity: Quantity
    observed: float
    allowed: float
    allowance: Allowance | None = None
    """Where the limit comes from. For updated elements, it is each element's own limit."""
    facts: Facts | None = None
    error: float | None = None
    """The relative error behind a check that counts elements."""
    catches: float | None = None
    """A relative error in the tensor that would surely fail this check."""

    @classmethod
    def within(cls, allowance: Allowance, quantity: Quantity, observed: float) -> "Check":
        """Holds a relative error to its figure of an allowance."""
        allowed = allowance.limit[_MEASURES.get(quantity, Measure.TYPICAL)]
        catches = allowed if quantity in (Quantity.ERROR, Quantity.DRIFT) else None
        return cls(quantity, observed, allowed, allowance, catches=catches)

    @classmethod
    def failed(cls, quantity: Quantity, **facts: object) -> "Check":
        return cls(quantity, 1, 0, facts=facts)

    @property
    def holds(self) -> bool:
        return self.observed <= self.allowed

    @property
    def share(self) -> float:
        """The share of the limit that is used."""
        if not self.allowed:
            return math.inf if self.observed else 0.0
        return self.observed / self.allowed

    @property
    def terms(self) -> list[Term]:
        """How the limit came about. Empty if it is a count, or the user gave it."""
        measure = _MEASURES.get(self.quantity, Measure.TYPICAL)
        return self.allowance.terms(measure) if self.allowance else []


class Reason(StrEnum):
    """Why a difference is no fault. `rules.RULES` says which kinds of pair may claim which."""

    # Choices that rounding tipped
    NEAR_TIE = auto()
    REROUTED = auto()
    ROUTED = auto()
    REORDERED = auto()
    TIED_GROUPS = auto()
    QUANTIZED_STEP = auto()
    SAMPLED_QUANTIZED_STEP = auto()
    TIPPED_RESULT = auto()
    TIPPED_CODES = auto()
    REPLAYED = auto()
    # Values that are nothing but rounding, or that nothing reads
    ZERO_GRADIENT = auto()
    UNUSED_GRADIENT = auto()
    ZERO_RESULT = auto()
    WITHIN_FLOOR = auto()
    # The same mathematics in another form
    FOLDED_NORM = auto()
    OTHER_FORM = auto()
    FORM_AFTER_DIFFERENCE = auto()
    DIVIDED_LOSS = auto()
    LOSS_SCALE = auto()
    SCALED_MOMENTUM = auto()
    COMPENSATED_SETTING = auto()
    # Quantised tensors
    SAME_VALUES = auto()
    TOLERANCE_ON_VALUES = auto()
    TOLERANCE_ON_CODES = auto()
    # Two tensors that are not the same quantity
    MASK_ENCODING = auto()
    STALE_BUFFER = auto()
    OTHER_RESULT = auto()
    OTHER_MEANING = auto()
    OTHER_RUN = auto()
    OTHER_BYTES = auto()
    PERCENTAGE = auto()
    UNPROVEN = auto()
    OTHER_TOTAL = auto()
    OTHER_SHAPE = auto()
    DISPATCH_ORDER = auto()
    RESULTS_AGREE = auto()
    CONSUMER_AGREES = auto()
    PARENT_AGREES = auto()
    # Claims that a summary can neither prove nor refute. Their value stays open.
    UNSEEN_TIE = auto()
    UNSEEN_FORM = auto()


class Unit(StrEnum):
    """What the indices of an excuse count."""

    ROWS = auto()
    """The tensor's rows, or the tokens of the mixture of experts that it lies in."""
    ELEMENTS = auto()
    """Flat positions in the reference's layout."""
    STEPS = auto()
    """Training steps, in each of which the whole tensor is covered."""


class Excuse(Frozen, frozen=True, eq=False):
    """A claim that some rows, elements or steps of a value differ for a reason that is no fault."""

    reason: Reason
    unit: Unit
    indices: tuple[int, ...]
    facts: Facts | None = None

    @classmethod
    def of(cls, reason: Reason, unit: Unit, indices: Iterable[int], **facts: object) -> "Excuse":
        return cls(reason, unit, tuple(map(int, indices)), facts)

    @classmethod
    def of_whole(cls, reason: Reason, entry: Entry, **facts: object) -> "Excuse":
        """Covers all of a tensor, in its own step and no other."""
        return cls(reason, Unit.STEPS, (entry.step,), facts)


class Draw(Frozen, frozen=True, eq=False):
    """A random draw just before a tensor. Two frameworks never draw the same numbers."""

    entry: Entry
    is_dropout: bool
    only_side: SideName | None
    """The side that draws, if the other never does."""


class Doubt(StrEnum):
    """How rounding may explain an error that is beyond its allowance."""

    TIPPED_CHOICE = auto()
    NEAR_MISS = auto()
    MAGNIFIED = auto()
    LONG_SUM = auto()
    ESTIMATE = auto()
    DRIFT = auto()


class Problem(Enum):
    """What a gap is about."""

    # The candidate lacks something, or has too much
    NO_STEP = auto()
    NO_STAGE = auto()
    NO_MATCHING_STAGE = auto()
    SHORTFALL = auto()
    IDLE_KERNEL = auto()
    NO_OUTPUT = auto()
    NO_MAIN_OUTPUT = auto()
    NOTHING_COMPARED = auto()
    REQUIRED = auto()
    UNSAVED = auto()
    OVERWRITTEN = auto()
    EXTRA_STEPS = auto()
    EXTRA_VALUES = auto()
    BROKEN_SANITY_RULE = auto()
    UNMET_SANITY_RULE = auto()
    # The traces cannot settle it
    INCOMPLETE = auto()
    UNREAD_FILE = auto()
    STAGE_NOT_RECORDED = auto()
    UNSEEN_UPDATES = auto()
    REPLACED_UNPAIRED = auto()
    ISOLATED = auto()
    OTHER_TOKENS = auto()
    OTHER_ROW_ORDER = auto()
    CHILD_PROCESS = auto()
    # A value has no partner, and no other evidence
    LOSS_NOT_COMPARED = auto()
    USED_RESULT = auto()
    UNMATCHED_RUN = auto()
    UPDATE_NOT_COMPARED = auto()
    GRADIENT_NOT_COMPARED = auto()
    NO_EVIDENCE = auto()
    # A value passed, but so would a fault
    ERROR_HAS_GROWN = auto()
    ONLY_ESTIMATED = auto()
    QUANTIZATION_NOISE = auto()
    DRIFTED_APART = auto()
    # A summary is too little
    NEEDS_ELEMENTS = auto()
    UNSEEN_TIE = auto()
    UNSEEN_FORM = auto()
    UNPROVEN_TOLERANCE = auto()


class Ruling(Frozen, frozen=True, eq=False):
    """All that was decided about one pair."""

    pair: Pair
    measurement: Measurement
    status: Status
    checks: Sequence[Check]
    """The most telling first."""
    tolerance: Tolerance = NONE_GIVEN
    is_within_allowance: bool = False
    """Whether it is, even if a given tolerance is what it was held to."""
    excuse: Excuse | None = None
    """Set exactly if the status is EXCUSED."""
    draw: Draw | None = None
    """Set on the first INCONCLUSIVE pair after a draw."""
    doubt: Doubt | None = None
    """Set on the first INCONCLUSIVE pair that rounding may explain."""
    eps: float = 0.0
    """The coarsest precision that went into it."""
    noise: Noise | None = None
    """How far rounding moves the reference's own value, if that was measured."""
    is_replayed: bool = False
    """Whether a float32 replay got it right, so that its logic is known to be."""
    too_noisy: Problem | None = None
    """Why its PASS proves nothing."""
    inner: tuple[Operation, Operation] | None = None
    """Where the difference shows, if that is only on the way to the pair."""

    @property
    def entry(self) -> Entry:
        return self.pair.reference.entry

    @property
    def check(self) -> Check:
        """The first check that fails, or else the first."""
        return next((check for check in self.checks if not check.holds), self.checks[0])

    @property
    def catches(self) -> float | None:
        """A relative error that would surely have failed. None for counts and given tolerances."""
        return self.checks[0].catches

    @property
    def is_rounding(self) -> bool:
        """Whether its whole error is known to be rounding, which later values then inherit."""
        return self.status is Status.PASS or self.is_excused_as(Reason.REPLAYED)

    def is_excused_as(self, *reasons: Reason) -> bool:
        return self.excuse is not None and self.excuse.reason in reasons


@dataclass(frozen=True, eq=False)
class Divergence:
    """A difference that nothing earlier accounts for, and the module or weight to blame."""

    ruling: Ruling
    reference: str
    candidate: str
    calls: tuple[Call, Call] | None = None
    agreeing: Sequence[Ruling] = ()
    """What the blamed code was given, all of which agrees."""
    source: str = ""
    """The candidate's line that was running."""
    origin: Ruling | None = None
    """The tensor where it began, if that was at padded positions only."""


@dataclass(frozen=True)
class Gap:
    """Something other than a pair that differs, which keeps a comparison from passing."""

    problem: Problem
    verdict: Verdict
    entries: Sequence[Entry] = ()
    """The tensors concerned, if there are any."""
    facts: Facts = field(default_factory=dict)
    broken_rule: Check | None = None
    """The sanity rule that the candidate's first entry breaks."""

    @property
    def entry(self) -> Entry | None:
        return next(iter(self.entries), None)


class Standing(StrEnum):
    """Where a value of the reference stands in the ledger. The worst comes first."""

    DIFFERS = "differs"
    FOLLOWS = "follows"
    OPEN = "open"
    """Nothing vouches for it. Every value starts here."""
    AGREES = "agrees"
    COVERED = "covered"
    """It was not compared, but what it feeds was."""
    UNUSED = "unused"
    LEFT_OUT = "left_out"
    """The user's options left it out, or a summary is too little to compare it."""


@dataclass(frozen=True, eq=False)
class Ledger:
    """The standing of every value of the reference, and the gaps. Every verdict comes from it."""

    standings: Mapping[Entry, Standing]
    gaps: Sequence[Gap] = ()

    @property
    def verdict(self) -> Verdict:
        """One difference fails. Otherwise a pass needs every value closed, and no gap."""
        standings, gaps = set(self.standings.values()), {gap.verdict for gap in self.gaps}
        if standings & {Standing.DIFFERS, Standing.FOLLOWS} or Verdict.FAIL in gaps:
            return Verdict.FAIL
        return Verdict.INCONCLUSIVE if Standing.OPEN in standings or gaps else Verdict.PASS

    def of_stage(self, stage: Stage) -> "Ledger":
        return Ledger(
            {entry: own for entry, own in self.standings.items() if entry.stage is stage},
            [gap for gap in self.gaps if gap.entry and gap.entry.stage is stage],
        )

    def of_values(self, entries: Iterable[Entry]) -> "Ledger":
        """The ledger of some values. A part of a quantised tensor stands for the whole."""
        return Ledger({entry: self._by_id[entry.id] for entry in entries})

    @cached_property
    def _by_id(self) -> Mapping[int, Standing]:
        return {entry.id: standing for entry, standing in self.standings.items()}


@dataclass(frozen=True)
class PrecisionDrop:
    """Where one side alone first has a lower precision, which widens the later allowances."""

    side: SideName
    dtype: str
    entry: Entry | None = None
    """None if the side only saved such values in a wider type."""
    other_dtype: str = ""


@dataclass(frozen=True, eq=False)
class Judgement:
    """The whole of one comparison."""

    alignment: Alignment
    """Without the pairs in `other_quantities`, whose tensors count as unpaired."""
    rulings: Sequence[Ruling]
    """In the order of cause."""
    unpaired: Sequence[Unpaired]
    divergences: Sequence[Divergence]
    ledger: Ledger
    unmeasured: Mapping[Pair, Obstacle]
    """The pairs that a summary is not enough to compare."""
    other_quantities: Mapping[Pair, Excuse]
    loss_scale: Excuse | None
    precision_drops: Sequence[PrecisionDrop]
    ignored: int
    config_path: str | None
    """The config that applied without being asked for."""
    idle_tolerances: Sequence[ToleranceRule]
    """Those that match no tensor."""
    is_noise_measured: bool

    @property
    def verdict(self) -> Verdict:
        return self.ledger.verdict

    @property
    def gaps(self) -> Sequence[Gap]:
        return self.ledger.gaps
