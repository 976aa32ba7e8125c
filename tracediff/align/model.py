"""The result of aligning two traces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from tracediff.frozen import Frozen
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Entry, Role, Trace

SideName = Literal["reference", "candidate"]
SIDES: tuple[SideName, SideName] = ("reference", "candidate")
WeightKey = tuple[str, str]
"""A weight's root and name."""


class PairKind(Enum):
    """What a later step must know about how a pair was made."""

    PLAIN = auto()
    CHOSEN_TOKENS = auto()
    """The tokens that two generations chose from the same scores."""
    LOSS_TOTALS = auto()
    """The sums or means of a step's losses, where the sides have different micro-batches."""
    NAMESAKES = auto()
    """Two results with one name, key, file or label."""
    OTHER_ROW_ORDER = auto()
    """Two results of one name, each with its rows in the order of its own batches."""
    BY_PLACE = auto()
    """A wrong tensor of a dump, and the last of the values that it could be."""
    REORDERED_CHANNELS = auto()
    """Two weights, one with its channels in another order within an axis."""


class UnpairedKind(Enum):
    """What a later step must know about why a tensor has no partner."""

    UNMATCHED = auto()
    TIED = auto()
    """It is only another name for a weight that has a partner."""
    FOLDED = auto()
    """It belongs to a norm that the other side has folded into a layer, or folding made it."""
    AMBIGUOUS = auto()
    """Several of the other side's weights could be its partner."""


class Pair(Frozen, frozen=True, eq=False):
    """Two views of the same quantity. Their shapes differ only where no layout could fit."""

    reference: View
    candidate: View
    evidence: str
    keep: Array | None = None
    """False at padded positions. It broadcasts to the views' shape."""
    kind: PairKind = PairKind.PLAIN
    basis: "tuple[Pair, ...]" = ()
    """The pairs that this one was inferred from, as an output's gradient is from the output."""

    @property
    def views(self) -> tuple[View, View]:
        return self.reference, self.candidate

    @property
    def entries(self) -> tuple[Entry, Entry]:
        return self.reference.entry, self.candidate.entry

    @property
    def present(self) -> list[View]:
        return [view for view in (self.reference, self.candidate) if not view.entry.absent]

    @property
    def is_measurable(self) -> bool:
        ref, cand = self.reference, self.candidate
        are_present = ref.entry.data is not None and cand.entry.data is not None
        return are_present and ref.shape == cand.shape

    @property
    def is_of_results(self) -> bool:
        return Role.RESULT in (self.reference.entry.role, self.candidate.entry.role)

    @property
    def is_sampled(self) -> bool:
        """Whether only a sample of a side's elements is known, so that errors are estimates."""
        return self.reference.is_sampled or self.candidate.is_sampled


class Unpaired(Frozen, frozen=True, eq=False):
    """A tensor that has no partner, and why not."""

    side: SideName
    entry: Entry
    reason: str
    kind: UnpairedKind = UnpairedKind.UNMATCHED


@dataclass(frozen=True)
class TokenMismatch:
    """The point at which two generations chose different tokens."""

    step: int
    position: int
    row: int
    reference_token: int
    candidate_token: int
    margin: float | None
    """How far apart the reference scored the two tokens."""
    noise: float | None
    """The largest difference between the two sides' scores for those two tokens."""
    is_after_training: bool = False
    """In a step that is not kept in full, where the weights have drifted and no draw is seen."""
    tokens: tuple[View, View] | None = field(default=None, compare=False)
    """The two, as they were fed back."""
    scores: Entry | None = field(default=None, compare=False)
    """The reference's output that they were chosen from."""
    choices: Pair | None = field(default=None, compare=False)
    """The tensors that hold the two choices, unless different random draws went into them."""


@dataclass(frozen=True)
class Shortfall:
    """The reference ran a model more often than the candidate did, or on more tokens."""

    call: Call
    lacking: str


@dataclass(frozen=True, eq=False)
class Alignment:
    """Which tensors and calls of two traces correspond. It does not say whether they agree."""

    reference: Trace
    candidate: Trace
    pairs: Sequence[Pair]
    unpaired: Sequence[Unpaired]
    weights: Sequence[Pair]
    """One pair for each weight, whose layouts hold for its gradient, state and updates too."""
    calls: Sequence[tuple[Call, Call, str]]
    """The calls that correspond, with the evidence."""
    token_mismatches: Sequence[TokenMismatch]
    shortfalls: Sequence[Shortfall]
    warnings: Sequence[str]
    reorders_channels: bool = False
    """Whether some of the candidate's layers have their outputs in another order, as for RoPE."""
    folded: Mapping[Entry, float] = field(default_factory=dict)
    """The reference's weights that the candidate has folded a norm into, with the error left."""
    spare_runs: Collection[Call] = ()
    """The reference's runs that need no partner: on filler, a token ahead, or an evaluation."""
    summed_losses: Collection[Entry] = ()
    """The losses of micro-batches that are paired only as their step's total."""
    is_judged_by_ends: bool = False
    """Whether the results answer for runs that do not line up. The judge decides that."""
    distances: Mapping[Pair, float] = field(default_factory=dict)
    """For the inputs and outputs of calls, how far apart their samples are. See `Sampler`."""

    @property
    def traces(self) -> tuple[Trace, Trace]:
        return self.reference, self.candidate

    @property
    def keeps_briefs(self) -> bool:
        """Whether both sides kept their models' inputs and results in every step."""
        return self.reference.keeps_briefs and self.candidate.keeps_briefs


def weight_key(entry: Entry) -> WeightKey:
    return entry.root, entry.path
