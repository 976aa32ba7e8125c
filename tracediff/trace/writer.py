"""Writes one rank's part of a trace. Every tensor is on disk before its call returns."""

import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import structs

from tracediff.trace import arrays
from tracediff.trace.dtypes import Array, HostTensor
from tracediff.trace.free_text import concealed_record
from tracediff.trace.growth import Caches, may_grow
from tracediff.trace.journal import FORMAT_VERSION, INDEX_FOLDER, JournalWriter, journal_path
from tracediff.trace.locks import hold_lock, release_lock
from tracediff.trace.model import Call, Entry, OptimizerRun, Settings, UnreadFile
from tracediff.trace.packs import Location
from tracediff.trace.stages import Stage
from tracediff.trace.tensor_files import TensorFiles

_DEFAULTS = {
    kind: [(field.name, field.default) for field in fields(kind)] for kind in (Call, OptimizerRun)
} | {Entry: [(field.name, field.default) for field in structs.fields(Entry)]}


class TraceWriter:
    def __init__(self, folder: Path, *, rank: int = 0, ranks: int = 1, **shared: str) -> None:
        """Begin writing into `folder`. Raises FileExistsError if this rank's part is taken.

        `shared` are the other fields of the `begin` record, which the ranks of a run agree on.
        """
        (folder / INDEX_FOLDER).mkdir(parents=True, exist_ok=True)
        self._file = journal_path(folder, rank).open("xb", buffering=0)
        hold_lock(self._file)
        self.folder = folder
        self.entry_count = 0
        self.rank, self.ranks = rank, ranks
        self._call_count = 0
        self._chunks: dict[int, str] = {}
        self._files = TensorFiles(folder, rank)
        self._caches = Caches(self._keep)
        self._identity = os.fstat(self._file.fileno())
        self._journal = JournalWriter(self._file)
        try:
            self._begin(shared)
        except BaseException:
            self._file.close()
            raise

    @property
    def bytes_written(self) -> int:
        return self._files.bytes_written

    def add_entry(
        self, tensor: HostTensor | None, digest: str | None = None, **about: Any
    ) -> Entry:
        """Store a tensor, or with None its absence. `about` holds the other fields of Entry."""
        if tensor is None:
            return self._add_entry(about, {}, None)
        plain = HostTensor(np.asarray(tensor.bits, order="C"), tensor.dtype)
        digest = digest or arrays.checksum(arrays.raw_bytes(plain.bits))
        about |= {"dtype": tensor.dtype, "shape": plain.bits.shape, "checksum": digest}
        about.setdefault("packing", tensor.packing)
        about.setdefault("placement", tensor.placement)
        if about.get("cached") and about["packing"] is None and may_grow(plain):
            stored = self._caches.keep(plain, digest, about)
            return self._add_entry(about, stored, None)  # Never freed: later versions need it.
        location = self._keep(plain, digest, about)
        return self._add_entry(about, location.fields, location)

    def add_sketch(self, raw: Array, **about: Any) -> Entry:
        """An entry of which only this sketch is stored. `about` has the tensor's own checksum."""
        digest = arrays.checksum(raw)
        location = self._keep(HostTensor(raw, "uint8"), digest, about)
        return self._add_entry(about, {"sketch": location.fields | {"checksum": digest}}, location)

    def holds(self, checksum: str) -> bool:
        """Whether a tensor with these bits is stored, so that another takes no room."""
        return self._files.holds(checksum)

    def withdraw(self, entry: Entry) -> None:
        """Take back an entry that a later one supersedes, and free its space."""
        self._append("withdraw", {"id": entry.id})
        if chunk := self._chunks.pop(entry.id, None):
            self._check_folder_is_ours()
            self._files.release(chunk)

    def mark_fed(self, entry: Entry) -> None:
        """Say that a replay went on with the reference's value in this entry's place."""
        self._append("fed", {"id": entry.id})

    def mark_kept(self, entry: Entry) -> None:
        self._append("kept", {"id": entry.id})

    def add_settings(self, call: Call, settings: Settings) -> None:
        self._append("settings", {"call": call.id, "settings": settings})

    def add_products(self, call: Call, dtype: str) -> None:
        self._append("settings", {"call": call.id, "settings": {}, "products": dtype})

    def add_call(self, **about: Any) -> Call:
        call = Call(id=self._call_count, **about)
        self._call_count += 1
        self._append("call", _without_defaults(call))
        return call

    def add_operations(self, block: Array) -> None:
        about = {"name": "operations", "stage": Stage.ACTIVATIONS, "step": 0}
        digest = arrays.checksum(block)
        location = self._keep(HostTensor(block, "uint8"), digest, about)
        self._append("operations", {"size": block.size, **location.fields, "checksum": digest})

    def add_line(self, id: int, file: str, line: int, text: str, reads: Sequence[int]) -> None:
        self._append("line", {"id": id, "file": file, "line": line, "text": text, "reads": reads})

    def add_optimizer_run(self, run: OptimizerRun) -> None:
        self._append("optimizer", _without_defaults(run))

    def add_note(self, text: str) -> None:
        self._append("note", {"text": text})

    def add_unread(self, file: UnreadFile) -> None:
        self._append("unread", asdict(file))

    def add_environment(self, facts: Mapping[str, Any]) -> None:
        self._append("environment", facts)

    def close(self, failure: str | None = None) -> None:
        """End the trace: complete, unless a `failure` says why not."""
        if self._file.closed:
            return
        with self._file, closing(self._files):
            with suppress(OSError):  # An untrimmed pack is only larger.
                self._check_folder_is_ours()
                self._files.trim()
            self._append("end", {"complete": failure is None, "reason": failure or ""})
            release_lock(self._file)

    def _append(self, kind: str, fields: Mapping[str, Any]) -> None:
        self._journal.append(*concealed_record((kind, dict(fields))))

    def _begin(self, shared: Mapping[str, str]) -> None:
        begin = {"format": FORMAT_VERSION, "rank": self.rank, "ranks": self.ranks}
        self._append("begin", begin | {key: text for key, text in shared.items() if text})
        for key, content in arrays.group_files().items():
            (self.folder / key).write_bytes(content)

    def _check_folder_is_ours(self) -> None:
        """If it was deleted or moved, what is at its path may be another recording's."""
        with suppress(FileNotFoundError):
            if os.path.samestat(self._identity, os.stat(self._file.name)):  # noqa: PTH116
                return
        raise OSError(errno.ESTALE, "its folder was moved or deleted")

    def _keep(self, tensor: HostTensor, digest: str, about: Mapping[str, Any]) -> Location:
        self._check_folder_is_ours()
        return self._files.keep(tensor, digest, about)

    def _add_entry(
        self, about: Mapping[str, Any], stored: Mapping[str, Any], location: Location | None
    ) -> Entry:
        entry = Entry(id=self.entry_count, **about)
        self.entry_count += 1  # First: a program may go on after Ctrl-C, and no id may repeat.
        if location:
            self._chunks[entry.id] = location.chunk
        self._journal.append("entry", {**_without_defaults(entry), **stored})
        return entry


def _without_defaults(record: Entry | Call | OptimizerRun) -> dict[str, Any]:
    return {
        name: value
        for name, default in _DEFAULTS[type(record)]
        if (value := getattr(record, name)) != default
    }
