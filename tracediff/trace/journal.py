"""The index of a trace: an append-only file of JSON lines, chained by checksums.

Each line's checksum is seeded with the one before, so a line that is changed, lost or moved is
noticed, while a file that a crash cut short still reads up to its last whole line.
"""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from xxhash import xxh3_64_intdigest

FORMAT_VERSION = 1
INDEX_FOLDER = "index"
JOURNAL_PATTERN = "rank-*.jsonl"

_PREFIX = b'{"check":"%016x",'
_PREFIX_LENGTH = len(_PREFIX % 0)


def journal_path(trace: Path, rank: int) -> Path:
    return trace / INDEX_FOLDER / JOURNAL_PATTERN.replace("*", str(rank))


def is_journal(path: Path) -> bool:
    """Whether a file begins as a journal does, and is not just named like one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(_PREFIX_LENGTH).startswith(_PREFIX.partition(b"%")[0])


class JournalWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._check = 0
        self._end = 0

    def append(self, kind: str, record: Mapping[str, Any]) -> None:
        """Write a whole line or, if the disk fills, none. The file must be unbuffered."""
        text = json.dumps({kind: record}, separators=(",", ":"), allow_nan=False)
        body = text.removeprefix("{").encode()
        check = xxh3_64_intdigest(body, self._check)
        line = rest = _PREFIX % check + body + b"\n"
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except BaseException:
            # A later line after half of this one would read as damage.
            self._file.truncate(self._file.seek(self._end))
            raise
        self._check, self._end = check, self._end + len(line)


def read_journal(file: BinaryIO) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each record with its kind. Raises ValueError at a line that fails its check."""
    check = 0
    for number, line in enumerate(file, start=1):
        if not line.endswith(b"\n"):
            return
        # Git on Windows may have rewritten the line endings.
        body = line[_PREFIX_LENGTH:].rstrip(b"\r\n")
        check = xxh3_64_intdigest(body, check)
        if not line.startswith(_PREFIX % check):
            raise ValueError(f"line {number} fails its checksum")
        [(kind, record)] = json.loads(b"{" + body).items()
        yield kind, record
