"""Writes weights as models use them, and notices those that change outside any optimizer."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracediff.capture.channel import Channel
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import Weight
from tracediff.trace import weight_samples
from tracediff.trace.dtypes import Array, HostTensor, as_values, dtype_named
from tracediff.trace.model import Role
from tracediff.trace.stages import Stage

_Key = tuple[str, str]
_SAMPLE = 32
_PROBES = 4
_LARGEST_STATISTIC = 1 << 16
_FULL_CALIBRATION_RUNS = 32


@dataclass(frozen=True)
class _Version:
    checksum: str
    shape: tuple[int, ...]
    sample: Array

    @classmethod
    def of(cls, snapshot: Snapshot) -> "_Version":
        tensor = snapshot.tensor
        flat = tensor.bits.reshape(-1)
        sample = as_values(
            flat[:: flat.size // _SAMPLE + 1], "uint8" if tensor.packing else tensor.dtype
        )
        return cls(snapshot.checksum, tensor.bits.shape, sample.real.astype(np.float64))


class WeightLog:
    def __init__(self, channel: Channel) -> None:
        self._channel, self._steps = channel, channel.steps
        self._shapes: set[tuple[int, ...]] = set()
        self._seen: dict[_Key, _Version] = {}
        """Each weight as it was when it was last looked at."""
        self._trained: set[_Key] = set()
        """The parameters that the program was seen to update by hand."""

    def add(self, weights: Iterable[Weight]) -> None:
        """Store each weight unless this step already holds it with the same bits."""
        steps = self._steps
        for weight, snapshot in self._snapshots(weights if steps.wants(Stage.PARAMETERS) else ()):
            known = steps.step.weights.setdefault(_key(weight), set())
            self._seen[_key(weight)] = _Version.of(snapshot)
            if snapshot.checksum not in known:
                known.add(snapshot.checksum)
                steps.add(weight.name, Stage.PARAMETERS, snapshot, weight.node, **_about(weight))

    def has_shape(self, shape: Sequence[int]) -> bool:
        """Whether some model has a weight of this shape, in any layout."""
        return bool(shape) and tuple(sorted(shape)) in self._shapes

    def add_sample(self, root: str, path: str, weights: Sequence[Weight]) -> None:
        """As a model begins a run: a few elements of each matrix, if its updates are not kept."""
        steps, number = self._steps, self._steps.step.number
        if not weight_samples.is_due(number) or steps.step.count("sample", root, path):
            return
        self._shapes.update(tuple(sorted(getattr(w.value, "shape", None) or ())) for w in weights)
        is_kept = steps.options.keeps_step(number) and steps.options.keeps_step(number - 1)
        if is_kept or steps.last_update is None or not steps.wants(Stage.UPDATES, briefly=True):
            return
        kept = (w for w in weights if w.role is Role.PARAMETER and steps.options.keeps_path(w.name))
        if rows := [row for weight in kept if (row := self._diagonal(weight.value)) is not None]:
            coarsest = max((row.dtype for row in rows), key=lambda x: dtype_named(x.name).eps)
            sample = Snapshot.of(HostTensor.of(np.array([row.astype(coarsest) for row in rows])))
            about = {"root": root, "path": path, "role": Role.WEIGHT_SAMPLE, "optional": True}
            steps.add(weight_samples.NAME, Stage.UPDATES, sample, **about)

    def _diagonal(self, weight: Any) -> Array | None:
        tensors = self._channel.framework_of(weight)
        if tensors is None or (grid := weight_samples.grid(weight.shape)) is None:
            return None
        is_on_host = type(weight) is np.ndarray
        if dtype_named(tensors.dtype(weight)).kind != "float" or not (
            is_on_host or tensors.can_sample(weight)
        ):
            return None
        part = self._steps.snapshot(weight[grid] if is_on_host else tensors.part(weight, grid))
        return None if part is None else weight_samples.diagonal(part.tensor.values())

    def notice_update(self, weights: Sequence[Weight]) -> None:
        """With no optimizer, parameters that have changed since a backward pass end the step."""
        steps = self._steps
        if steps.has_optimizer or steps.step.updated or steps.writer.ranks > 1:
            return
        parameters = sorted((w for w in weights if w.role is Role.PARAMETER), key=_size)
        trained = [weight for weight in parameters if _key(weight) in self._trained]
        if not steps.wants(Stage.PARAMETERS):  # A few small ones tell as much as all of them.
            parameters = (trained or parameters)[:_PROBES]
            for weight in (w for w in parameters if _key(w) not in self._seen):
                self._change_in(weight)
        watched = (w for w in parameters if steps.step.losses and _key(w) in self._seen)
        changes = {_key(w): change for w in watched if (change := self._change_in(w))}
        if _is_update(changes.values()) and not any(
            new.checksum in steps.step.weights.get(key, ()) for key, (_, new) in changes.items()
        ):
            steps.step.updated = True
            self._trained.update(changes)
            for weight, snapshot in self._snapshots(weights if steps.wants(Stage.UPDATES) else ()):
                steps.supersede(
                    weight.name, Stage.UPDATES, snapshot, optional=True, **_about(weight)
                )

    def notice_replaced(self, weights: Sequence[Weight]) -> None:
        """What a replay puts in their place is no update."""
        for weight in () if self._steps.has_optimizer else weights:
            if _key(weight) in self._seen:
                self._change_in(weight)

    def notice_statistics(self, weights: Sequence[Weight]) -> None:
        """After a run, keep the small buffers that it changed, as calibration does."""
        steps = self._steps
        buffers = (w for w in weights if w.role is Role.BUFFER and _size(w) <= _LARGEST_STATISTIC)
        is_wanted = steps.wants(Stage.UPDATES) and not steps.backward_passes
        for weight, snapshot in self._snapshots(buffers if is_wanted else ()):
            seen = self._seen.get(key := _key(weight))
            fits = seen and seen.shape == snapshot.tensor.bits.shape
            if (
                seen
                and fits
                and (seen.checksum != snapshot.checksum or key in steps.step.statistics)
            ):
                steps.step.statistics[key] = snapshot.kept()

    def has_run_enough(self, root: str) -> bool:
        """Whether a loop that only gathers statistics has been kept in full for long enough."""
        step = self._steps.step
        is_calibrating = not step.losses and any(root == own for own, _ in step.statistics)
        return is_calibrating and step.count("calibration", root) >= _FULL_CALIBRATION_RUNS

    def add_last(self, weights: Sequence[Weight]) -> None:
        """When the program ends: its last update by hand, or the weights that it ends with."""
        steps = self._steps
        self.notice_update(weights)
        if not (steps.keeps_briefs and Stage.UPDATES in steps.options.stages):
            return
        step = steps.step.number if steps.last_update is None else steps.last_update
        is_late = steps.last_update is not None and not steps.options.keeps_step(step)
        trains = steps.last_update is not None or steps.step.losses
        # With no training, a parameter may still have been changed after its last use.
        merged = (w for w in weights if w.role is Role.PARAMETER and _key(w) in self._seen)
        last = weights if is_late else () if trains else filter(self._change_in, merged)
        for weight, snapshot in self._snapshots(last):
            about = _about(weight) | {"step": step, "optional": True}
            steps.add(weight.name, Stage.UPDATES, snapshot, **about)

    def _change_in(self, weight: Weight) -> tuple[_Version, _Version] | None:
        if (snapshot := self._steps.snapshot(weight.value)) is None:
            return None
        new = _Version.of(snapshot)
        old, self._seen[_key(weight)] = self._seen.get(_key(weight), new), new
        return (old, new) if old.shape == new.shape and old.checksum != new.checksum else None

    def _snapshots(self, weights: Iterable[Weight]) -> Iterator[tuple[Weight, Snapshot]]:
        for weight in weights:
            if self._steps.options.keeps_path(weight.name) and (
                snapshot := self._steps.snapshot(weight.value)
            ):
                yield weight, snapshot


def _is_update(changes: Collection[tuple[_Version, _Version]]) -> bool:
    """In JAX two models of one class share their names, but they are not this near each other."""
    with np.errstate(all="ignore"):
        moved = sum(np.square(new.sample - old.sample).sum() for old, new in changes)
        size = sum(np.square(old.sample).sum() for old, _ in changes)
    return bool(changes) and not 0 < size < moved


def _key(weight: Weight) -> _Key:
    return weight.root, weight.name


def _about(weight: Weight) -> dict[str, object]:
    return {"root": weight.root, "path": weight.name, "role": weight.role}


def _size(weight: Weight) -> int:
    return math.prod(getattr(weight.value, "shape", None) or ())
