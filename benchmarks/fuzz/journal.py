"""Any records as a journal, with valid checksums, taken through every command that reads one."""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import atheris
from xxhash import xxh3_64_intdigest

from benchmarks.fuzz.sample import sample_archive
from tracediff.golden.archive import write_archive
from tracediff.pipeline import compare
from tracediff.report.trace_views import tensor_lines, trace_lines
from tracediff.trace import opening
from tracediff.trace.journal import journal_path

_CHECK_LENGTH = len('{"check":"0123456789abcdef",')
_ODD_VALUES: list[Any] = [None, True, -1, 0, 1, 2, 7, 2**39, 10**400, 1e308, "", "\ud800", [], {}]


class Target:
    """An input is a journal's lines without their checksums."""

    def __init__(self, folder: Path) -> None:
        self._sample, self._trace = sample_archive(folder), folder / "trace"
        shutil.unpack_archive(self._sample, self._trace)
        self._reference = opening.open(self._sample)
        lines = journal_path(self._trace, 0).read_bytes().splitlines()
        self.seeds = [b"\n".join(b"{" + line[_CHECK_LENGTH:] for line in lines)]

    def read(self, data: bytes) -> None:
        check = 0
        with journal_path(self._trace, 0).open("wb") as journal:
            for line in data.splitlines():
                check = xxh3_64_intdigest(line[1:], check)
                journal.write(b'{"check":"%016x",%s\n' % (check, line[1:]))
        trace = opening.open(self._trace)
        list(trace_lines(trace, verbose=True))
        for pair in ((self._reference, trace), (trace, self._reference)):
            report = compare(*pair)
            json.dumps(report.to_dict(), allow_nan=False)
            str(report).encode()
        list(tensor_lines(trace, "*"))
        write_archive(str(self._trace), f"{self._trace}.zip", anonymous=True, force=True)


def mutate(data: bytes, most: int, seed: int) -> bytes:
    """Mostly keeps the JSON valid, since bytes at random seldom get past the parser."""
    chance = random.Random(seed)
    try:
        records = [json.loads(line) for line in data.splitlines()]
        places = [place for record in records for place in _places(record)]
        owner, key = chance.choice(places)
    except (ValueError, IndexError, RecursionError):
        return bytes(atheris.Mutate(data, most))
    namesakes = [other[key] for other, other_key in places if other_key == key]
    match chance.randrange(8):
        case 0:
            return bytes(atheris.Mutate(data, most))
        case 1:
            del owner[key]
        case 2:
            del records[chance.randrange(len(records))]
        case 3 | 4:
            owner[key] = chance.choice(_ODD_VALUES)
        case _:
            owner[key] = json.loads(json.dumps(chance.choice(namesakes)))
    return "\n".join(json.dumps(x, separators=(",", ":")) for x in records).encode()[:most]


def _places(value: Any) -> list[tuple[Any, Any]]:
    """Each container within a value, with each of its keys."""
    if not isinstance(value, dict | list):
        return []
    keys = list(value if isinstance(value, dict) else range(len(value)))
    return [place for key in keys for place in [(value, key), *_places(value[key])]]
