"""What the `golden` fixture hands to a test."""

import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import pytest

from tracediff import pipeline
from tracediff.capture.api import record
from tracediff.errors import TracediffError
from tracediff.golden import naming
from tracediff.golden.archive import write_archive
from tracediff.golden.usage import Usage
from tracediff.text import printable


class Golden:
    def __init__(self, test: pytest.Item, scratch: pytest.TempPathFactory, usage: Usage) -> None:
        self._test, self._scratch, self._usage = test, scratch, usage
        self._names: set[str] = set()
        self._blocks: list[AbstractContextManager[None]] = []
        self.was_used = False

    def __enter__(self) -> None:
        self._blocks.append(self())
        self._blocks[-1].__enter__()

    def __exit__(self, *raised: Any) -> bool | None:
        return self._blocks.pop().__exit__(*raised)

    @contextmanager
    def __call__(
        self,
        name: str = "",
        *,
        reference: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        tol: Iterable[str] = (),
        strict: bool | None = None,
        sketch: bool = False,
        **recording: Any,
    ) -> Iterator[None]:
        """Record the block, with the options of `tracediff.record`, and compare it.

        `name` tells a test's blocks apart. `reference` is a trace that was recorded elsewhere, to
        use in place of the test's own golden; it is never updated. With `sketch`, the golden is
        written as a sketch.
        """
        __tracebackhide__ = True
        self.was_used = True
        updates = reference is None and self._test.config.getoption("tracediff_update")
        golden = self._own(name, updates) if reference is None else os.fspath(reference)
        self._usage.note_use(Path(golden).absolute())
        candidate = self._scratch.mktemp("tracediff") / "candidate"
        with record(candidate, **recording):
            yield
        compare = partial(pipeline.compare, config=config, tol=tol, strict=strict)
        try:
            # What does not pass against itself, such as a NaN, must not replace a good golden.
            report = compare(candidate if updates else golden, candidate)
            if updates and report.passed:
                write_archive(str(candidate), golden, sketch=sketch, anonymous=True, force=True)
                self._usage.note_use(Path(golden), written=True)
            problem = None if report.passed else str(report)
        except TracediffError as error:
            problem = printable(str(error))
        if problem is None:
            shutil.rmtree(candidate.parent)
            return
        lines = [problem, "", f"The candidate trace is kept at {candidate}"]
        if updates:
            lines.append("The golden was not written.")
        elif reference is None:
            lines.append(f"To accept it as the golden: {self._update_command()}")
        _fail(*lines)

    def _own(self, name: str, updates: bool) -> str:
        if name in self._names:
            _fail('this test has two golden blocks of one name. Write `with golden("second"):`.')
        self._names.add(name)
        path = naming.path_of(self._test, name)
        if not (updates or path.exists()):
            _fail(
                f"there is no golden at {printable(str(path))}",
                f"Write it, and then commit it: {self._update_command()}",
            )
        return str(path)

    def _update_command(self) -> str:
        module = os.path.relpath(self._test.path, self._test.config.invocation_params.dir)
        test = f"{module}::{self._test.nodeid.partition('::')[2]}"
        return printable(shlex.join(["pytest", "--tracediff-update", test]))


def _fail(*lines: str) -> NoReturn:
    pytest.fail("\n".join(lines), pytrace=False)
