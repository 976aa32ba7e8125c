"""Checks every checksum of several traces, on all cores."""

import json
import math
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.progress import progress
from tracediff.text import counted, listed
from tracediff.trace.arrays import array_metadata, chunk_key
from tracediff.trace.chunks import Chunk, chunk_of
from tracediff.trace.model import Entry, Trace
from tracediff.trace.stores.remote_folder import RemoteFolder
from tracediff.trace.stores.store import UnreachableError, reason_for

_MOST_THREADS = 8
_BATCH_ELEMENTS = 1 << 20
_BATCH_ENTRIES = 64


def verify(traces: Iterable[Trace], *, keep: bool = True) -> None:
    """Raise DamagedTraceError unless every tensor is as it was recorded.

    With `keep`, what had to be fetched or inflated stays at hand for the reads that follow.
    """
    entries = _distinct(traces)
    batches, damaged = list(_batches(entries)), list[tuple[str, DamagedTraceError]]()
    pool = ThreadPoolExecutor(_threads(entries))
    try:
        results = pool.map(partial(_damage_in, keep=keep), batches)
        with progress("Checking", sum(entry.size for entry in entries)) as advance:
            for batch, found in zip(batches, results, strict=True):
                damaged += found
                advance(sum(entry.size for entry in batch))
    finally:
        pool.shutdown(cancel_futures=True)
    if damaged:
        raise _summary(damaged)


def verify_metadata(trace: Trace) -> None:
    """Check what only stock zarr reads: that each array's metadata describes its chunk."""
    chunks = {chunk.key: chunk for chunk in map(chunk_of, reversed(trace.entries)) if chunk}
    with ThreadPoolExecutor(_threads(trace.entries)) as pool:
        results = pool.map(_is_described, chunks.values())
        with progress("Checking metadata", len(chunks)) as advance:
            for chunk, is_described in zip(chunks.values(), results, strict=True):
                if not is_described:
                    pool.shutdown(cancel_futures=True)
                    problem = f"the zarr metadata of {chunk.name!r} is missing or wrong"
                    raise DamagedTraceError(trace.path, problem)
                advance(1)


def _is_described(chunk: Chunk) -> bool:
    folder = chunk.key.partition("/")[0]
    try:
        found = chunk.store.metadata(folder)
        shape, stored = tuple(found["shape"]), np.dtype(found["data_type"])
        return (
            found == json.loads(array_metadata(shape, stored, found["attributes"]))
            and chunk.key == chunk_key(folder, len(shape))
            and math.prod(shape) * stored.itemsize == chunk.byte_count()
        )
    except (FileNotFoundError, ValueError, KeyError, TypeError, SyntaxError, RecursionError):
        return False
    except (OSError, UnreachableError) as error:
        raise TracediffError(f"cannot read {chunk.store.name}: {reason_for(error)}.") from None


def _distinct(traces: Iterable[Trace]) -> list[Entry]:
    firsts: dict[Hashable, Entry] = {}
    for entry in (entry for trace in traces for entry in trace if not entry.absent):
        chunk = chunk_of(entry)
        firsts.setdefault((chunk.store, chunk.identity) if chunk else entry, entry)
    return list(firsts.values())


def _batches(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Handing a small tensor to a thread would cost more than checking it."""
    batch: list[Entry] = []
    elements = 0
    for entry in entries:
        batch.append(entry)
        elements += entry.size
        if elements >= _BATCH_ELEMENTS or len(batch) == _BATCH_ENTRIES:
            yield batch
            batch, elements = [], 0
    yield batch


def _threads(entries: Sequence[Entry]) -> int:
    chunks = filter(None, map(chunk_of, entries))
    if any(isinstance(chunk.store, RemoteFolder) for chunk in chunks):
        return _MOST_THREADS  # They wait for the network.
    return min(os.cpu_count() or 1, _MOST_THREADS)


def _damage_in(batch: Iterable[Entry], *, keep: bool) -> list[tuple[str, DamagedTraceError]]:
    found = []
    for entry in batch:
        assert entry.data is not None
        chunk = None if keep else chunk_of(entry)
        try:
            (chunk.scan if chunk else entry.data.verify)()
        except DamagedTraceError as error:
            found.append((entry.name, error.with_traceback(None)))
    return found


def _summary(damaged: Sequence[tuple[str, DamagedTraceError]]) -> DamagedTraceError:
    trace, problem = damaged[0][1].args
    if others := [repr(name) for name, error in damaged[1:] if error.args[0] == trace]:
        problem += f"; the damage reaches {counted(len(others), 'more tensor')}: {listed(others)}"
    return DamagedTraceError(trace, problem)
