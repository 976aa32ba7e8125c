from itertools import product

import numpy as np
import pytest

import tracediff
from tests.report.schema import validate

GRID = list(product([1, 8, 64], [64, 100, 128, 200], range(2)))


def swept(path, is_wrong, labelled):
    with tracediff.record(path):
        for rows, columns, seed in GRID:
            factor = 3 if is_wrong(rows, columns, seed) else 2
            double = tracediff.kernel(lambda x, factor=factor: factor * x, name="double")
            x = np.random.default_rng(seed).standard_normal((rows, columns), np.float32)
            labels = {"rows": rows, "columns": columns, "seed": seed}
            if labelled:
                with tracediff.case(**labels):
                    double(x)
            else:
                double(x)
    return path


def compared(folder, is_wrong, labelled=True):
    reference = swept(folder / "a", lambda *_: False, labelled)
    return tracediff.compare(reference, swept(folder / "b", is_wrong, labelled))


@pytest.mark.parametrize(
    ("is_wrong", "shared"),
    [
        (lambda rows, columns, seed: rows == 1, "rows=1"),
        (lambda rows, columns, seed: columns > 100, "columns is over 100; or columns=128 or 200"),
        (lambda rows, columns, seed: columns % 64, "columns is no multiple of 64"),
        (lambda rows, columns, seed: (rows, columns) == (8, 64), "rows=8 and columns=64"),
        (lambda rows, columns, seed: (rows + columns // 4 + seed) % 2, None),
    ],
)
def test_what_the_failing_cases_share(tmp_path, is_wrong, shared):
    report = compared(tmp_path, is_wrong)
    data = validate(report.to_dict())
    failing = [tuple(c["labels"].values()) for c in data["cases"] if c["verdict"] == "fail"]
    assert failing == [case for case in GRID if is_wrong(*case)]
    assert (
        data["failing_cases_have"].startswith(shared)
        if shared
        else data["failing_cases_have"] is None
    )
    assert f"{len(failing)} of 24 fail" in str(report)
    assert "rows={}, columns={}, seed={}".format(*failing[0]) in str(report)


def test_without_labels_the_sizes_serve(tmp_path):
    report = compared(tmp_path, lambda rows, columns, seed: columns == 100, labelled=False)
    assert "6 of 24 fail, those where x.shape[1]=100" in str(report)


def test_a_pass_counts_its_cases(tmp_path):
    assert "all 24 pass" in str(compared(tmp_path, lambda *_: False))
