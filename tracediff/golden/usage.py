"""Finds the goldens that no test uses, without blaming those whose tests were not run."""

import os
from collections import defaultdict
from pathlib import Path
from typing import Any

import pytest

from tracediff.golden import naming
from tracediff.text import printable

_KEY = "tracediff"


class Usage:
    """A pytest plugin. Under xdist, each worker hands what it saw to the controller."""

    def __init__(self, config: pytest.Config) -> None:
        self.passed: set[str] = set()
        self._config = config
        self._tests: list[pytest.Item] = []
        self._paths: defaultdict[str, set[str]] = defaultdict(set)

    def note_use(self, golden: Path, *, written: bool = False) -> None:
        self._paths["used"].add(str(golden))
        if written:
            self._paths["written"].add(str(golden))

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._tests.append(item)  # Before -k and -m take any away.

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and report.passed:
            self.passed.add(report.nodeid)

    def pytest_sessionfinish(self) -> None:
        modules = {path for path in {t.path for t in self._tests} if _has_goldens(path)}
        self._paths["whole"] |= {str(naming.folder_of(m)) for m in self._collected_whole(modules)}
        for test in (test for test in self._tests if test.path in modules):
            owner = str(naming.folder_of(test.path) / naming.stem_of(test))
            self._paths["passed" if test.nodeid in self.passed else "unproven"].add(owner)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput[_KEY] = dict(self._paths)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for kind, paths in getattr(node, "workeroutput", {}).get(_KEY, {}).items():
            self._paths[kind] |= paths

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for title, paths in (
            ("goldens written", sorted(self._paths["written"])),
            ("goldens that no test uses", self._unused()),
        ):
            if paths:
                terminalreporter.section(f"tracediff: {title}")
            for path in paths:
                terminalreporter.line(printable(os.path.relpath(path)))

    def _collected_whole(self, modules: set[Path]) -> set[Path]:
        if self._config.getoption("lf", False):
            return set()
        in_part = {Path(word.partition("::")[0]).name for word in self._config.args if "::" in word}
        return {module for module in modules if module.name not in in_part}

    def _unused(self) -> list[str]:
        """A test that was skipped or failed may use more goldens than it got to."""
        folders = set(map(Path, self._paths["whole"]))
        for home in {folder.parent for folder in folders if self._paths["used"]}:
            folders |= {f for f in home.glob("*") if not (home.parent / f"{f.name}.py").exists()}
        unproven = self._paths["unproven"] - self._paths["passed"]
        return sorted(
            str(file)
            for folder in folders
            for file in folder.glob(f"[!.]*{naming.SUFFIX}")
            if str(file) not in self._paths["used"] and str(naming.owner_of(file)) not in unproven
        )


def _has_goldens(module: Path) -> bool:
    return naming.folder_of(module).is_dir()
