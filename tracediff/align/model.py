"""The result of aligning two traces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from tracediff.frozen import Frozen
from tracediff.measure.sketches.samples import is_sketched
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array
from tracediff.trace.model import Call, Entry, Role, Trace

SideName = Literal["reference", "candidate"]
WeightKey = tuple[str, str]
"""A weight's root and name."""
# How the reasons begin that later steps ask about.
TIED, AMBIGUOUS, OTHER_QUANTITY = "tied to", "ambiguous", "not the same quantity"
FOLDED_INTO = "folded into"


class Pair(Frozen, frozen=True, eq=False):
    """Two views of the same quantity. Their shapes differ only where no layout could fit."""

    reference: View
    candidate: View
    evidence: str
    keep: Array | None = None
    """False at padded positions. It broadcasts to the views' shape."""

    @property
    def entries(self) -> tuple[Entry, Entry]:
        return self.reference.entry, self.candidate.entry

    @property
    def present(self) -> list[View]:
        return [view for view in (self.reference, self.candidate) if not view.entry.absent]

    @property
    def is_measurable(self) -> bool:
        ours, theirs = self.reference, self.candidate
        are_present = ours.entry.data is not None and theirs.entry.data is not None
        return are_present and ours.shape == theirs.shape

    @property
    def is_of_results(self) -> bool:
        return Role.RESULT in (self.reference.entry.role, self.candidate.entry.role)

    @property
    def is_sketched(self) -> bool:
        return is_sketched(self.reference, self.candidate)


class Unpaired(Frozen, frozen=True, eq=False):
    side: SideName
    entry: Entry
    reason: str

    @property
    def is_tied(self) -> bool:
        """Whether it is only another name for a weight that has a partner."""
        return self.reason.startswith(TIED)

    @property
    def is_folded(self) -> bool:
        return self.reason.startswith(FOLDED_INTO)


@dataclass(frozen=True)
class Parting:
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

    @property
    def is_near_tie(self) -> bool:
        return self.margin is not None and self.noise is not None and self.margin <= 2 * self.noise

    def __str__(self) -> str:
        where = f"position {self.position}" + (f" of row {self.row}" if self.row else "")
        tokens = f"{self.reference_token} against {self.candidate_token}"
        text = f"the tokens part at {where} ({tokens}), and nothing after that is compared there"
        if self.margin is None or self.noise is None:
            return text
        tie = "a near tie" if self.is_near_tie else "not a near tie"
        return f"{text}; {tie}: the scores are {self.margin:.2g} apart, and off by {self.noise:.2g}"


@dataclass(frozen=True)
class Shortfall:
    """The reference ran a model more often than the candidate did, or on more tokens."""

    call: Call
    lacking: str


@dataclass(frozen=True, eq=False)
class Alignment:
    reference: Trace
    candidate: Trace
    pairs: Sequence[Pair]
    unpaired: Sequence[Unpaired]
    weights: Sequence[Pair]
    """One pair for each weight, whose layouts hold for its gradient, state and updates too."""
    calls: Sequence[tuple[Call, Call, str]]
    """The calls that correspond, with the evidence."""
    partings: Sequence[Parting]
    shortfalls: Sequence[Shortfall]
    warnings: Sequence[str]
    reorders_channels: bool = False
    """Whether some of the candidate's layers have their outputs in another order, as for RoPE."""
    folded: Mapping[Entry, float] = field(default_factory=dict)
    """The reference's weights that the candidate has folded a norm into, with the error left."""
    spare_runs: Collection[Call] = ()
    """The reference's runs that need no twin: on filler, a token ahead, or an evaluation."""
    keeps_briefs: bool = False
    """Whether both sides kept their models' inputs and results in every step."""


def weight_key(entry: Entry) -> WeightKey:
    return entry.root, entry.path
