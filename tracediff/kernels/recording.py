"""Writes one case of a kernel into the running recording, with its gradients and their floors."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from tracediff.capture import api
from tracediff.capture.kernel import kernel
from tracediff.capture.session import Session
from tracediff.kernels.accuracy import Values, Yardstick, is_judged
from tracediff.kernels.cases import GRADIENT, REPEATED, Case
from tracediff.kernels.running import GRADIENT_OF, OUTPUT, BoundKernel
from tracediff.kernels.values import rms
from tracediff.trace.dtypes import Array
from tracediff.trace.model import CHANGED, NOT_FINITE, REFUSED, Entry, Role

Floor = tuple[float, float]
"""How far rounding may move a tensor's elements: the root mean square, and the most."""


def record_case(runner: BoundKernel, case: Case, name: str, usual: Values | None = None) -> None:
    """Floors are measured if `usual` is given, which is what the kernel gives for the example.

    The kernel first runs unrecorded, so that a case which it refuses leaves only its name.
    """
    session, inputs = api.active, runner.cases.inputs_of(case)
    assert session is not None
    labels = _labels(runner, case)
    try:
        with session.paused:
            found = runner.run(case, inputs)
    except Exception as error:
        if case.is_example:
            raise
        with session.calls.labelled(labels, {REFUSED: type(error).__name__}):
            kernel(lambda: None, name=name)()
        return
    with session.paused:
        yardstick = usual and Yardstick(runner, case, inputs, found, usual)
        floors = {key: _figures(yardstick.floor(key)) for key in found.values} if yardstick else {}
    is_finite = case.is_example or is_judged(found.results, usual or {})
    with session.calls.labelled(labels, {} if is_finite else {NOT_FINITE: True}):
        # Of repeated calls only the last is recorded, in the state that the others have left.
        last = replace(case, variation="") if case.variation == REPEATED else case
        with _root_entries(session, _floors_by_slot(runner, floors)) as entries:
            replace(runner, function=kernel(runner.function, name=name)).launch(last, inputs)
    log = session.calls.log
    for key, gradient in found.entering.items():
        if output := entries.get((Role.OUTPUT, _slot(key))):
            session.deliver(partial(log.add_gradient, output, gradient))
    for argument in runner.cases.differentiated if found.gradients else ():
        key, gradient = GRADIENT_OF + argument.name, found.gradients[argument.name]
        is_finite = case.is_example or is_judged({key: gradient}, usual or {})
        if given := entries.get((Role.INPUT, argument.slot)):
            about = {"floor": floors.get(key), "optional": not is_finite}
            session.deliver(partial(log.add_gradient, given, gradient, **about))


@contextmanager
def _root_entries(
    session: Session, floors: Mapping[str, Floor]
) -> Iterator[Mapping[tuple[Role, str], Entry]]:
    """Once the block has ended, the tensors of the kernel that it called, by role and slot."""
    every: list[Entry] = []
    found: dict[tuple[Role, str], Entry] = {}
    session.steps.entry_listeners.append(every.append)
    session.calls.log.floors = floors
    try:
        yield found
        session.deliver(lambda: None)  # What a lazy device still holds.
    finally:
        session.calls.log.floors = {}
        session.steps.entry_listeners.remove(every.append)
    root = min((entry.call for entry in every if entry.call is not None), default=None)
    found |= {(entry.role, entry.slot): entry for entry in every if entry.call == root}


def _slot(result: str) -> str:
    return result.removeprefix(OUTPUT).removeprefix(".")


def _floors_by_slot(runner: BoundKernel, floors: Mapping[str, Floor]) -> dict[str, Floor]:
    written = {x.name: CHANGED + x.slot for x in runner.cases.example.arguments}
    return {written.get(key, _slot(key)): floor for key, floor in floors.items()}


def _labels(runner: BoundKernel, case: Case) -> dict[str, str]:
    """They name no argument, since the other side's kernel may have other names for them."""
    if case.is_example:
        return {"case": "the example"}
    example = runner.cases.example
    shapes = (example.shape_of(x, dict(case.sizes)) for x in example.inputs)
    target = "the gradient" if case.target == GRADIENT else f"input {case.target + 1}"
    variation = f"{case.variation} ({target})" if case.variation else "none"
    labels = {"shapes": " ".join("x".join(map(str, shape)) for shape in shapes if shape)}
    return labels | {"variation": variation} | ({"dtype": case.dtype} if case.dtype else {})


def _figures(floor: Array) -> Floor:
    floor = floor.clip(max=np.finfo(np.float32).max)  # A nudge may take a divisor to nothing.
    return rms(floor), float(floor.max(initial=0))
