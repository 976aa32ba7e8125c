"""Moves a process into a copy of its working folder, and forbids it to write anywhere else.

This is for systems that allow no overlay: macOS, and most containers. Only the newest files are
really copied. The others are links, which the process can read but not write through.
"""

import ctypes
import json
import os
import re
import shutil
import struct
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tracediff.capture.calls.describe import COPIED_ROOT
from tracediff.runs.listing import listing_of
from tracediff.runs.system_calls import DEVICES, call

_COPIED_BYTES = 1 << 30
_CACHES = ("TRITON_CACHE_DIR", "HF_DATASETS_CACHE")
"""These libraries stop if they cannot write to their caches in the home folder."""

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
_WRITES_BY_VERSION = (0x1FF2, 0x3FF2, 0x7FF2)
"""Landlock's rights to write, make and remove. Version 2 added moving, and 3 truncating."""


def enter(files: Path, work: Path, writable: Sequence[Path]) -> None:
    """From here on the working folder `/a/b` is `files/a/b`. Raises OSError if the system refuses.

    Besides that, only `work` and `writable` can be written to.
    """
    here, temporary = Path.cwd(), Path(tempfile.gettempdir())
    if any(map(here.is_relative_to, DEVICES)):
        raise OSError(f"{here} cannot be made read-only")
    _forbid_writes_outside([files, work, *writable, *filter(Path.exists, DEVICES)])
    copy = files / here.relative_to(here.anchor)
    if not copy.exists():  # Or else an earlier rerun has left it.
        _copy(here, copy, left_out={files.parent, *writable})
        for folder, twin in zip(here.parents, copy.parents, strict=False):
            _link_entries(folder, twin)
    _link_entries(temporary, work)
    os.environ |= {name: str(work / name) for name in _CACHES}
    os.environ |= {"TMPDIR": str(work), "PWD": str(copy), COPIED_ROOT: str(files)}
    os.chdir(copy)


def in_copy(word: str, files: Path) -> str:
    """An argument, with any full path into the working folder leading into its copy."""
    inside = rf"(?:^|(?<==))(?={re.escape(str(Path.cwd()))}(/|$))"
    return re.sub(inside, lambda _: str(files), word)


def _copy(folder: Path, copy: Path, left_out: set[Path]) -> None:
    listing, files = listing_of(folder, left_out), []
    for parent, names in listing.items():
        (twin := copy / parent.relative_to(folder)).mkdir(parents=True)
        for path in (parent / name for name in names if parent / name not in listing):
            with suppress(OSError):
                if path.is_symlink():
                    (twin / path.name).symlink_to(path.readlink())
                elif path.is_file() and os.access(path, os.R_OK):
                    files.append((path.stat(), path, twin / path.name))
                else:
                    (twin / path.name).symlink_to(path)
    # What a program overwrites is most likely what it, or a run like it, wrote last.
    room = _COPIED_BYTES
    for status, path, twin in sorted(files, key=lambda file: -file[0].st_mtime):
        if room > 0 and status.st_size < shutil.disk_usage(copy).free / 2:
            with suppress(FileNotFoundError):
                shutil.copy2(path, twin)
            room -= status.st_size
        else:
            twin.symlink_to(path)


def _link_entries(folder: Path, twin: Path) -> None:
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(FileExistsError):
                (twin / path.name).symlink_to(path)


def _forbid_writes_outside(folders: Sequence[Path]) -> None:
    if sys.platform == "linux":
        _with_landlock(folders)
    elif sys.platform == "darwin":
        _with_seatbelt(folders)
    else:
        raise OSError(f"{sys.platform} cannot forbid writes")


def _with_landlock(folders: Sequence[Path]) -> None:
    version = call("syscall", _CREATE_RULESET, None, 0, 1)
    writes = _WRITES_BY_VERSION[:version][-1]
    rules = call("syscall", _CREATE_RULESET, struct.pack("=Q", writes), 8, 0)
    for folder in folders:
        beneath = struct.pack("=Qi", writes, os.open(folder, os.O_PATH))
        call("syscall", _ADD_RULE, rules, 1, beneath, 0)
    call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    call("syscall", _RESTRICT_SELF, rules, 0)


def _with_seatbelt(folders: Sequence[Path]) -> None:
    allowed = " ".join(f"(subpath {json.dumps(str(x), ensure_ascii=False)})" for x in folders)
    shaders = '(regex #"^/private/var/folders/[^/]+/[^/]+/C/")'  # Metal's cache.
    rules = f"(allow default) (deny file-write*) (allow file-write* {allowed} {shaders})"
    call("sandbox_init", os.fsencode(f"(version 1) {rules}"), 0, ctypes.pointer(ctypes.c_char_p()))
