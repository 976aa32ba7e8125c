"""Finds the padded positions, which hold junk that no measure should see.

Padding is read from a rule in the config, from a mask among a call's inputs or logged beside
them, or from the tokens themselves. It becomes a pair's `keep`.
"""

import math
import re
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache

import numpy as np

from tracediff.config.settings import MaskRule
from tracediff.config.tolerances import name_matches
from tracediff.grouping import grouped
from tracediff.measure.floats import LARGEST_READ
from tracediff.measure.layouts import Shape
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.model import Call, Entry, Role, Trace
from tracediff.trace.operation_names import MOVES
from tracediff.trace.operations import Graph, Operation
from tracediff.trace.stages import COMPUTED

_MASK = re.compile(r"mask", re.IGNORECASE)
_OTHER_MASK = re.compile(r"loss|label|head|masked|decoder|causal|special", re.IGNORECASE)
_KERNEL_PADDING = re.compile("attention_mask|pad", re.IGNORECASE)
_CONVENTION = re.compile(r"(attention|attn)_mask", re.IGNORECASE)
"""By convention it is true at real tokens."""
_LIKE_PADDING = re.compile(
    r"pad|(^|[./])((src|input|seq|token|key|encoder)_)?masks?$", re.IGNORECASE
)
_ABOUT_THE_SAME_TOKENS = re.compile("pos|type|segment|label|cos|sin", re.IGNORECASE)


def is_mask(entry: Entry) -> bool:
    """Whether a tensor is called a mask, of whatever kind."""
    return bool(_MASK.search(entry.slot or entry.name))


def real_positions(
    entries: Iterable[Entry], shape: Shape | None, rule: MaskRule, tokens: Entry | None = None
) -> Array | None:
    """True at the real tokens of a [batch, time] input. None if it has no padding.

    `entries` are searched for a mask; `shape` is the input's, if that is known. `tokens` is the
    input itself, whose constant positions confirm a mask.
    """
    if not rule.enabled:
        return None
    if rule.lengths:
        if shape and shape[:1] != (len(rule.lengths),):
            return None
        length = shape[1] if shape and len(shape) > 1 else max(rule.lengths)
        real = np.arange(length) < np.array(rule.lengths)[:, None]
        return real[:, ::-1] if rule.left else real
    for entry in entries:
        if rule.tensor is None:
            found = _as_padding_mask(entry, tokens) if is_mask(entry) else None
        else:
            found = _as_matrix(entry) if name_matches(entry, rule.tensor) else None
        if found is not None:
            return None if found.all() else found.astype(bool)
    return None


def real_in_call(
    call: Call, inputs: Iterable[Entry], main: Entry | None, rule: MaskRule, graph: Graph
) -> Array | None:
    """`real_positions` of a call's main input, by the masks among its other inputs."""
    masks = (entry for entry in inputs if entry is not main and not _is_of_encoder(entry, main))
    if call.is_kernel and not rule.tensor:
        # A kernel's `mask` is as likely to be part of what it computes.
        masks = (entry for entry in masks if _KERNEL_PADDING.search(entry.slot))
    elif not rule.tensor:
        masks = (entry for entry in masks if not (is_mask(entry) and _only_selects(entry, graph)))
    return real_positions(masks, main.shape if main else None, rule, main)


def _only_selects(mask: Entry, graph: Graph) -> bool:
    """Whether all that a mask is seen to do is to choose between two computed tensors.

    Padding is filled, zeroed or handed on. This mask hides nothing, whatever it is called.
    """
    forms = [*filter(None, [graph.maker(mask)])]
    uses: list[Operation] = []
    for form in forms:
        for reader in graph.readers(form):
            is_form = not reader.is_float or reader.name in MOVES
            if reader not in forms:
                (forms if is_form else uses).append(reader)
    chosen = ([x for x in graph.operands(use) if x.is_float and x.operands] for use in uses)
    return bool(uses) and all(use.name == "where" for use in uses) and all(x[1:] for x in chosen)


def _is_of_encoder(entry: Entry, main: Entry | None) -> bool:
    """Whether an input belongs to the encoder, so that it says nothing of the decoder's padding."""
    is_decoder = main is not None and main.slot.startswith("decoder_")
    has_tokens = main is not None and dtype_named(main.dtype).is_exact
    return is_decoder or (has_tokens and entry.slot.startswith("encoder_"))


class NamedPadding:
    """The padding of tensors that belong to no call, by a mask that was logged in their step."""

    def __init__(self, entries: Iterable[Entry], rule: MaskRule) -> None:
        self._named = grouped((e for e in entries if e.role is Role.NAMED), lambda e: e.step)
        self._rule = rule
        self._of_step = cache(self._find_in_step)

    def real_positions(self, entry: Entry) -> Array | None:
        if entry.stage not in COMPUTED or is_mask(entry):
            return None
        if self._rule.lengths:
            return real_positions((), entry.shape, self._rule)
        if not self._rule.tensor and "decoder" in entry.name:
            return None  # Its tokens are not those of the usual mask.
        return self._of_step(entry.step)

    def _find_in_step(self, step: int) -> Array | None:
        """Where any tensor may be logged, only the usual name is taken for a padding mask."""
        named = self._named.get(step, [])
        masks = (e for e in named if self._rule.tensor or "attention_mask" in e.name)
        return real_positions(masks, None, self._rule)


class Padding(Enum):
    """A way to read which of a batch's tokens are padding."""

    MASKED = auto()
    KEPT = auto()
    """None of them, whatever the mask says."""
    RIGHT = auto()
    """With no mask, as where only the cache knows each prompt's length."""
    LEFT = auto()

    def real_places(self, tokens: Array, real: Array, row: int) -> list[int]:
        """The places of one row's real tokens. `real` is what the batch's mask says."""
        is_real = real[row] | (self is Padding.KEPT)
        if self in (Padding.RIGHT, Padding.LEFT) and min(tokens.shape) > 1:
            step = 1 if self is Padding.LEFT else -1
            inwards = tokens[:, ::step]
            pad = next(iter(_repeated_at_end(inwards[:, ::-1])), 0)
            is_real = is_real & np.logical_or.accumulate(inwards[row] != pad)[::step]
        places: list[int] = np.flatnonzero(is_real).tolist()
        return places


def pad_tokens(tokens: Array) -> set[int]:
    """The tokens that may pad a batch on the right, for which a causal model needs no mask."""
    return set(_repeated_at_end(tokens).tolist())


def unpadded_lengths(text: Array, places: range, batch: Array, pads: set[int]) -> range:
    """The shorter lengths that a text, at these places of a batch's row, has without its pads."""
    is_padded = places.stop == batch.shape[1] > 1 and text[-1] in pads
    others = np.flatnonzero(text != text[-1])
    needed = int(others[-1]) + 1 if is_padded and others.size else len(text)
    # One token more in every row is no padding, but a second end-of-text.
    return range(needed, len(text) - (set(batch[:, -1].tolist()) <= pads))


def is_padded_tail(tokens: Array, positions: Array) -> bool:
    """Whether these positions end a batch, and hold one token in all its rows."""
    is_tail = positions.size > 1 and positions[-1] == tokens.shape[1] - 1
    return bool(is_tail and np.unique(tokens[:, positions]).size == 1)


def _repeated_at_end(tokens: Array) -> Array:
    """The last token of each row that ends with it twice."""
    ends = tokens[:, -2:]
    return np.asarray(ends[ends[:, 0] == ends[:, -1], 0])


def kept_positions(view: View, real: Array | None, *, is_packed: bool) -> Array | None:
    """A pair's `keep`, from its call's real tokens. `is_packed` is for a packed model input."""
    keep = None if is_mask(view.entry) else spread_mask(real, view.shape)
    if is_packed and "label" in view.entry.slot:
        # Nothing predicts a document's first token, and only a packed row must say so.
        return np.asarray((np.arange(view.shape[-1]) > 0) & (True if keep is None else keep))
    return keep


def spread_mask(real: Array | None, shape: Shape) -> Array | None:
    """A [batch, time] mask in a form that broadcasts to a tensor, if the tensor has those axes."""
    if real is None:
        return None
    batch, length = real.shape
    rest = len(shape) - 2
    if rest == 2 and shape[0] == batch and shape[2] == length:  # [batch, heads, time, ...]
        queries = real[:, None, :, None]
        return queries & real[:, None, None, :] if shape[3] == length else queries
    if shape[:2] == (batch, length):
        return real.reshape(batch, length, *[1] * rest)
    if shape[:2] == (length, batch):
        return real.T.reshape(length, batch, *[1] * rest)
    if shape[:1] == (batch * length,) and rest >= 0:
        return real.reshape(-1, *[1] * (rest + 1))
    if rest == 1 and (shape[0], shape[2]) == (batch, length):  # [batch, channels, time]
        return real[:, None, :]
    return None


def real_in(keep: Array | None) -> Array | None:
    """The [batch, time] mask that was spread over a tensor with those axes first."""
    is_padding = keep is not None and keep.ndim > 1 and keep.size == math.prod(keep.shape[:2])
    return keep.reshape(keep.shape[:2]) if keep is not None and is_padding else None


def _as_matrix(entry: Entry) -> Array | None:
    shape = entry.shape
    if (
        entry.absent
        or View(entry).is_sampled
        or not entry.size
        or not shape
        or entry.size not in (shape[0] * shape[-1], shape[-1])
    ):
        return None
    return entry.read().reshape(-1, shape[-1]).astype(np.float64)


def _as_padding_mask(entry: Entry, tokens: Entry | None) -> Array | None:
    """An entry read as a padding mask, True at real tokens. None if it does not look like one.

    A reading is preferred if `tokens` is constant where it says padding. Otherwise the name
    decides.
    """
    name = entry.slot or entry.name
    if _OTHER_MASK.search(name) or (values := _as_matrix(entry)) is None:
        return None
    if (values < 0).any():  # Added to the scores, and so zero where tokens are real.
        readings: list[Array] = [values == 0]
    elif not np.isin(values, (0, 1)).all():
        return None
    elif _CONVENTION.search(name) or values.all():
        readings = [values == 1]
    else:
        readings = [values == 1, values == 0]
    # A row of nothing but padding fills a batch, but could also be a real one read the wrong way.
    readings = [r for r in readings if _is_padding(r) and (len(readings) == 1 or r.any(1).all())]
    if confirmed := [real for real in readings if _is_constant_outside(tokens, real)]:
        return confirmed[0]
    if not (_CONVENTION.search(name) or _LIKE_PADDING.search(name)):
        return readings[0] if readings and readings[0].all() else None
    # Most batches are as long as their longest row, and the others are padded on the right.
    return max(readings, key=lambda real: (real.all(axis=1).any(), real[:, 0].all()), default=None)


def _is_padding(real: Array) -> bool:
    """Padding leaves each row one run of tokens, which starts at one end."""
    is_one_run = (np.count_nonzero(np.diff(real, axis=1), axis=1) <= 1).all()
    is_causal = len(real) > 1 and np.array_equal(real, np.tri(len(real), dtype=bool))
    return bool(is_one_run and real.any() and not is_causal)


def _is_constant_outside(tokens: Entry | None, real: Array) -> bool:
    if tokens is None or View(tokens).is_sampled or tokens.shape[:2] != real.shape:
        return False
    if tokens.size > LARGEST_READ or np.count_nonzero(~real) < 2:
        return False
    padding = View(tokens).read()[~real]
    return bool((padding == padding[0]).all())


def second_stream(trace: Trace) -> set[Entry]:
    """The tensors that continue an input other than their root's first."""
    found: set[Entry] = set()
    is_second: dict[str | None, bool] = {}
    latest = False
    for entry in trace:
        if entry.call is None or entry.role not in (Role.INPUT, Role.OUTPUT):
            continue
        call = trace.calls[entry.call]
        if call.parent is None and entry.role is Role.INPUT:
            main = trace.tensors_of(call, Role.INPUT)[0]
            if entry is main:
                is_second, latest = {}, False
            is_second.setdefault(entry.checksum, entry is not main and _is_sequence(entry, main))
        elif entry.checksum not in is_second:
            maker = call if entry.role is Role.OUTPUT else trace.calls[call.parent or 0]
            given = [is_second.get(e.checksum) for e in trace.tensors_of(maker, Role.INPUT)]
            # Code that is given both, the first first, runs the encoder and then the decoder.
            has_both = maker.parent is None or (any(given) and not given[0])
            is_second[entry.checksum] = latest if has_both or not given else bool(given[0])
        if is_second[entry.checksum]:
            found.add(entry)
        if not is_mask(entry) and (entry.role is Role.OUTPUT or call.parent is not None):
            latest = is_second[entry.checksum]
    return found


def _is_sequence(entry: Entry, main: Entry) -> bool:
    is_side_input = is_mask(entry) or entry.cached or _ABOUT_THE_SAME_TOKENS.search(entry.slot)
    return not is_side_input and len(entry.shape) > 1 and entry.shape[:1] == main.shape[:1]
