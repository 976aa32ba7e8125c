"""Turns a journal's `entry` records into entries. Most of an index is these, so it is done fast."""

import math
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec.structs import force_setattr

from tracediff.trace import limits
from tracediff.trace.arrays import CHUNK_KEY
from tracediff.trace.chunks import Chunk
from tracediff.trace.fingerprints import WIDTH, row_shape
from tracediff.trace.joined_chunks import JoinedChunks, Parts
from tracediff.trace.model import Entry
from tracediff.trace.placement import check_placement
from tracediff.trace.quantized.decoding import as_decoded
from tracediff.trace.sketch import Form, Sketch
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import SlowStore

IDS_PER_RANK = 1 << 40
Count = Annotated[int, msgspec.Meta(ge=0, lt=IDS_PER_RANK)]
Size = Annotated[float, msgspec.Meta(ge=0)]
_Record = TypeVar("_Record")
_NOT_STORED = {name: f"(not stored) {name}" for name in ("rank", "fed", "kept", "data")}


class EntryRecord(Entry, frozen=True, eq=False, kw_only=True, rename=_NOT_STORED):
    """An entry as a journal has it. It becomes the entry itself, to save a copy of each."""

    id: Count
    step: Count
    occurrence: Count = 0
    call: Count | None = None
    origin: Count | None = None
    made_by: Count | None = None
    noise: tuple[Size, Size, Size] | None = None
    fine_noise: tuple[Size, Size, Size] | None = None
    floor: tuple[Size, Size] | None = None
    resolution: Size = 0.0
    chunk: str | None = None
    offset: Count | None = None
    parts: Parts | None = None
    sketch: dict[str, Any] | None = None
    rank: Any = 0
    fed: Any = False
    kept: Any = False
    data: Any = None


class _Line(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    check: str
    entry: EntryRecord


_decode = msgspec.json.Decoder(_Line).decode


def plain_entry_in(line: bytes) -> EntryRecord | None:
    """None for any other line, and for one that needs the journal's own, slower checks."""
    if line.count(b"{") + line.count(b"[") <= limits.NESTING:
        try:
            return _decode(line).entry
        except ValueError:
            return None
    return None


def validated(kind: str, fields: dict[str, Any], schema: type[_Record]) -> _Record:
    """Raises ValueError for a field of the wrong type. Unknown fields are dropped."""
    try:
        return msgspec.convert(fields, schema)
    except msgspec.ValidationError as error:
        raise ValueError(f"one {kind} record is not valid: {error}") from None


class EntryReader:
    """For one rank. Entries share their equal shapes and texts, which are checked once."""

    def __init__(self, store: Folder | SlowStore, rank: int) -> None:
        self._store, self._rank = store, rank
        self._shapes: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._keys: dict[str, str] = {}
        self._types: dict[str, str] = {}

    def entry(self, record: EntryRecord) -> Entry:
        """Raises ValueError for a record that breaks the format's rules."""
        name, shape = record.name, self._shapes.get(record.shape)
        if shape is None:
            if not _is_possible(shape := record.shape):
                raise ValueError(f"{name!r} has an impossible shape")
            self._shapes[shape] = shape
        dtype = self._types.setdefault(record.dtype, record.dtype)
        force_setattr(record, "shape", shape)
        force_setattr(record, "dtype", dtype)
        if self._rank:
            self._move_to_rank(record)
        if record.chunk is not None:
            chunk = self._chunk(record.chunk, record.offset, name, dtype, shape, record.checksum)
            force_setattr(record, "chunk", chunk.key)
            force_setattr(record, "data", chunk)
        elif record.parts is not None:
            force_setattr(record, "data", JoinedChunks.of(record, record.parts, self._chunk))
            force_setattr(record, "parts", None)
        if record.fingerprint_of is not None:
            _check_fingerprint(record, record.fingerprint_of)
        if record.placement is not None:
            check_placement(record.placement, shape)
        if record.sketch is not None:
            force_setattr(record, "data", self._sketch(record, record.sketch))
        return record if record.packing is None else as_decoded(record)

    def _move_to_rank(self, record: EntryRecord) -> None:
        force_setattr(record, "rank", self._rank)
        for key in ("id", "call", "origin"):
            if (id := getattr(record, key)) is not None:
                force_setattr(record, key, id + self._rank * IDS_PER_RANK)

    def _sketch(self, record: EntryRecord, fields: dict[str, Any]) -> Sketch:
        offset = fields.get("offset")
        is_placed = offset is None or (type(offset) is int and offset >= 0)
        if record.data or record.packing is not None or record.checksum is None or not is_placed:
            raise ValueError(f"the sketch of {record.name!r} does not fit its record")
        form = Form.of(record.dtype, record.shape, fields)
        about = record.name, "uint8", (form.byte_count,), str(fields["checksum"])
        return Sketch(self._chunk(fields["chunk"], offset, *about), form)

    def _chunk(
        self,
        key: str,
        offset: int | None,
        name: str,
        dtype: str,
        shape: tuple[int, ...],
        checksum: str | None,
    ) -> Chunk:
        if (known := self._keys.get(key)) is None:
            if not CHUNK_KEY.fullmatch(known := key):
                raise ValueError(f"the data of {name!r} is said to lie outside the trace")
            self._keys[key] = key
        if checksum is None:
            raise KeyError("checksum")
        return Chunk(self._store, known, name, dtype, shape, checksum, offset)


def _check_fingerprint(entry: Entry, whole: tuple[int, ...]) -> None:
    row = row_shape("float32", whole) if _is_possible(whole) else None
    if row is None or entry.shape != (*whole[: -len(row)], WIDTH):
        raise ValueError(f"the fingerprint of {entry.name!r} does not fit its shape")


def _is_possible(shape: tuple[int, ...]) -> bool:
    """Whether NumPy can make an array of this shape, which it checks even for an empty one."""
    if len(shape) > limits.AXES or min(shape, default=0) < 0:
        return False
    return math.prod(filter(None, shape)) <= limits.ELEMENTS
