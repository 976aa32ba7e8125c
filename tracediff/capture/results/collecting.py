"""Decides which of the values that leave a program are results, and writes those to the trace."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from hashlib import file_digest
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracediff.capture.calls.describe import (
    is_called_by_framework,
    is_called_by_user,
    program_positions,
)
from tracediff.capture.calls.following import Calls
from tracediff.capture.calls.models import weights_in
from tracediff.capture.calls.scopes import RunningCode
from tracediff.capture.channel import Channel
from tracediff.capture.operations.following import Operations
from tracediff.capture.operations.node import Node, Position, unwatched_node
from tracediff.capture.operations.operation_log import sent
from tracediff.capture.results.contents import Contents, safe_name
from tracediff.capture.results.descent import Descent
from tracediff.capture.results.origins import Origin, Origins, Place
from tracediff.capture.results.text import digest, series_in, words_in
from tracediff.capture.step_writer import Snapshot
from tracediff.capture.tensors.leaves import Weight, find_leaves
from tracediff.capture.tensors.plain import is_plain
from tracediff.text import dotted
from tracediff.trace.dtypes import Array, HostTensor, dtype_named
from tracediff.trace.model import BYTES, PRINTED, UNLABELLED, WORDS, Descends, Entry, Outlet, Role
from tracediff.trace.operation_names import CALL, GIVEN
from tracediff.trace.operations import DRAW
from tracediff.trace.stages import Stage

_LAST_RUNS = 64
_MOST_PARTS = 4096
_MOST_CHARACTERS = 1 << 23
_MOST_LINES = 8
_NEAREST_OPERATIONS = 4096


class _Opened(NamedTuple):
    places: Sequence[Place]
    is_text: bool
    is_by_user: bool


class Results:
    """What a program prints, saves or ends with. Recorders report their framework's savers here."""

    def __init__(self, channel: Channel, operations: Operations, calls: Calls) -> None:
        self.are_recorded = operations.are_recorded and Stage.RESULTS in channel.options.stages
        self._channel, self._steps = channel, channel.steps
        self._operations, self._calls = operations, calls
        self._origins = Origins(operations.scopes)
        self._outputs: deque[Node] = deque(maxlen=_LAST_RUNS)
        self._printed: dict[tuple[Place, ...], list[str]] = defaultdict(list)
        self._characters = 0
        self._opened: dict[Path, _Opened] = {}
        self._saved: dict[str, list[Entry]] = {}
        self._folders: dict[str, Path] = {}
        self._slots: Counter[str] = Counter()
        self._contents = Contents(channel.is_tensor, self._read, self._weights_of)
        if self.are_recorded:
            operations.run_listeners.append(self._notice_run)
            operations.draw_listeners.append(self._origins.notice_draw)

    def printed(self, text: str) -> None:
        if self._is_on and self._has_room(len(text)):
            self._printed[self._origins.places()].append(text)

    def opened(self, path: Path, *, is_text: bool) -> None:
        """Report a file that is being written. It is read when the program ends."""
        is_programs = self._channel.is_open and not self._channel.unobserved.depth
        if is_programs and not is_called_by_framework() and (places := self._origins.places()):
            self._opened[path] = _Opened(places, is_text, is_called_by_user())

    def saved(self, path: Path, offset: int, value: Any) -> None:
        """Report a value that was saved. It replaces what the file held there before."""
        if self._is_on and not self._operations.is_inside:
            name = self._name_of(path) + (f"@{offset}" if offset else "")
            with self._reading(name):
                self._replace_file(name)
                self._add_all(
                    name, value, self._origins.of_statement(Outlet.FILE, self._origins.places())
                )

    def summed_up(self, values: Any, *, may_count: bool = False) -> None:
        """Report what a framework's own loop made of a model's runs, such as metrics.

        `may_count` says that they may count choices, as an accuracy does, which a near tie tips.
        """
        found = find_leaves(values, lambda item: isinstance(item, np.ndarray) or is_plain(item))
        for leaf in found if self.are_recorded else ():
            array = np.array(leaf.value, np.float32 if isinstance(leaf.value, float) else None)
            if array.dtype.kind in "biuf":
                add = partial(self._add_summary, leaf.slot, array, program_positions(), may_count)
                self._channel.deliver(add)

    def read_files(self, within: Path | None = None) -> None:
        """Reads the files that the program wrote, or those in a folder that is about to go."""
        paths = [path for path in self._opened if within is None or path.is_relative_to(within)]
        for path in paths if self._is_on else ():
            places, is_text, _ = self._opened.pop(path)
            origin, name = self._origins.of_statement(Outlet.FILE, places), self._name_of(path)
            with suppress(OSError, UnicodeError):
                if not (origin.descent and path.is_file()) or (name in self._saved and not is_text):
                    continue
                if is_text and path.stat().st_size <= _MOST_CHARACTERS - self._characters:
                    self._characters += path.stat().st_size
                    self._add_file(name, path.read_text(), origin)
                else:
                    with path.open("rb") as file:
                        bits = np.frombuffer(file_digest(file, "blake2b").digest()[:2], np.uint8)
                    slot = f"{name}:{origin.descent.code:08x}.{BYTES}"
                    self._add(slot, bits, origin, name=name, descends=Descends.PERHAPS)

    def finish(self, scopes: Sequence[RunningCode]) -> None:
        if not self._is_on:
            return
        with self._channel.unobserved:
            for scope, name in ((x, name) for x in scopes for name in x.variables):
                if self._calls.kind_of(scope.variables[name]):
                    self._origins.notice_model(scope, name)
            # An inner function's variable hides another of its name.
            for name, scope in {n: x for x in reversed(scopes) for n in x.variables}.items():
                with self._reading(name):
                    self._add_variable(scope, name, scope.variables[name])
            self.read_files()
            for places, texts in self._printed.items():
                if (origin := self._origins.of_statement(Outlet.PRINT, places)).descent:
                    self._add_printed("".join(texts), origin)
            for last in self._operations.last_values.taken(self._operations.on_host):
                self._write(last.value, last.node, name=last.node.name, step=last.step)

    @property
    def _is_on(self) -> bool:
        """Nothing descends from a model before one has run."""
        return bool(self._outputs) and self._channel.is_open

    @property
    def _trains(self) -> bool:
        return self._steps.last_update is not None

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        """A program may hold anything, such as a tensor whose memory it has given away."""
        try:
            with self._channel.unobserved:
                yield
        except (RuntimeError, ValueError, TypeError, RecursionError) as error:
            self._channel.note(f"{name} could not be read ({type(error).__name__})")

    def _name_of(self, path: Path) -> str:
        """A file's own name and, if that is taken by a file in another folder, its folder's too."""
        is_first = self._folders.setdefault(path.name, path.parent) == path.parent
        return safe_name(path.name if is_first else f"{path.parent.name}/{path.name}")

    def _has_room(self, characters: int) -> bool:
        self._characters += characters
        if self._characters > _MOST_CHARACTERS:
            self._channel.note(f"text after the first {_MOST_CHARACTERS:,} characters is left out")
        return self._characters <= _MOST_CHARACTERS

    def _notice_run(self, outputs: Sequence[Node]) -> None:
        self._outputs += [node for node in outputs if node.shape][:1] or outputs[:1]
        self._origins.notice_run(places := self._origins.places(most=None))
        for path, opened in list(self._opened.items()):
            if not opened.is_by_user and opened.places[0] in places:
                del self._opened[path]  # A library has fetched or prepared the model.

    # Values

    def _add_variable(self, scope: RunningCode, name: str, value: Any) -> None:
        origin = self._origins.of_variable(scope, name)
        descent, is_leftover = origin.descent, origin.outlet is Outlet.LOOP
        if kind := self._calls.kind_of(value):
            # The weights of a model that has run are recorded as such. This one may be an average.
            is_derived = self._trains and descent and {*descent.variables} - {name}
            if is_derived and self._calls.models.owner_of(kind, value) is None:
                self._add_all(name, value, origin)
        elif tensors := self._channel.framework_of(value):
            self._add(name, value, origin, is_alone=True)
            if (gradient := tensors.input_gradient(value)) is not None:
                self._add(f"{name}.grad", gradient, Origin(Outlet.VARIABLE, is_gradient=True))
        elif descent and not (is_leftover and self._trains):
            self._add_all(name, value, origin)

    def _add_all(self, name: str, value: Any, origin: Origin) -> None:
        parts = self._contents.of(value)
        separator = ":" if origin.outlet is Outlet.FILE else "."
        for path, tensor in islice(parts, _MOST_PARTS):
            self._add(
                f"{name}{separator}{path}" if path else name, tensor, origin, is_alone=not path
            )
        if next(parts, None):
            self._channel.note(f"only the first {_MOST_PARTS:,} values in {name} are kept")

    def _add(
        self, slot: str, tensor: Any, origin: Origin, *, is_alone: bool = False, **about: Any
    ) -> None:
        """Writes a tensor if it descends from a model. `is_alone` if no container held it."""
        node = self._operations.maker_of(tensor)
        is_watched, is_stored = bool(node and node.follows_model), bool(node and node.is_sent)
        is_weight = not is_watched and self._calls.log.weights.has_shape(tensor.shape)
        is_kept_weight = is_weight and (origin.outlet is Outlet.FILE or self._trains)
        is_shown = is_watched or origin.descent or origin.is_gradient
        if not (is_shown or (is_weight and origin.outlet is Outlet.FILE)):
            return
        is_unchanged = is_stored and node and node.name == GIVEN and not is_kept_weight
        if is_unchanged or (is_stored and origin.outlet is Outlet.LOOP):
            return
        host = self._on_host(tensor)
        if host is None or self._is_left_out(host, is_watched, is_weight):
            return
        is_sure = is_watched or self._is_sure(slot, host, origin.descent, is_alone=is_alone)
        if not (node and is_watched):
            node = self._unwatched(host.values(), origin)
        about.setdefault("descends", Descends.SURELY if is_sure else Descends.PERHAPS)
        if descent := origin.descent:
            about |= {"code": descent.code, "computed_from": tuple(descent.variables)}
        self._operations.last_values.drop(node)
        self._slots[slot] += 1
        self._write(host, node, **{"name": slot} | about, slot=slot, outlet=origin.outlet)

    def _is_sure(
        self, slot: str, host: HostTensor, descent: Descent | None, *, is_alone: bool
    ) -> bool:
        """Whether the source is proof enough. A count may be a batch's size, and words a path."""
        if slot.endswith(WORDS) or (descent and (descent.is_metered or descent.draws)):
            return False
        return host.bits.size != 1 or (is_alone and not dtype_named(host.dtype).is_exact)

    def _is_left_out(self, host: HostTensor, is_watched: bool, is_weight: bool) -> bool:
        """What the options keep out of the trace must not come back as a result."""
        options = self._channel.options
        if is_weight and (options.leaves_out_modules or Stage.PARAMETERS not in options.stages):
            return True
        if is_watched or Stage.INPUTS in options.stages:
            return False
        is_given = Snapshot.of(host).checksum in self._steps.step.given
        return is_given or dtype_named(host.dtype).is_exact

    def _unwatched(self, values: Array, origin: Origin) -> Node:
        if (descent := origin.descent) is None:
            return unwatched_node(values, [*self._outputs], program_positions(), may_count=False)
        lines = [(origin.file, line) for line in descent.lines[:_MOST_LINES]]
        node = unwatched_node(values, [*self._outputs], lines, may_count=descent.may_count)
        node.scalars = {DRAW: 1 + digest(descent.draws)} if descent.draws else {}
        return node

    def _on_host(self, tensor: Any) -> HostTensor | None:
        """None unless it holds plain numbers. It may share the tensor's memory."""
        host = self._operations.on_host(tensor, copies=False)
        return (
            host if host and not host.packing and dtype_named(host.dtype).kind != "opaque" else None
        )

    def _read(self, tensor: Any) -> Array | None:
        host = self._on_host(tensor)
        return None if host is None else host.values()

    def _weights_of(self, value: Any) -> Sequence[Weight] | None:
        kind = self._calls.kind_of(value)
        return None if kind is None else weights_in(kind, value, "")

    # Text

    def _add_printed(self, text: str, origin: Origin) -> None:
        assert origin.descent is not None
        name, code = f"{PRINTED}{origin.descent.lines[0]}", f"{origin.descent.code:08x}"
        origin = replace(origin, outlet=Outlet.LOOP) if origin.descent.is_leftover else origin
        self._add_text(text, origin, name=name, label=PRINTED, unlabelled=UNLABELLED + code)

    def _add_file(self, file: str, text: str, origin: Origin) -> None:
        self._replace_file(file)
        for parse in (json.loads, lambda lines: list(map(json.loads, lines.splitlines()))):
            with suppress(ValueError, RecursionError):
                return self._add_all(file, parse(text), origin)
        # A table's header says what its columns are.
        header = text.partition("\n")[0]
        label = f"{file}:" if any(series_in(header)) else f"{file}:{digest(header):04x}"
        return self._add_text(text, origin, name=file, label=label, unlabelled=label)

    def _add_text(
        self, text: str, origin: Origin, *, name: str, label: str, unlabelled: str
    ) -> None:
        for number, series in enumerate(series_in(text), 1):
            slot = f"{label}{series.label}" if series.label else unlabelled
            slot += f".{series.place}" + (f"...{series.values.size}" if series.is_abridged else "")
            slot += f"#{self._slots[slot]}" if self._slots[slot] else ""
            is_array = series.is_array or origin.outlet is Outlet.FILE
            about: dict[str, Any] = {} if is_array else {"descends": Descends.PERHAPS}
            about |= {"name": dotted(name, number), "resolution": series.resolution}
            self._add(slot, series.values, origin, **about)
        words = words_in(line for line in text.splitlines() if any(map(str.isalpha, line)))
        if words.size:
            self._add(dotted(unlabelled, WORDS), words, origin, name=dotted(name, WORDS))

    # The trace

    def _write(self, host: HostTensor, node: Node, **about: Any) -> None:
        def write(behind: Sequence[Any]) -> None:
            self._steps.operations.add(behind)
            name, snapshot = about.pop("name"), Snapshot.of(host)
            entry = self._steps.add(
                name, Stage.RESULTS, snapshot, node, role=Role.RESULT, optional=True, **about
            )
            if entry.outlet is Outlet.FILE:
                self._saved.setdefault(entry.slot.partition(":")[0], []).append(entry)

        self._channel.deliver(write, sent([node], _NEAREST_OPERATIONS))

    def _replace_file(self, file: str) -> None:
        def withdraw() -> None:
            for entry in self._saved.pop(file, ()):
                self._steps.take_back(entry)
                del self._slots[entry.slot]

        self._channel.deliver(withdraw)

    def _add_summary(
        self, name: str, array: Array, lines: Sequence[Position], may_count: bool
    ) -> None:
        """The last output stands for all the runs, of which compiled code shows only the last."""
        outputs = self._steps.step.outputs.items()
        made = [(id, shape) for shape, alike in outputs for id in alike.values() if shape and id]
        if made:
            id, shape = max(made)
            output = Node(CALL, (), shape=shape, is_sent=True, id=id)
            node = unwatched_node(array, [output], lines, may_count=may_count)
            self._write(HostTensor.of(array), node, name=name, slot=name)
