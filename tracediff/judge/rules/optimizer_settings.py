"""An optimizer's setting that differs is a fault, even where rounding hides what it does."""

from tracediff.align.model import Pair
from tracediff.judge.model import Assessment, Check, Status
from tracediff.judge.rounding.precision import is_low, stored_eps
from tracediff.judge.ruling_index import RulingIndex
from tracediff.measure.measurement import Measurement
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

SETTING = "setting"
OTHER_CONVENTION = "the updates agree, so one side makes up for this setting in its own code"
_VISIBLE_RATE = 0.01
_VISIBLE_DECAY = 16
"""In units of the weights' rounding."""


class SettingRule:
    def __init__(self, index: RulingIndex) -> None:
        self._index = index
        self._made_up_for: dict[str, bool] = {}

    def assess(self, pair: Pair, measured: Measurement) -> Assessment:
        name = pair.reference.entry.name
        ours, theirs = (float(view.read()) for view in (pair.reference, pair.candidate))
        check = Check.failed(SETTING, f"{name} is {theirs:.6g}, not {ours:.6g}")
        follows = self._index.first_difference
        if name not in self._made_up_for:
            self._made_up_for[name] = not follows and self._would_have_shown(pair, measured)
        return Assessment([check], follows, OTHER_CONVENTION * self._made_up_for[name])

    def _would_have_shown(self, pair: Pair, measured: Measurement) -> bool:
        """Whether this step's updates, which agree, were exact enough to show the difference."""
        entry, index = pair.reference.entry, self._index
        updates = [
            ruling
            for ruling in index.of_stage(entry.step, Stage.UPDATES)
            if ruling.entry.role is Role.PARAMETER and ruling.status is Status.PASS
            if not ruling.entry.optional
        ]
        rates = updates and index.learning_rates(updates[0].pair, entry.step)
        eps = max((stored_eps(ruling.pair) for ruling in updates), default=1.0)
        if not rates or is_low(eps):
            return False
        if entry.name == "weight_decay":  # Only where a side has none: it may decay by hand.
            is_by_hand = not (measured.reference_size and measured.candidate_size)
            return is_by_hand and rates[0] * measured.error_size > _VISIBLE_DECAY * eps
        if entry.name == "lr":
            return (
                measured.relative_error > _VISIBLE_RATE
                and measured.error_size > _VISIBLE_DECAY * eps
            )
        return entry.name in ("bias_correction", "maximize") and bool(rates[0])
