"""How far rounding was seen to move each value of the reference.

That is measured by perturbed runs of the reference's own program, or by a baseline.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from tracediff.align.model import Pair
from tracediff.judge.model import Check
from tracediff.judge.noise.allowance import Noise
from tracediff.judge.noise.precision import is_low
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Entry, Trace
from tracediff.trace.stages import Stage

ValueKey = tuple[int, Stage, str, str]
"""What finds a value again in another run of its program."""
NoiseTable = Mapping[int, Noise]
"""By an entry's id, its error in units of the eps that caused it."""


@dataclass(frozen=True)
class MeasuredNoise:
    """The measured rounding error of each reference value. False if nothing was measured."""

    coarse: NoiseTable = field(default_factory=dict)
    """Under rounding as in half precision, which also tips choices and flips ReLUs."""
    fine: NoiseTable = field(default_factory=dict)
    """Under rounding as in float32. Where one table is empty, the other stands in for it."""

    @classmethod
    def stored_in(cls, reference: Trace) -> "MeasuredNoise":
        return cls(
            {entry.id: Noise(*entry.noise) for entry in reference if entry.noise},
            {entry.id: Noise(*entry.fine_noise) for entry in reference if entry.fine_noise},
        )

    def __bool__(self) -> bool:
        return bool(self.coarse or self.fine)

    def in_eps(self, entry: Entry, eps: float) -> Noise | None:
        """A value's noise in units of `eps`. None if no run moved it."""
        preferred, other = (self.coarse, self.fine) if is_low(eps) else (self.fine, self.coarse)
        return (preferred or other).get(entry.id)

    def renumbered(self, origins: Mapping[int, int]) -> "MeasuredNoise":
        """For another trace. `origins` gives the reference's id for each of that trace's."""
        coarse, fine = (
            {own: table[id] for own, id in origins.items() if id in table}
            for table in (self.coarse, self.fine)
        )
        return MeasuredNoise(coarse, fine)


@dataclass(frozen=True)
class Experiments:
    """What other runs of the two programs have shown."""

    noise: MeasuredNoise = field(default_factory=MeasuredNoise)
    replayed: Collection[ValueKey] = frozenset()
    """The reference's values that a replay of the candidate computed in float32, and got right."""
    inaccurate: Mapping[ValueKey, Check] = field(default_factory=dict)
    """Those in which the candidate proved far less accurate than the reference."""


def value_key(entry: Entry) -> ValueKey:
    return entry.step, entry.stage, entry.root, entry.label


def largest_errors(seen: Iterable[tuple[Pair, Measurement, float]]) -> NoiseTable:
    """The table from some pairs, each with its measurement and the eps of its run."""
    table: dict[int, Noise] = {}
    for pair, measured, eps in seen:
        if eps and measured.error_size:
            id = pair.reference.entry.id
            table[id] = table.get(id, Noise()) | Noise.seen_in(measured) * (1 / eps)
    return table


def as_stored(noise: Noise) -> list[float]:
    """The three figures as a list, rounded to three digits to be the same on every processor."""
    return [float(f"{figure:.3g}") for figure in (noise.typical, noise.worst, noise.scale)]
