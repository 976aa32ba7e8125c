"""The index of a trace: an append-only file of JSON lines, chained by checksums.

Each line's checksum is seeded with the one before, so a line that is changed, lost or moved is
noticed, while a file that a crash cut short still reads up to its last whole line.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

from xxhash import xxh3_64_intdigest

from tracediff.drafts import drafted
from tracediff.trace import limits

Record = tuple[str, dict[str, Any]]
"""A kind, and the fields."""

FORMAT_VERSION = 3
INDEX_FOLDER = "index"
JOURNAL_PATTERN = "rank-*.jsonl"

JOURNAL_START = b'{"check":"'
_PREFIX = JOURNAL_START + b'%016x",'
_PREFIX_LENGTH = len(_PREFIX % 0)
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_NAME = re.compile(rb'"name":"([^"]{1,200})"')


def journal_key(rank: int) -> str:
    return f"{INDEX_FOLDER}/{JOURNAL_PATTERN.replace('*', str(rank))}"


def journal_path(trace: Path, rank: int) -> Path:
    return trace / journal_key(rank)


def journals(folder: Path) -> list[Path]:
    """The journal of each rank. A folder that has none is not a trace."""
    return sorted((folder / INDEX_FOLDER).glob(JOURNAL_PATTERN))


class JournalWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._check = 0
        self._end = 0

    def append(self, kind: str, record: Mapping[str, Any]) -> None:
        """Write a whole line or, if the disk fills, none. The file must be unbuffered."""
        body = _encode({kind: record}).removeprefix("{").encode()
        check = xxh3_64_intdigest(body, self._check)
        line = rest = _PREFIX % check + body + b"\n"
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
            self._check, self._end = check, self._end + len(line)
        except BaseException:
            # A later line would read as damage after half of this one, or with a stale check.
            self._file.truncate(self._file.seek(self._end))
            raise


def add_fields(folder: Path, fields: Mapping[int, Mapping[str, Any]]) -> None:
    """Rewrites a trace of one rank, with fields added to the entries that have these ids."""
    path = journal_path(folder, 0)
    with drafted(path) as draft, path.open("rb") as source, draft.open("wb", 0) as target:
        writer = JournalWriter(target)
        for kind, record in read_journal(source):
            added = fields.get(record["id"], {}) if kind == "entry" else {}
            writer.append(kind, {**record, **added})


def read_journal(file: IO[bytes]) -> Iterator[Record]:
    """Yield each record with its kind. Raises ValueError at a line that fails its check."""
    return (record_in(line, number) for number, line in checked_lines(file))


def checked_lines(file: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """Each whole line with its number, once it has passed its check."""
    check = 0
    for number, line in enumerate(iter(partial(file.readline, limits.RECORD_BYTES), b""), start=1):
        if number > limits.RECORDS:
            raise ValueError(f"there are more than {limits.RECORDS:,} records")
        if not line.endswith(b"\n"):
            if len(line) == limits.RECORD_BYTES:
                raise ValueError(f"line {number} is longer than {limits.RECORD_BYTES:,} bytes")
            return
        # Git on Windows may have rewritten the line endings.
        body = line[_PREFIX_LENGTH:].rstrip(b"\r\n")
        check = xxh3_64_intdigest(body, check)
        if not line.startswith(_PREFIX % check):
            name = _NAME.search(body)
            place = f", at the tensor {name[1].decode(errors='replace')!r}" if name else ""
            raise ValueError(f"line {number} fails its checksum{place}")
        yield number, line


def record_in(line: bytes, number: int) -> Record:
    body = line[_PREFIX_LENGTH:]
    try:
        fields = _STRICT_JSON.decode("{" + body.decode())
        is_deep = body.count(b"[") + body.count(b"{") > limits.NESTING and _is_too_deep(fields)
    except RecursionError:
        is_deep = True
    except ValueError:
        raise ValueError(f"line {number} is not strict JSON") from None
    if is_deep:
        raise ValueError(f"line {number} is nested more than {limits.NESTING} deep")
    if [type(record) for record in fields.values()] != [dict]:
        raise ValueError(f"line {number} is not one record")
    [(kind, record)] = fields.items()
    return kind, record


def _is_too_deep(fields: dict[str, Any]) -> bool:
    level: list[Any] = [fields]
    for _ in range(limits.NESTING + 1):
        items = (x for outer in level for x in (outer.values() if type(outer) is dict else outer))
        level = [item for item in items if isinstance(item, dict | list)]
    return bool(level)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


_STRICT_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
