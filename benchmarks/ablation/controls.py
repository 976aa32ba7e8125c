"""Checks the table's claims: that each number's control gets worse without that number."""

import os
import re
from pathlib import Path

import pytest
import torch  # noqa: F401  Each fork would else import it anew.

from benchmarks.ablation.parts import Part
from benchmarks.ablation.running import Comparison, needed_by
from benchmarks.verdicts.recordings import ROOT, record_missing
from benchmarks.verdicts.table import FULL, SKETCH, TableRow
from benchmarks.zoo.forking import status_of_fork
from tracediff.judge import tuning

_CONTROL = re.compile(r'^(\w+) = .*\n"""[^"]*\nControl: ([^"]+)"""', re.MULTILINE)
_TEST_FAILED = 77
"""An exit status that no crash has."""


def controls() -> dict[str, str]:
    """By a number's name, the test or the case that the table gives for it."""
    return dict(_CONTROL.findall(Path(tuning.__file__).read_text().replace("\n::", "::")))


def is_needed(part: Part, control: str) -> bool:
    """Whether a test fails without the part, or a case of the verdicts' table gets worse."""
    if "::" in control:
        return status_of_fork(lambda: _run_without(part, control)) == _TEST_FAILED
    case, _, kept_as = control.partition(" from a ")
    record_missing({case})
    return any(needed_by(Comparison.of_row(TableRow(case, SKETCH if kept_as else FULL)), [part]))


def _run_without(part: Part, test: str) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    with part.removed():
        status = pytest.main(["-x", "--assert=plain", f"{ROOT}/tests/{test}"])
    raise SystemExit(_TEST_FAILED if status == pytest.ExitCode.TESTS_FAILED else 0)
