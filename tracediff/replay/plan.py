"""Which of the reference's values go where, as learnt from a dry run of the candidate."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

from tracediff.align.model import Alignment, Pair, weight_key
from tracediff.align.sampling import SAME_WEIGHT, UNRELATED, Sampler
from tracediff.align.side import belongs_to_weight
from tracediff.errors import TracediffError
from tracediff.grouping import grouped
from tracediff.judge.noise.precision import is_low
from tracediff.measure.engine import measure
from tracediff.replay.choices import REORDERED, within_reordered_blocks
from tracediff.replay.feeds import Feed, can_be_fed
from tracediff.replay.inputs import Key, key_of, model_inputs, searches_beams
from tracediff.replay.mode import Mode
from tracediff.text import counted, listed
from tracediff.trace.dtypes import dtype_named
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.stages import Stage

_SAME_MODEL = 0.5
"""The share of the weights' elements that must have a partner."""


class Plan:
    def __init__(self, alignment: Alignment, mode: Mode, shaken: Mapping[Key, Feed]) -> None:
        """`shaken` are other values for some weights, by their keys in the first step."""
        self._shaken = shaken
        self.mode = mode
        self.alignment = alignment
        _check_same_model(alignment)
        self._sampler = Sampler()
        self._inputs = model_inputs(alignment)
        self._is_of_itself = alignment.reference.path == alignment.candidate.path
        outputs = (entry for entry in alignment.candidate if entry.stage is Stage.LOGITS)
        is_half = any(is_low(dtype_named(entry.dtype).eps) for entry in outputs)
        if mode.upcast and is_half and searches_beams(alignment):
            raise TracediffError(
                "in float32 the program's beam search may keep other beams than those that it "
                "would be fed. Replay it with greedy decoding, or without --upcast."
            )
        self._reordered = within_reordered_blocks(alignment)
        pairs = (
            pair
            for pair in alignment.pairs
            if can_be_fed(pair) and pair.candidate.entry not in self._reordered
        )
        self._pairs = grouped(pairs, lambda pair: key_of(pair.candidate.entry))
        self._losses = Counter(e.step for e in alignment.candidate if e.role is Role.LOSS)
        self._unlike = {
            weight_key(pair.candidate.entry)
            for pair in alignment.weights
            if not self._are_alike(pair)
        }

    @property
    def was_given_the_same(self) -> bool:
        """Whether the dry run already had the inputs, and weights, that it is to be given."""
        if self.mode.weights and self._unlike:
            return False
        return not (self.other_inputs or self.alignment.token_mismatches)

    @property
    def other_inputs(self) -> tuple[str, ...]:
        """The names of the dry run's inputs that were not the reference's."""
        inputs = (p for p in self.alignment.pairs if p.candidate.entry.stage is Stage.INPUTS)
        return tuple(
            dict.fromkeys(p.candidate.entry.name for p in inputs if not self._are_alike(p))
        )

    def given(self, key: Key) -> Feed | None:
        """What takes the place of one of the model's inputs or weights before it is recorded."""
        if key.stage is not Stage.PARAMETERS:
            return self._inputs.get(key)
        if shaken := self._shaken.get(key._replace(step=0)):
            return shaken
        pairs = self._pairs.get(key) if self.mode.weights and key.step == 0 else None
        return Feed.of(pairs) if pairs else None

    def after(self, entry: Entry) -> Feed | None:
        """What takes the place of a tensor once the candidate's own has been recorded."""
        pairs = self._pairs.get(key_of(entry))
        if not pairs or pairs[0].candidate.entry.shape != entry.shape or not self._is_fed(entry):
            return None
        if entry.role is Role.STATE and any(map(partial(_is_in_other_units, self._sampler), pairs)):
            return None
        return Feed.of(pairs)

    def is_paired(self, entry: Entry) -> bool:
        return key_of(entry) in self._pairs

    def why_not_isolated(self, isolated: set[Key]) -> Iterator[str]:
        trace = self.alignment.candidate
        reasons = {item.entry: item.reason for item in self.alignment.unpaired}
        reasons = dict.fromkeys(self._reordered, REORDERED) | reasons
        inner = [call for call in trace.calls.values() if call.parent is not None]
        mains = [inputs[0] for call in inner if (inputs := trace.tensors_of(call, Role.INPUT))]
        missed = [entry for entry in mains if key_of(entry) not in isolated]
        yield f"isolated {len(mains) - len(missed):,} of {counted(len(mains), 'call')}"
        default = "its values are not at hand when it runs, or have changed shape"
        for reason, entries in grouped(missed, lambda e: reasons.get(e, default)).items():
            yield f"not isolated: {listed(dict.fromkeys(e.path for e in entries))}: {reason}"

    def _is_fed(self, entry: Entry) -> bool:
        # A weight that differs may be stored in another form, which the reference's would break.
        if belongs_to_weight(entry) and weight_key(entry) in self._unlike:
            return False
        if entry.stage is Stage.PARAMETERS:
            # A program that is replayed on its own trace keeps the updates that it makes.
            return self.mode.upcast and not self._is_of_itself
        if entry.role is Role.GRADIENT and self._losses[entry.step] != 1:
            return False  # The trace holds only the sum over the micro-batches.
        is_kept = entry.cached or entry.optional or entry.stage in (Stage.INPUTS, Stage.LOSS)
        return self.mode.isolate and not is_kept and entry.role is not Role.NAMED

    def _are_alike(self, pair: Pair) -> bool:
        if not pair.is_measurable:
            return False
        exact = pair.reference.dtype.is_exact
        if exact and pair.candidate.entry.stage is Stage.INPUTS:
            return not measure(pair.reference, pair.candidate, pair.keep).outside
        return self._sampler.distance(pair.reference, pair.candidate) <= SAME_WEIGHT * (not exact)


def _is_in_other_units(sampler: Sampler, pair: Pair) -> bool:
    is_momentum = pair.reference.entry.slot == "momentum"
    return is_momentum and sampler.distance(pair.reference, pair.candidate) > 1.5


def _size_of_weights(trace: Trace) -> int:
    weights = (e for e in trace if e.stage is Stage.PARAMETERS and e.step == 0)
    return sum({entry.checksum: entry.size for entry in weights}.values())


def _check_same_model(alignment: Alignment) -> None:
    """The candidate may be an unfinished port, so the smaller of the two models counts."""
    whole, ported = map(_size_of_weights, alignment.traces)
    total = min(whole, ported or whole)
    paired = sum(pair.reference.size for pair in alignment.weights if pair.is_measurable)
    logits = (p for p in alignment.pairs if p.reference.entry.stage is Stage.LOGITS)
    outputs = (Sampler().distance(*pair.views) for pair in logits if pair.is_measurable)
    gives_the_same = min(outputs, default=math.inf) < UNRELATED  # Its weights have another form.
    if (paired < _SAME_MODEL * total and not gives_the_same) or not alignment.calls:
        found = f"{paired / total:.0%} of its weights have" if total else "none of its calls has"
        raise TracediffError(
            f"the program does not run the model in {alignment.reference.path}: {found} a "
            "partner of the same shape. Check the script and the trace, or give pairing rules "
            "with --config."
        )
