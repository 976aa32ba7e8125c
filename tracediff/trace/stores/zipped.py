"""A trace in a zip, whether `tracediff archive` made it or someone zipped the folder."""

import re
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from tracediff.errors import DamagedTraceError, TracediffError
from tracediff.text import byte_size, listed
from tracediff.trace import limits
from tracediff.trace.journal import INDEX_FOLDER
from tracediff.trace.stores.store import METADATA, SlowStore, UnsoundError, error_text
from tracediff.trace.stores.urls import Remote, is_url

ZIP_MAGIC = b"PK\3\4"
_JOURNAL = re.compile(rf"(|.*/)({INDEX_FOLDER}/rank-[^/]*\.jsonl)")
_DIRECTORY_MAGIC = b"PK\1\2"
_ENCRYPTED = 1
_DEFLATE_RATIO = 1032
_ZIP_ERRORS = (BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError, OverflowError)


def open_file(location: str) -> IO[bytes]:
    if not is_url(location):
        return Path(location).open("rb")
    remote = Remote(location)
    return remote.open(remote.path, remote.file_size() or 0)


def has_broken_directory(members: list[ZipInfo]) -> bool:
    """A damaged length makes the library take the next members for one's comment."""
    return any(_DIRECTORY_MAGIC in member.comment for member in members)


class Zipped(SlowStore):
    def __init__(self, location: str, name: str) -> None:
        super().__init__(location if is_url(location) else str(Path(location).absolute()), name)
        file = open_file(location)
        weakref.finalize(self, file.close)
        self._length = file.seek(0, 2)
        try:
            self._zip = ZipFile(file)
        except (*_ZIP_ERRORS, ValueError, OSError):
            raise DamagedTraceError(name, "it is no zip, or only a part of one") from None
        self._check_list(self._zip.infolist())
        self._root, self._journals = self._find_trace()

    def journals(self) -> list[str]:
        return self._journals

    def size(self, key: str) -> int:
        return self._member(key).file_size

    @contextmanager
    def open(self, key: str) -> Iterator[IO[bytes]]:
        member = self._member(key)
        try:
            with self._zip.open(member) as file:
                yield file
        except (*_ZIP_ERRORS, UnicodeDecodeError) as error:
            raise UnsoundError(f"cannot be unzipped: {error_text(error) or 'it is cut'}") from None

    def _member(self, key: str) -> ZipInfo:
        try:
            member = self._zip.getinfo(self._root + key)
        except KeyError:
            raise FileNotFoundError(key) from None
        # Other methods can inflate a few bytes without bound, in one step.
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or member.flag_bits & _ENCRYPTED:
            raise UnsoundError("is encrypted, or compressed by another method than deflate")
        is_inside = 0 <= member.header_offset <= self._length - member.compress_size
        if not is_inside or member.file_size > _DEFLATE_RATIO * member.compress_size:
            raise UnsoundError("has a size that the archive does not back")
        return member

    def _check_list(self, members: list[ZipInfo]) -> None:
        if has_broken_directory(members):
            raise DamagedTraceError(self.name, "its list of files is broken")
        if sum(member.compress_size for member in members) > self._length:
            raise DamagedTraceError(self.name, "its files overlap, or lie beyond its end")
        index = [member for member in members if _JOURNAL.fullmatch(member.filename)]
        for part, free in ((index, limits.INFLATED_INDEX), (members, limits.INFLATED_ARCHIVE)):
            size = sum(member.file_size for member in part)
            if size > max(free, limits.INFLATION * sum(member.compress_size for member in part)):
                raise TracediffError(
                    f"{self.name} would inflate {byte_size(self._length)} to {byte_size(size)}, as "
                    "a decompression bomb does. If you trust it, use it as a folder, unzipped."
                )

    def _find_trace(self) -> tuple[str, list[str]]:
        """A zipped folder has its own name before every key, and a Mac adds a shadow of it."""
        names = [name for name in self._zip.namelist() if "__MACOSX/" not in name]
        found = [match for name in names if (match := _JOURNAL.fullmatch(name))]
        roots = sorted({match[1] for match in found})
        if len(roots) > 1:
            raise TracediffError(
                f"{self.name} holds several traces: {listed(roots)}. Unzip it, and name one."
            )
        groups = (name.removesuffix(METADATA) for name in names if name.endswith(METADATA))
        root = roots[0] if roots else min(groups, key=len, default="")
        return root, sorted({match[2] for match in found})
