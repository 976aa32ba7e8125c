"""Sends all of a process's writes to a scratch folder, with Linux's overlay file system.

The mounts belong to the process and its children alone, and end with them.
"""

import ctypes
import os
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tracediff.runs.system_calls import DEVICES, call

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_ROOT = Path("/")
_SHARED_MEMORY = Path("/dev/shm")
"""The one place in those where users keep files."""


def enter(files: Path, work: Path, writable: Sequence[Path]) -> None:
    """From here on a write to `/a/b` lands in `files/a/b`, unless it is inside `writable`.

    A folder that holds a mount point cannot be overlaid. Its subfolders are, and its own files
    become read-only. Raises OSError if the system refuses, or if that is so of the working folder.
    """
    here = Path.cwd()
    marks = _own_mounts()
    points = _mount_points()
    with_mounts = {parent for point in points for parent in point.parents}
    folders = [x for top in (_ROOT, _SHARED_MEMORY) for x in _without_mounts(top, with_mounts)]
    # Without privileges, the kernel cannot copy another user's folder on the way to this one.
    (files / here.relative_to(_ROOT)).mkdir(parents=True, exist_ok=True)
    # Opened now, since the overlays will hide them.
    files, work, *real = map(_held_open, (files, work, *writable))
    overlaid = []
    for number, folder in enumerate(folders):
        with suppress(OSError):  # Some file systems take no overlay, and end up read-only.
            _overlay(folder, files / folder.relative_to(_ROOT), work / str(number), marks)
            overlaid.append(folder)
    if not any(map(here.is_relative_to, overlaid)):
        raise OSError(f"{here} takes no overlay")
    for source, folder in zip(real, writable, strict=True):
        call("mount", bytes(source), bytes(folder), None, _BIND, None)
    _set_read_only(_ROOT, True, _AT_RECURSIVE)
    for folder in (*overlaid, *writable):
        _set_read_only(folder, False)
    for point in (x for x in points if any(map(x.is_relative_to, DEVICES))):
        with suppress(OSError):  # It was read-only before.
            _set_read_only(point, False)
    os.chdir(here)


def _own_mounts() -> str:
    """Take a private copy of the mounts. Returns the overlays' option for our privileges."""
    user, group, marks = os.geteuid(), os.getegid(), "redirect_dir=on"
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_MOUNTS | _NEW_USERS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        marks = "userxattr"
    call("mount", None, bytes(_ROOT), None, _RECURSIVE | _PRIVATE, None)
    return marks


def _mount_points() -> set[Path]:
    def unescaped(text: bytes) -> bytes:
        return re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), text)

    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return {Path(os.fsdecode(unescaped(line.split(b" ")[4]))) for line in lines}


def _without_mounts(folder: Path, with_mounts: Collection[Path]) -> Iterator[Path]:
    """The outermost writable folders in this one that hold no mount point."""
    with suppress(OSError):  # What we may not look into, the program may not write to.
        if folder in DEVICES or folder.is_symlink() or not folder.is_dir():
            return
        if folder in with_mounts:
            for inner in sorted(folder.iterdir()):
                yield from _without_mounts(inner, with_mounts)
        elif not os.statvfs(folder).f_flag & os.ST_RDONLY:
            yield folder


def _overlay(folder: Path, upper: Path, work: Path, marks: str) -> None:
    upper.mkdir(parents=True, exist_ok=True)
    work.mkdir()
    shutil.copymode(folder, upper)
    layers = f"lowerdir={_held_open(folder)},upperdir={_held_open(upper)},workdir={work}"
    # `volatile` spares a sync of the whole disk at the end.
    call("mount", b"overlay", bytes(folder), b"overlay", 0, f"{layers},{marks},volatile".encode())


def _held_open(folder: Path) -> Path:
    """A path to the folder that no later mount hides, and that needs no escaping in an option."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def _set_read_only(point: Path, is_read_only: bool, flags: int = 0) -> None:
    change = (ctypes.c_uint64 * 4)(*((_READ_ONLY, 0) if is_read_only else (0, _READ_ONLY)))
    call("syscall", _MOUNT_SETATTR, _AT_CWD, bytes(point), flags, change, ctypes.sizeof(change))
