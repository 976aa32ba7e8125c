"""The judge's numbers are all in one table, each with its reason and its control."""

import ast
import re
from itertools import pairwise
from pathlib import Path

import tracediff
from benchmarks.verdicts.table import read_table
from tracediff.judge import tuning

TABLE = Path(tuning.__file__)
SOURCES = [path for path in TABLE.parent.rglob("*.py") if path != TABLE]
NAMES = {name for name in vars(tuning) if name.isupper()}


def test_every_number_in_the_table_is_read():
    sources = set(Path(tracediff.__file__).parent.rglob("*.py")) - {TABLE}
    read = {
        name for path in sources for name in re.findall(r"tuning\.([A-Z]\w+)", path.read_text())
    }
    assert read == NAMES


def test_every_number_has_a_reason_and_says_what_needs_it():
    statements = ast.parse(TABLE.read_text()).body
    documented = {
        assignment.targets[0].id: after.value.value
        for assignment, after in pairwise(statements)
        if isinstance(assignment, ast.Assign) and isinstance(after, ast.Expr)
    }
    assert set(documented) == NAMES
    bounds = re.findall(r"(?m)^(\w+) = ", TABLE.read_text().partition("# Bounds on time")[2])
    assert [name for name, text in documented.items() if "\nControl: " not in text] == bounds


def test_no_other_file_of_the_judge_has_a_number_to_tune():
    literals = [
        f"{path.name}:{node.lineno}"
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and type(node.value) in (int, float)
        if node.value not in (0, 1, 2)
    ]
    assert literals == []


def test_every_control_is_a_test_or_a_case_of_the_verdict_table():
    cases = {row.case for row in read_table()}
    text = TABLE.read_text().replace("\n::", "::")
    controls = re.findall(r"Control: ([^\s\"]+)", text)
    assert controls
    for control in controls:
        file, _, name = control.partition("::")
        if name:
            source = (Path(__file__).parents[1] / file).read_text()
            assert f"def {name.rpartition('::')[2]}(" in source, control
        else:
            assert control in cases
