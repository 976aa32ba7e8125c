"""A process in which a rerun can read every file, and change none but its own copies.

The kernel enforces that, so it holds for any library and any child process, and after a kill.
"""

import os
import pickle
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tracediff.runs import overlay, working_copy

Way = Callable[[Path, Path, Sequence[Path]], None]
WAYS: Sequence[Way] = (overlay.enter, working_copy.enter)[sys.platform != "linux" :]
"""The ways to confine a process, best first."""


@dataclass(frozen=True)
class Sandbox:
    way: Way
    folder: Path
    """An empty folder, which gets the rerun's files."""
    writable: Sequence[Path] = ()
    """The folders that are really written to, such as that of the trace."""
    hidden: Sequence[Path] = ()
    """Files and folders, from the working folder, that the rerun is not to find."""

    @property
    def files(self) -> Path:
        return self.folder / "files"

    def start_from(self, earlier: "Sandbox") -> None:
        """Let the rerun find what an earlier one wrote."""

        def special(folder: str, names: list[str]) -> list[str]:
            paths = (Path(folder, name) for name in names)
            return [x.name for x in paths if not (x.is_symlink() or x.is_file() or x.is_dir())]

        shutil.copytree(earlier.files, self.files, symlinks=True, ignore=special)

    def around(self, words: Sequence[str]) -> list[str]:
        """The process that enters the sandbox, and then becomes the one that `words` name."""
        (plan := self.folder / "plan").write_bytes(pickle.dumps(self))
        start = f"from {__name__} import main; main()"
        return [sys.executable, "-P", "-c", start, str(plan), *words]

    def enter(self) -> None:
        self.files.mkdir(exist_ok=True)
        (work := self.folder / "t").mkdir()  # Short, since a socket's path may lie in it.
        self.way(self.files, work, self.writable)
        for path in self.hidden:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def main() -> None:
    _, plan, *words = sys.argv
    try:
        pickle.loads(Path(plan).read_bytes()).enter()
    except OSError as error:
        sys.exit(f"tracediff: cannot keep a rerun's files apart: {error}.")
    if words:
        os.execv(words[0], words)
