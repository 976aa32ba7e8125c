"""Which rank this process is, learnt without a word to the other ranks."""

import multiprocessing
import os
import sys
from pathlib import PurePath
from pkgutil import resolve_name

from xxhash import xxh3_64_hexdigest

from tracediff.capture.recorder import installed_recorders
from tracediff.errors import TracediffError
from tracediff.trace.rank_info import ALONE, RankInfo

_OF_THE_JOB = ("TORCHELASTIC_RUN_ID", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID")


def own_rank_info() -> RankInfo:
    rank, ranks = _from_variables() or _from_frameworks() or (0, 1)
    if ranks == 1:
        return ALONE
    on_host = _number("LOCAL_WORLD_SIZE")
    marks = [os.environ.get(name, "") for name in _OF_THE_JOB]
    if on_host == ranks and (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        # A job's name and port can be used again. torchrun's folder is new for each attempt.
        marks.append(str(PurePath(error_file).parent.parent))
    elif "RANK" not in os.environ and not any(marks) and (boss := multiprocessing.parent_process()):
        marks.append(str(boss.pid))
    return RankInfo(rank, ranks, xxh3_64_hexdigest(os.fsencode("\n".join(marks))), on_host)


def _from_variables() -> tuple[int, int] | None:
    rank, ranks = _number("RANK"), _number("WORLD_SIZE")
    if rank is None or ranks is None:
        return None
    if rank >= ranks:
        raise TracediffError(f"RANK is {rank}, but WORLD_SIZE is {ranks}. Ranks count from 0.")
    return rank, ranks


def _from_frameworks() -> tuple[int, int] | None:
    known = (item for recorder in installed_recorders().values() for item in recorder.ranks.items())
    answers = (resolve_name(ask)() for module, ask in known if sys.modules.get(module))
    return next(filter(None, answers), None)


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdecimal() else None
