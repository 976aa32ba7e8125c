"""Runs a script or a module in this process, as `python` itself would."""

import os
import runpy
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType, TracebackType

from tracediff.capture.calls.describe import is_ours
from tracediff.capture.recorder import installed_recorders
from tracediff.errors import TracediffError


def check_script(script: str) -> None:
    if not Path(script).is_file():
        raise TracediffError(
            f"there is no script at {script}. Check the path; for a module, use -m MODULE."
        )


def starter_of_workers(module: str) -> Callable[[Sequence[str], Sequence[str]], int] | None:
    """What to call in place of a module that only starts the processes to be recorded."""
    names = (recorder.launchers.get(module) for recorder in installed_recorders().values())
    name = next(filter(None, names), None)
    return resolve_name(name) if name and find_spec(module.partition(".")[0]) else None


def run_script(script: str, args: Sequence[str]) -> None:
    path = Path(script).absolute()
    loader = SourceFileLoader("__main__", str(path))
    main = ModuleType("__main__")
    main.__file__, main.__loader__ = str(path), loader
    # Left in place afterwards: exit handlers and spawned processes look for the script there.
    sys.modules["__main__"] = main
    _prepare(script, args, path.resolve().parent)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))
    _join_threads()


def run_module(module: str, args: Sequence[str]) -> None:
    _prepare(module, args, Path.cwd())
    try:
        found = find_spec(module) is not None
    except (ModuleNotFoundError, ValueError) as error:
        # A package that fails to import something else is the program's own error.
        if not module.startswith(getattr(error, "name", None) or ""):
            raise
        found = False
    if not found:
        raise TracediffError(f"there is no module named {module!r}. For a file, leave out -m.")
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    _join_threads()


def print_program_error(error: BaseException) -> None:
    """Print the traceback that the program would have had without a recording."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__name__") != "__main__":
        traceback = traceback.tb_next
    chain, seen = [error.with_traceback(traceback)], set()
    for link in chain:
        seen.add(id(link))
        link.with_traceback(_without_our_frames(link.__traceback__))
        chain += [x for x in (link.__cause__, link.__context__) if x and id(x) not in seen]
    sys.excepthook(type(error), error, error.__traceback__)


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback:
        kept += [] if is_ours(traceback.tb_frame) else [traceback]
        traceback = traceback.tb_next
    for own in reversed(kept):
        traceback = TracebackType(traceback, own.tb_frame, own.tb_lasti, own.tb_lineno)
    return traceback


def _prepare(name: str, args: Sequence[str], folder: Path) -> None:
    sys.argv = [name, *args]
    if not sys.flags.safe_path:
        sys.path[0] = os.fspath(folder)


def _join_threads() -> None:
    """Python waits for a program's threads before it exits, so the recording does too."""
    for thread in threading.enumerate():
        # A pool's idle workers only stop when the interpreter tells them to.
        is_pool = "Executor" in thread.name + type(thread).__name__
        if not (thread.daemon or is_pool or thread is threading.current_thread()):
            thread.join()
