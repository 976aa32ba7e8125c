"""Checks tensors against their checksums, wherever pairs are being measured."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import numpy as np

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.measure.executor import Task, run_all
from tracediff.text import counted, listed
from tracediff.trace.arrays import array_metadata, chunk_key
from tracediff.trace.chunks import Chunk
from tracediff.trace.joined_chunks import parts_of
from tracediff.trace.limits import PACK_BYTES
from tracediff.trace.model import Entry, Trace
from tracediff.trace.sketch import chunk_of, sketch_of
from tracediff.trace.stores.remote_folder import RemoteFolder
from tracediff.trace.stores.store import UnreachableError, error_text


def verify(entries: Iterable[Entry], *, keep: bool = True) -> None:
    """Raise DamagedTraceError for the first entry that is not as it was recorded.

    With `keep`, what had to be fetched or inflated stays at hand for the reads that follow.
    """
    alone: list[Entry] = []
    packs: dict[Hashable, list[Chunk]] = {}
    for entry in entries:
        if isinstance(chunk := entry.data, Chunk) and chunk.offset is not None:
            packs.setdefault((chunk.store, chunk.key), []).append(chunk)
        else:
            alone.append(entry)
    alone = _distinct(alone)
    tasks = [Task(partial(_verify_each, chunks), PACK_BYTES // 4) for chunks in packs.values()]
    tasks += [Task(_check(entry, keep=keep), entry.size) for entry in alone]
    remote = _is_remote([*map(chunk_of, alone), *(chunks[0] for chunks in packs.values())])
    for _ in run_all("Checking", tasks, remote=remote):
        pass


def audit(trace: Trace) -> None:
    """Name all the damage, also in what only stock zarr reads: each array's metadata."""
    entries, remote = _distinct(trace.stored), _is_remote(map(chunk_of, trace))
    tasks = (Task(partial(_damage_in, entry), entry.size) for entry in entries)
    found = zip(entries, run_all("Checking", tasks, remote=remote), strict=True)
    if damaged := [(entry.name, error) for entry, error in found if error]:
        raise _summary(damaged)
    if not trace.complete:
        return  # Its recording may have stopped between a chunk and its metadata.
    wholes = filter(None, map(chunk_of, reversed(entries)))
    chunks = {chunk.key: chunk for whole in wholes for chunk in parts_of(whole)}.values()
    checks = (Task(partial(_is_described, chunk), 0) for chunk in chunks)
    described = run_all("Checking metadata", checks, remote=remote)
    for chunk, is_described in zip(chunks, described, strict=True):
        if not is_described:
            problem = f"the zarr metadata of {chunk.name!r} is missing or wrong"
            raise DamagedTraceError(trace.path, problem)


def _distinct(entries: Iterable[Entry]) -> list[Entry]:
    firsts: dict[Hashable, Entry] = {}
    for entry in entries:
        if not entry.absent:
            chunk = chunk_of(entry)
            firsts.setdefault((chunk.store, chunk.identity) if chunk else entry, entry)
    return list(firsts.values())


def _is_remote(chunks: Iterable[Chunk | None]) -> bool:
    return any(chunk and isinstance(chunk.store, RemoteFolder) for chunk in chunks)


def _verify_each(chunks: Iterable[Chunk]) -> None:
    for chunk in chunks:
        chunk.verify()


def _check(entry: Entry, *, keep: bool) -> Callable[[], None]:
    assert entry.data is not None
    chunk = None if keep or sketch_of(entry) else chunk_of(entry)
    return chunk.scan if chunk else entry.data.verify


def _damage_in(entry: Entry) -> DamagedTraceError | None:
    try:
        _check(entry, keep=False)()
    except DamagedTraceError as error:
        return error.with_traceback(None)
    return None


def _is_described(chunk: Chunk) -> bool:
    folder = chunk.key.partition("/")[0]
    try:
        found = chunk.store.metadata(folder)
        shape, stored = tuple(found["shape"]), np.dtype(found["data_type"])
        return (
            found == json.loads(array_metadata(shape, stored, found["attributes"]))
            and chunk.key == chunk_key(folder, len(shape))
            and math.prod(shape) * stored.itemsize == _size_of_array(chunk)
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, SyntaxError, RecursionError):
        return False
    except (OSError, UnreachableError) as error:
        raise TracediffError(f"cannot read {chunk.store.name}: {error_text(error)}.") from None


def _size_of_array(chunk: Chunk) -> int:
    return chunk.byte_count() if chunk.offset is None else chunk.store.size(chunk.key)


def _summary(damaged: Sequence[tuple[str, DamagedTraceError]]) -> DamagedTraceError:
    trace, problem = damaged[0][1].args
    if others := [repr(name) for name, _ in damaged[1:]]:
        problem += f"; the damage reaches {counted(len(others), 'more tensor')}: {listed(others)}"
    return DamagedTraceError(trace, problem)
