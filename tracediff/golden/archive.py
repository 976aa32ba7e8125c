"""Copies a trace into one zip, record by record, so that fields of later versions survive."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tracediff.align.ranks.assembly import is_sharded
from tracediff.align.ranks.distributed import distributed_tensors
from tracediff.baseline import noise_shown_by
from tracediff.config.settings import Config
from tracediff.errors import TracediffError
from tracediff.golden.anonymity import anonymous as without_identity
from tracediff.golden.delivery import delivered
from tracediff.golden.selection import Selection
from tracediff.golden.sketching import is_sketchable, write_sketches
from tracediff.golden.zip_writer import ZipWriter
from tracediff.judge.noise.measured import as_stored
from tracediff.measure.verification import verify
from tracediff.progress import progress
from tracediff.trace import opening
from tracediff.trace.chunks import Chunk
from tracediff.trace.dtypes import HostTensor
from tracediff.trace.entry_records import IDS_PER_RANK
from tracediff.trace.free_text import concealed
from tracediff.trace.journal import Record
from tracediff.trace.model import Entry, Role, Trace
from tracediff.trace.packs import Location, belongs_in_pack
from tracediff.trace.reader import read_trace, read_with_records
from tracediff.trace.sketch import chunk_of, sketch_of
from tracediff.trace.stores.folder import Folder
from tracediff.trace.stores.store import SlowStore
from tracediff.trace.stores.urls import shown
from tracediff.trace.stores.zipped import Zipped
from tracediff.trace.writer import TraceWriter

_EVERYTHING = Selection()
_NEED_ALL = (Role.RESULT, Role.WEIGHT_SAMPLE)


@dataclass(frozen=True)
class Archived:
    source: Trace
    tensors: int
    sketched: int
    byte_count: int


def write_archive(
    source: str,
    destination: str,
    selection: Selection = _EVERYTHING,
    *,
    sketch: bool = False,
    baseline: str | None = None,
    anonymous: bool = False,
    force: bool = False,
) -> Archived:
    with _as_store(source) as store:
        trace, journals = read_with_records(store)
        if not (kept := selection.entries_of(trace)):
            raise TracediffError(f"{trace.path} holds no tensor. Record it again.")
        added: list[Record] = []
        if len(kept) < len(trace):
            added.append(("note", {"text": selection.note(len(kept), len(trace))}))
        if sketch and is_sharded(trace):
            raise TracediffError(
                f"{trace.path} is from several ranks, whose sketches could not be joined. "
                "Sketch a run on one device, or leave out --sketch."
            )
        # Operations hold values of every module, and only they say what a result came from.
        blocks = [] if sketch or len(kept) < len(trace) else trace.operation_blocks
        kept = [entry for entry in kept if blocks or entry.role not in _NEED_ALL]
        sketched = dict.fromkeys(filter(is_sketchable, kept) if sketch else ())
        with delivered(destination, force=force) as draft:
            noise = None if baseline is None else _noise_of(baseline, trace)
            with draft.open("wb") as file, ZipWriter(file) as writer:
                stored = _copy_tensors([e for e in kept if e not in sketched], writer)
                if sketched:
                    stored |= write_sketches(trace, list(sketched), writer)
                if noise is not None:
                    stored = {
                        id: {**fields, "noise": noise.get(id)} for id, fields in stored.items()
                    }
                copies = iter(_copy_tensors(blocks, writer).values())
                for rank, records in sorted(journals.items()):
                    records = list(_with_operations(records, copies if blocks else None))
                    ours = _with_added(list(_about_kept(records, rank, stored)), added)
                    writer.add_journal(rank, map(without_identity, ours) if anonymous else ours)
            # The source may be deleted next, so prove first that the copy reads.
            verify(read_trace(Zipped(str(draft), shown(destination))).stored, keep=False)
            return Archived(concealed(trace), len(kept), len(sketched), draft.stat().st_size)


def _noise_of(baseline: str, trace: Trace) -> dict[int, list[float]]:
    """By each entry's id."""
    verify([*trace, *(other := opening.open(baseline))])
    measured = noise_shown_by(other, trace, Config(), ()).coarse
    rounded = {id: as_stored(noise) for id, noise in measured.items()}
    if not is_sharded(trace):
        return rounded
    # A comparison joins the ranks' tensors, and numbers the wholes afresh.
    wholes = enumerate(distributed_tensors(trace))
    return {entry.id: rounded[n] for n, whole in wholes if n in rounded for entry in whole.entries}


def _copy_tensors(entries: Sequence[Entry], writer: ZipWriter) -> dict[int, Mapping[str, Any]]:
    """Returns, by each entry's id, the fields of its record that say how it is now stored."""
    locations: dict[Hashable, Location] = {}
    stored: dict[int, Mapping[str, Any]] = {entry.id: {} for entry in entries}
    chunks = {entry: chunk for entry in entries if (chunk := chunk_of(entry))}
    sizes = {chunk.identity: chunk.byte_count() for chunk in chunks.values()}
    with progress("Archiving", sum(sizes.values())) as advance:
        for entry, chunk in chunks.items():
            if chunk.identity not in locations:
                locations[chunk.identity] = _copy(entry, chunk, writer, advance)
            stored[entry.id] = {"offset": None} | locations[chunk.identity].fields
    return stored


def _copy(
    entry: Entry, chunk: Chunk, writer: ZipWriter, advance: Callable[[float], None]
) -> Location:
    def blocks() -> Iterator[bytes]:
        for block in chunk.blocks():
            yield block
            advance(len(block))

    if belongs_in_pack(chunk.dtype, chunk.byte_count()) or sketch_of(entry):
        return writer.add_bytes(entry.rank, b"".join(blocks()))
    return writer.add_array(entry, chunk.dtype, chunk.stored_type(), chunk.shape, blocks())


def _about_kept(
    records: Iterable[Record], rank: int, stored: Mapping[int, Mapping[str, Any]]
) -> Iterator[Record]:
    """One rank's records, less those about entries that were withdrawn or are left out."""
    first = rank * IDS_PER_RANK
    for kind, fields in records:
        if kind not in ("entry", "fed", "kept", "withdraw"):
            yield kind, fields
        elif kind == "entry" and first + fields["id"] in stored:
            fields = _changed(fields, stored[first + fields["id"]])
            if "origin" in fields and first + fields["origin"] not in stored:
                del fields["origin"]
            yield kind, fields
        elif first + fields["id"] in stored:
            yield kind, fields


def _with_operations(
    records: Iterable[Record], copies: Iterator[Mapping[str, Any]] | None
) -> Iterator[Record]:
    """`copies` say where each block now is. Without them, the blocks and their lines go."""
    for kind, fields in records:
        if kind == "call" and copies is None:
            yield kind, {key: value for key, value in fields.items() if key != "lines"}
        elif kind not in ("operations", "line"):
            yield kind, fields
        elif copies is not None:
            yield kind, _changed(fields, next(copies)) if kind == "operations" else fields


def _changed(fields: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A change to None drops the field."""
    if "sketch" in fields:  # What was copied is the sketch's own array.
        location = {key: changes[key] for key in ("chunk", "offset")}
        changes = {**changes, "sketch": _changed(fields["sketch"], location)}
        changes |= dict.fromkeys(location)
    changes = {**changes, "parts": None}  # The copy is whole.
    dropped = {key for key, value in changes.items() if value is None}
    return {key: value for key, value in {**fields, **changes}.items() if key not in dropped}


def _with_added(records: list[Record], added: list[Record]) -> list[Record]:
    """Nothing may follow the `end`, which a killed recording lacks."""
    place = len(records) - (records[-1][0] == "end")
    return [*records[:place], *added, *records[place:]]


@contextmanager
def _as_store(source: str) -> Iterator[Folder | SlowStore]:
    """A dump has no records, so it is first written as a trace."""
    if (store := opening.store_at(source)) is not None:
        yield store
        return
    dump = opening.open(source)
    verify(dump)
    with TemporaryDirectory(prefix="tracediff-") as folder:
        writer = TraceWriter(Path(folder))
        try:
            for entry in dump:
                assert entry.data is not None
                about = {
                    key: getattr(entry, key) for key in ("name", "path", "stage", "role", "origin")
                }
                writer.add_entry(HostTensor(entry.data.bits(), entry.dtype), step=0, **about)
            for file in dump.unread:
                writer.add_unread(file)
        finally:
            writer.close()
        yield Folder(Path(folder), dump.path)
