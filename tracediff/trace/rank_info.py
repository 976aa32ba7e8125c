"""The processes of one run share a folder. What each needs to know of the others is in there."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tracediff.trace.journal import journal_path, journals, read_journal
from tracediff.trace.locks import is_locked

_COMPLETE = b'"end":{"complete":true,"reason":""}}\n'


@dataclass(frozen=True)
class RankInfo:
    """One process's place in a run."""

    rank: int = 0
    ranks: int = 1
    run: str = ""
    """The same for all ranks of a run and, as far as its launcher tells, for no other run."""
    on_host: int | None = None
    """How many of the ranks are on this host, if that is known."""


ALONE = RankInfo()


def is_awaited(rank_info: RankInfo, folder: Path) -> bool:
    """Whether other ranks of this very run have begun the trace in `folder`."""
    begins = list(map(_begin_of, journals(folder)))
    is_ours = all(
        (b.get("run", ""), b.get("ranks")) == (rank_info.run, rank_info.ranks) for b in begins
    )
    return bool(begins) and is_ours and not journal_path(folder, rank_info.rank).exists()


def replaced_by(folder: Path) -> Path | None:
    """Where the first rank to arrive put the trace that was in `folder`."""
    name = str(_begin_of(journals(folder)[0]).get("replaces"))
    is_beside = re.fullmatch(rf"{re.escape(folder.name)}\.previous(-\d+)?", name)
    return folder.with_name(name) if is_beside else None


def all_have_finished(rank_info: RankInfo, folder: Path) -> bool:
    """Ranks on other hosts may be writing to other disks, so only those in sight count."""
    parts = journals(folder)
    return len(parts) >= (rank_info.on_host or rank_info.ranks) and all(map(_is_complete, parts))


def _begin_of(journal: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError), journal.open("rb") as file:
        return next(read_journal(file), ("", {}))[1]
    return {}


def _is_complete(journal: Path) -> bool:
    with journal.open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - len(_COMPLETE), 0))
        return file.read() == _COMPLETE and not is_locked(journal)
