"""Works out what a tensor's axes mean, from the shape of what the model was given."""

from enum import StrEnum

from tracediff.align.model import Pair
from tracediff.trace.model import Entry, Role, Trace

_MOST_COLOURS = 4


class Axis(StrEnum):
    BATCH = "batch row"
    POSITION = "position"
    HEAD = "head"
    CHANNEL = "channel"
    HEIGHT = "image row"
    WIDTH = "image column"
    ROW = "row"
    COLUMN = "column"
    OTHER = "index"


def axes_of(pair: Pair, reference: Trace) -> list[Axis]:
    entry, shape = pair.reference.entry, pair.reference.shape
    given = _model_input(entry, reference)
    if given is not None and len(given) == len(shape) == 4:
        image = [Axis.HEIGHT, Axis.WIDTH]
        is_channels_first = given[1] <= _MOST_COLOURS or given[2] == given[3] != given[1]
        return [
            Axis.BATCH,
            *([Axis.CHANNEL, *image] if is_channels_first else [*image, Axis.CHANNEL]),
        ]
    if given is not None and len(given) in (2, 3) and (axes := _sequence_axes(entry, given)):
        return axes if len(axes) == len(shape) else [Axis.OTHER] * len(shape)
    if len(shape) == 2:
        return [Axis.ROW, Axis.COLUMN if given is None else Axis.CHANNEL]
    if len(shape) == 3 and (given is not None or entry.role is Role.NAMED):
        return [Axis.BATCH, Axis.POSITION, Axis.CHANNEL]
    return [Axis.OTHER] * len(shape)


def _sequence_axes(entry: Entry, given: tuple[int, ...]) -> list[Axis] | None:
    shape, (batch, length) = entry.shape, given[:2]
    if len(shape) == 4 and shape[0] == batch and shape[2] == length:
        return [Axis.BATCH, Axis.HEAD, Axis.POSITION, Axis.CHANNEL]
    if len(shape) == 4 and shape[:2] == (batch, length):
        return [Axis.BATCH, Axis.POSITION, Axis.HEAD, Axis.CHANNEL]
    if len(shape) == 3 and shape[:2] == (length, batch) and batch != length:
        return [Axis.POSITION, Axis.BATCH, Axis.CHANNEL]
    if len(shape) == 2 and batch == 1 and shape[0] == length > 1:
        return [Axis.POSITION, Axis.CHANNEL]
    return [Axis.BATCH, Axis.POSITION] if shape == given and entry.dtype.startswith("int") else None


def _model_input(entry: Entry, trace: Trace) -> tuple[int, ...] | None:
    if entry.call is None:
        return None
    inputs = trace.tensors_of(trace.root_of(entry.call), Role.INPUT)
    return inputs[0].shape if inputs else None
