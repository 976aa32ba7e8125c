"""Gives the arrays in an optax state the names of their parameters, and the shared vocabulary."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracediff.recorder import FunctionalGradients, Leaf, State, Weight
from tracediff_jax.trees import BARE, arrays_in

_STATE_NAMES = {
    "mu": State.FIRST_MOMENT,
    "ema": State.FIRST_MOMENT,
    "nu": State.SECOND_MOMENT,
    "sum_of_squares": State.SECOND_MOMENT,
    "nu_max": State.MAX_SECOND_MOMENT,
    "trace": State.MOMENTUM,
}
_FACTORED = ("v", "v_row", "v_col")
_PLACEHOLDER = (1,)


def named_state(
    functional: FunctionalGradients, parameters: Sequence[Leaf], state: Any
) -> Iterator[Weight]:
    by_slot = {leaf.slot: leaf for leaf in parameters}
    arrays = arrays_in(state)
    is_adafactor = any("v_row" in leaf.slot.split(".") for leaf in arrays)
    counters = []
    for leaf in arrays:
        keys = leaf.slot.split(".")
        field, parameter = _split(keys, by_slot)
        if field == "count":
            counters.append(leaf.value)
        elif "hyperparams" in keys:
            continue
        elif parameter is None:
            yield Weight("", "", leaf.value, slot=field)
        else:
            slot: str | None = _STATE_NAMES.get(field, field)
            if is_adafactor and field in _FACTORED:
                slot = _factored_name(field, leaf.value.shape, parameter.value.shape)
            for name in functional.named([parameter]) if slot else ():
                yield replace(name, value=leaf.value, slot=str(slot))
    if counters:
        yield Weight("", "", counters[0], slot=State.STEP)


def _split(keys: Sequence[str], parameters: Mapping[str, Leaf]) -> tuple[str, Leaf | None]:
    """A path in the state is a field's name, and then perhaps the path of a parameter."""
    for start in range(1, len(keys)):
        if parameter := parameters.get(".".join(keys[start:])):
            return keys[start - 1], parameter
    return keys[-1], parameters.get(BARE)


def _factored_name(field: str, shape: tuple[int, ...], whole: tuple[int, ...]) -> State | None:
    """Adafactor keeps either `v` or both factors, and a placeholder for what it does not keep."""
    if field == "v":
        return State.SECOND_MOMENT if shape == whole else None
    if shape == _PLACEHOLDER:
        return None
    # optax's rows are a mean over the longest axis; other libraries' are over the last.
    second, longest = np.argsort(whole)[-2:]
    is_rows = (field == "v_row") == (longest > second)
    return State.SECOND_MOMENT_ROWS if is_rows else State.SECOND_MOMENT_COLUMNS
