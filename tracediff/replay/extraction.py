"""One call of one module as a trace of its own, and as arrays for a unit test."""

import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from tracediff.errors import TracediffError
from tracediff.text import dotted
from tracediff.trace.destination import claim
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.model import Call, Entry, Role, Settings, Trace
from tracediff.trace.opening import open as open_trace
from tracediff.trace.sketch import chunk_of, sketch_of
from tracediff.trace.stages import Stage
from tracediff.trace.writer import TraceWriter


@dataclass(frozen=True)
class RecordedCall:
    """Arrays by name, in the order and the layout in which they were recorded."""

    inputs: dict[str, Array]
    parameters: dict[str, Array]
    outputs: dict[str, Array]
    settings: Settings


def load_call(path: str | os.PathLike[str]) -> RecordedCall:
    """Load the first call of a trace, such as one that `tracediff extract` wrote."""
    trace = open_trace(path)
    if not trace.calls:
        raise TracediffError(
            f"{trace.path} holds no module call. Make one with `tracediff extract`."
        )
    root = next(iter(trace.calls.values()))
    inputs, outputs = (trace.tensors_of(root, role) for role in (Role.INPUT, Role.OUTPUT))
    groups = inputs, list(weights_of(trace, root)), outputs
    given, weights, results = ({entry.name: entry.read() for entry in group} for group in groups)
    return RecordedCall(given, weights, results, root.settings)


def extract_call(source: str, module: str, output: Path, *, step: int | None, force: bool) -> int:
    """Returns the number of bytes written."""
    trace = open_trace(source)
    if trace.ranks > 1:
        raise TracediffError(
            f"{trace.path} was recorded on {trace.ranks} ranks, and a module can be extracted only "
            "from one process's trace. Extract it from a run on a single device."
        )
    top = find_call(trace, module, step)
    if output.resolve().is_relative_to(Path(source).resolve()):
        raise TracediffError(f"{output} would overwrite {trace.path}. Choose another path.")
    destination = claim(output, force=force)
    try:
        _copy(trace, top, destination.writer)
        destination.complete()
    except BaseException as error:
        destination.abandon()
        if isinstance(error, OSError):
            raise TracediffError(f"cannot write {output}: {error.strerror}.") from None
        raise
    return destination.writer.bytes_written


def find_call(trace: Trace, module: str, step: int | None) -> Call:
    path, _, number = module.rpartition("#")
    path, occurrence = (path, int(number) - 1) if path and number.isdecimal() else (module, 0)
    calls = [
        call for call in trace.calls.values() if path == (call.path or call.root) and not call.brief
    ]
    for call in calls:
        if call.occurrence == occurrence and step in (None, call.step):
            if not trace.tensors_of(call, Role.OUTPUT):
                raise TracediffError(f"{trace.path} has no results of {module}. Record it in full.")
            return call
    nearest = get_close_matches(path, {call.path for call in trace.calls.values()}, n=1)
    way_out = f"Did you mean {nearest[0]!r}?" if nearest and not calls else "See `tracediff show`."
    when = "" if step is None else f" in step {step}"
    raise TracediffError(f"{trace.path} has no call of {module!r}{when}. {way_out}")


def _copy(trace: Trace, top: Call, writer: TraceWriter) -> None:
    """The call becomes the root, so that the result compares with a recording of that module."""

    def inside(path: str) -> str:
        return "" if path == top.path else path.removeprefix(f"{top.path}.")

    def add(entry: Entry, **about: Any) -> None:
        kept = {
            key: getattr(entry, key)
            for key in ("stage", "role", "slot", "cached", "after_draw", "optional")
        }
        kept |= {
            "step": 0,
            "root": top.type,
            "path": inside(entry.path),
            "placement": entry.placement,
        }
        if not entry.absent:
            writer.add_entry(_as_stored(entry), **(kept | about))

    writer.add_environment(trace.environment)
    writer.add_note(f"extracted from the call of {top.path or top.root} in step {top.step}")
    for weight in weights_of(trace, top):
        add(weight, name=inside(weight.path))
    copies: dict[int | None, Call] = {}
    for call in trace.calls.values():
        if call is top or call.parent in copies:
            path, parent = inside(call.path), copies.get(call.parent)
            about = asdict(call) | {"step": 0, "root": top.type, "path": path}
            about["parent"] = parent.id if parent else None
            about["occurrence"] = sum(other.path == path for other in copies.values())
            copies[call.id] = writer.add_call(
                **{k: about[k] for k in about.keys() - {"id", "rank"}}
            )
    for entry in trace:
        if entry.call in copies and entry.role in (Role.INPUT, Role.OUTPUT):
            copy = copies[entry.call]
            place = {"call": copy.id, "occurrence": copy.occurrence}
            add(
                entry,
                **place,
                **(_as_root(entry) if entry.call == top.id else {"name": inside(entry.name)}),
            )


def _as_stored(entry: Entry) -> HostTensor:
    """A quantised tensor stays packed."""
    if sketch := sketch_of(entry):
        raise sketch.refusal()
    chunk = chunk_of(entry)
    assert chunk is not None
    chunk.verify()
    return HostTensor(chunk.bits(), chunk.dtype, entry.packing)


def _as_root(entry: Entry) -> dict[str, Any]:
    is_input = entry.role is Role.INPUT
    name = entry.slot if is_input or entry.slot[:1].isalpha() else dotted("output", entry.slot)
    stage = Stage.INPUTS if is_input else Stage.LOGITS
    return {"name": name, "stage": Stage.ACTIVATIONS if entry.cached else stage}


def weights_of(trace: Trace, call: Call) -> Iterator[Entry]:
    prefix = f"{call.path}." if call.path else ""
    for entry in trace:
        is_weight = (entry.stage, entry.step, entry.root) == (
            Stage.PARAMETERS,
            call.step,
            call.root,
        )
        if is_weight and entry.path.startswith(prefix) and not entry.occurrence:
            yield entry
