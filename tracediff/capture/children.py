"""Notices that a child process has run a model. Nothing records that, so it must not pass unseen.

Every Python that the program starts imports this, so it imports next to nothing itself.
"""

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tracediff.capture.hooks.imports import ImportWatcher

_VARIABLE = "TRACEDIFF_PARENT"
_STARTUP = Path(__file__).with_name("startup")


class Children:
    """A recording's child processes, be they forked or spawned. They leave word in a file."""

    def __init__(self) -> None:
        self._word = Path(tempfile.gettempdir(), f"tracediff-child-{os.urandom(8).hex()}")

    def watch(self, hooks: Mapping[str, str]) -> Callable[[], None]:
        """Has each new interpreter run `report_runs`. Returns the function that stops that."""
        paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
        own = {
            "PYTHONPATH": os.pathsep.join(paths),
            _VARIABLE: json.dumps([str(self._word), hooks]),
        }
        before = {name: os.environ.get(name) for name in own}
        os.environ.update(own)

        def stop() -> None:
            self._word.unlink(missing_ok=True)
            for name, value in before.items():
                if os.environ.get(name) == own[name]:
                    os.environ.pop(name) if value is None else os.environ.update({name: value})

        return stop

    def notice_run(self) -> None:
        """In a forked child."""
        _leave(self._word)

    @property
    def have_run_a_model(self) -> bool:
        return self._word.exists()


def report_runs() -> None:
    """In a spawned child: hooks each framework once it is imported, as `Recorder.children` says."""
    word, hooks = json.loads(os.environ.get(_VARIABLE, '["", {}]'))
    watcher = ImportWatcher()

    def install(hook: str) -> None:
        with suppress(ImportError, AttributeError):  # It may be too old a version to record.
            owner, method, is_run = resolve_name(hook)()
            _at_first_run(owner, method, is_run, partial(_leave, Path(word)))

    for module, hook in hooks.items():
        watcher.when_imported(module, partial(install, hook))


def _at_first_run(
    owner: type, method: str, is_run: Callable[..., bool], action: Callable[[], None]
) -> None:
    original = getattr(owner, method)

    def watched(*args: Any, **kwargs: Any) -> Any:
        if getattr(owner, method) is watched and is_run(*args):
            setattr(owner, method, original)
            action()
        return original(*args, **kwargs)

    setattr(owner, method, watched)


def _leave(word: Path) -> None:
    with suppress(OSError):
        word.touch()
