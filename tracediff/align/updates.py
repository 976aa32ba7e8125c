"""Turns the samples of two trainings' weights into the updates between them, row for row."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product

import numpy as np

from tracediff.align.sampling import as_plain_floats
from tracediff.grouping import grouped
from tracediff.measure.view import View
from tracediff.trace.dtypes import Array, dtype_named
from tracediff.trace.in_memory import holding
from tracediff.trace.model import Entry, Role, Trace

_SAME_MATRIX = 0.1
"""The first samples of one matrix are this close. Those of two are about 1.4 apart."""


def with_sampled_updates(reference: Trace, candidate: Trace) -> tuple[Trace, Trace]:
    """With each sample replaced by its change since the last, under one name on both sides."""
    ref, cand = (
        grouped((e for e in trace if _is_sample(e)), lambda e: (e.root, e.path, e.shape)).values()
        for trace in (reference, candidate)
    )
    if not (ref or cand):
        return reference, candidate
    changes: dict[Entry, Entry] = {}
    for a, b in product(ref, cand):
        steps = {entry.step for entry in a} & {entry.step for entry in b}
        if a[0].step != b[0].step:  # As a model is replaced, a side may still sample the old one.
            steps -= {min(steps, default=0)}
        shared = [[e for e in side if e.step in steps and e not in changes] for side in (a, b)]
        if len(shared[0]) == len(shared[1]) > 1:
            changes |= _changes(*shared)
    first, second = (
        replace(
            trace, entries=[changes.get(e, e) for e in trace if e in changes or not _is_sample(e)]
        )
        for trace in (reference, candidate)
    )
    return first, second


def _is_sample(entry: Entry) -> bool:
    return entry.role is Role.WEIGHT_SAMPLE


def _changes(ref: Sequence[Entry], cand: Sequence[Entry]) -> Iterator[tuple[Entry, Entry]]:
    if any(View(e).is_sampled or e.absent or len(e.shape) != 2 for e in (*ref, *cand)):
        return
    rows = _same_rows(_values(ref[0]), _values(cand[0]))
    name = f"sampled updates of {ref[0].path or ref[0].root}"
    for samples, own in zip((ref, cand), rows, strict=True) if rows[0].size else ():
        for before, after in pairwise(samples):
            values = _values(after)[own]
            rounding = dtype_named(after.dtype).eps * float(np.sqrt(np.mean(values**2)))
            change = holding(after, values - _values(before)[own])
            yield after, change.replace(name=name, step=after.step - 1, resolution=rounding)


def _values(sample: Entry) -> Array:
    return as_plain_floats(sample.read())


def _same_rows(ref: Array, cand: Array) -> tuple[Array, Array]:
    """The rows that are each other's only like. One that a layout has reordered has none."""
    if ref.shape[1] != cand.shape[1]:
        return np.arange(0), np.arange(0)
    gaps = np.array([np.abs(cand - row).sum(axis=1) for row in ref])
    is_alike = gaps < _SAME_MATRIX * np.abs(ref).sum(axis=1, keepdims=True)
    is_only = (is_alike.sum(axis=1, keepdims=True) == 1) & (is_alike.sum(axis=0) == 1)
    own, others = np.nonzero(is_alike & is_only)
    return own, others
