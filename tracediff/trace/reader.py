"""Reads a trace's journals. A trace may come from anyone, so every field is checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.trace import limits
from tracediff.trace.entry_records import (
    IDS_PER_RANK,
    Count,
    EntryReader,
    EntryRecord,
    plain_entry_in,
    validated,
)
from tracediff.trace.journal import FORMAT_VERSION, Record, checked_lines, journal_key, record_in
from tracediff.trace.model import (
    Call,
    Entry,
    OptimizerRun,
    Role,
    SourceLine,
    Trace,
    UnreadFile,
)
from tracediff.trace.old_formats import with_stated_precision
from tracediff.trace.stages import Stage
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import (
    LFS_POINTER,
    SlowStore,
    Store,
    UnreachableError,
    UnsoundError,
    error_text,
)

_IDS = ("id", "call", "parent")
_FIELDS: Mapping[str, Mapping[str, Any]] = {
    "begin": {"format": Count, "rank": Count, "ranks": Count, "run": str},
    "call": {"id": Count, "parent": Count | None, "step": Count, "occurrence": Count}
    | dict.fromkeys(["root", "path", "type", "kind", "source", "precision", "products"], str)
    | {"settings": dict, "brief": bool, "lines": list[int | None]},
    "settings": {"call": Count, "settings": dict, "products": str},
    "operations": {"size": Count, "chunk": str, "offset": Count, "checksum": str},
    "line": {"id": Count, "file": str, "line": Count, "text": str, "reads": list[int]},
    "withdraw": {"id": Count},
    "fed": {"id": Count},
    "kept": {"id": Count},
    "optimizer": {"step": Count, "type": str, "settings": dict, "parameters": list[str]},
    "note": {"text": str},
    "unread": {"name": str, "reason": str, "checksum": str},
    "end": {"complete": bool, "reason": str},
}
_SCHEMAS: Mapping[str, type[dict[str, Any]]] = {
    kind: TypedDict(kind, fields, total=False)  # type: ignore[operator]
    for kind, fields in _FIELDS.items()
}


def check_format(store: Store, version: int) -> None:
    if version > FORMAT_VERSION:
        raise TracediffError(
            f"{store.name} is in trace format {version}, and this tracediff reads up to "
            f"format {FORMAT_VERSION}. Upgrade tracediff to open it."
        )


def read_trace(store: Folder | SlowStore) -> Trace:
    return _joined(store, [_read(_Part(store, key)) for key in store.journals()])


def read_with_records(store: Folder | SlowStore) -> tuple[Trace, dict[int, list[Record]]]:
    """The trace, and the very records of each rank that it was made from."""
    parts = [_read(_Part(store, key, records=[])) for key in store.journals()]
    return _joined(store, parts), {part.rank: part.records for part in parts if part.records}


def _joined(store: Store, parts: list["_Part"]) -> Trace:
    parts = sorted(parts, key=lambda part: part.rank)
    if len({(part.run, part.ranks) for part in parts if part.begun}) > 1:
        raise DamagedTraceError(store.name, "its ranks' parts come from different runs")
    ranks, present = max(p.ranks for p in parts), {part.rank for part in parts}
    endings = [f"on rank {p.rank}, " * (ranks > 1) + p.ending for p in parts if p.ending]
    if len(present) < ranks:
        first = next(rank for rank in range(ranks) if rank not in present)
        endings.insert(0, f"it holds {len(present)} of its {ranks} ranks, and lacks rank {first}")
    trace = Trace(
        path=store.name,
        complete=not endings,
        ending=endings[0] if endings else "",
        entries=[entry for part in parts for entry in part.entries.values()],
        calls={call.id: call for part in parts for call in part.calls.values()},
        optimizer_runs=[run for part in parts for run in part.optimizer_runs],
        notes=list(dict.fromkeys(note for part in parts for note in part.notes)),
        environment=parts[0].environment,
        unread=[file for part in parts for file in part.unread],
        operation_blocks=parts[0].operation_blocks,
        lines=parts[0].lines,
        format=parts[0].format,
        ranks=ranks,
        missing_ranks=ranks - len(present),
    )
    return with_stated_precision(trace) if trace.format == 1 else trace


@dataclass
class _Part:
    """What one rank's journal has said so far."""

    store: Folder | SlowStore
    key: str
    records: list[Record] | None = None
    entry_reader: EntryReader | None = None
    ended: bool = False
    rank: int = 0
    ranks: int = 1
    run: str = ""
    format: int = FORMAT_VERSION
    ending: str = "the recording was killed, is still running, or was copied in part"
    entries: dict[int, Entry] = field(default_factory=dict)
    calls: dict[int, Call] = field(default_factory=dict)
    depths: dict[int | None, int] = field(default_factory=lambda: {None: 0})
    optimizer_runs: list[OptimizerRun] = field(default_factory=list)
    operation_blocks: list[Entry] = field(default_factory=list)
    lines: dict[int, SourceLine] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unread: list[UnreadFile] = field(default_factory=list)
    environment: dict[str, Any] = field(default_factory=dict)

    @property
    def begun(self) -> bool:
        return self.entry_reader is not None

    def apply(self, kind: str, record: dict[str, Any]) -> None:
        if self.ended or self.begun == (kind == "begin"):
            raise ValueError(f"a record of kind {kind!r} is out of place")
        if kind == "environment":
            self.environment |= record
            return
        known = self._known_fields(kind, record)
        match kind:
            case "begin":
                self._begin(known)
            case "call":
                self._check_call(known["parent"])
                if known["id"] in self.calls:
                    raise ValueError("two calls share an id")
                self.depths[known["id"]] = self.depths[known["parent"]] + 1
                if self.depths[known["id"]] > limits.CALL_DEPTH:
                    raise ValueError(f"calls are nested more than {limits.CALL_DEPTH} deep")
                self.calls[known["id"]] = Call(rank=self.rank, **known)
            case "settings":
                self._check_call(known["call"])
                call = self.calls[known["call"]]
                settings = {**call.settings, **known["settings"]}
                products = known.get("products", call.products)
                self.calls[call.id] = replace(call, settings=settings, products=products)
            case "entry":
                self.add_entry(validated(kind, record, EntryRecord))
            case "operations":
                self.operation_blocks.append(self._operation_block(known))
            case "line":
                reads = tuple(known.get("reads", ()))
                if not all(id in self.lines for id in reads):
                    raise ValueError("a line names a line that was never added")
                text = known.get("text", "")
                self.lines[known["id"]] = SourceLine(known["file"], known["line"], text, reads)
            case "withdraw":
                if self.entries.pop(known["id"], None) is None:
                    raise ValueError("an entry is withdrawn that was never added")
            case "fed" | "kept":
                if known["id"] not in self.entries:
                    raise ValueError(f"an entry is marked as {kind} that was never added")
                self.entries[known["id"]] = self.entries[known["id"]].replace(**{kind: True})
            case "optimizer":
                self.optimizer_runs.append(OptimizerRun(rank=self.rank, **known))
            case "note":
                self.notes.append(known["text"])
            case "unread":
                self.unread.append(UnreadFile(**known))
            case "end":
                self.ended = True
                self.ending = "" if known["complete"] else known["reason"] or "it was stopped"

    def _begin(self, known: Mapping[str, Any]) -> None:
        check_format(self.store, known["format"])
        self.rank, self.ranks = known["rank"], known["ranks"]
        self.entry_reader = EntryReader(self.store, self.rank)
        self.run, self.format = known.get("run", ""), known["format"]
        if self.key != journal_key(self.rank) or self.rank >= self.ranks:
            raise ValueError(f"the records are those of rank {self.rank} of {self.ranks}")

    def _known_fields(self, kind: str, record: dict[str, Any]) -> dict[str, Any]:
        """The fields that this version knows, with ids made unique across ranks."""
        known = validated(kind, record, _SCHEMAS[kind]) if kind in _SCHEMAS else {}
        for key in _IDS:
            if known.get(key) is not None:
                known[key] += self.rank * IDS_PER_RANK
        return known

    def add_entry(self, record: EntryRecord) -> None:
        if self.ended or self.entry_reader is None:
            raise ValueError("a record of kind 'entry' is out of place")
        entry = self.entry_reader.entry(record)
        if entry.call is not None:
            self._check_call(entry.call)
        if self.entries.setdefault(entry.id, entry) is not entry:
            raise ValueError("two entries share an id")

    def _operation_block(self, known: dict[str, Any]) -> Entry:
        assert self.entry_reader is not None
        about = {"name": "operations", "stage": Stage.ACTIVATIONS, "step": 0, "role": Role.NAMED}
        stored = {"dtype": "uint8", "shape": [known["size"]], "chunk": known["chunk"]}
        place = {"id": len(self.operation_blocks), "checksum": known["checksum"]}
        fields = about | stored | place | {"offset": known.get("offset")}
        return self.entry_reader.entry(validated("operations", fields, EntryRecord))

    def _check_call(self, call: int | None) -> None:
        if call is not None and call not in self.calls:
            raise ValueError("a record names a call that has not begun")


def _read(part: _Part) -> _Part:
    store = part.store
    try:
        if store.holds_lfs_pointer(part.key):
            raise UnsoundError(LFS_POINTER)
        with store.open(part.key) as file:
            for number, line in checked_lines(file):
                if entry := plain_entry_in(line):
                    part.add_entry(entry)
                else:
                    part.apply(*record_in(line, number))
                if part.records is not None:
                    part.records.append(record_in(line, number))
    except UnsoundError as error:
        raise DamagedTraceError(store.name, f"{part.key} {error}") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        problem = f"a record lacks its {error}" if isinstance(error, KeyError) else error
        raise DamagedTraceError(store.name, f"in {part.key}, {problem}") from None
    except (OSError, UnreachableError) as error:
        raise TracediffError(
            f"cannot read {part.key} from {store.name}: {error_text(error)}."
        ) from None
    return part
