"""A pytest plugin that keeps the tests' comparisons, so that the ablation can repeat them.

pytest -p benchmarks.ablation.harvest tests/judge
"""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from tracediff import pipeline
from tracediff.judge.noise.measured import Experiments
from tracediff.pipeline import PathLike, Source
from tracediff.report.result import Result
from tracediff.text import several

HARVEST = Path(__file__).parents[2] / ".ablation_cache"
_MOST_BYTES = 40_000_000
_MOST_IN_A_TEST = 8
_result_of = pipeline.result_of
_counts: Counter[str] = Counter()


def pytest_configure() -> None:
    """Runs before the tests are collected, and so before they import `result_of`."""
    pipeline.result_of = _kept_result_of


def _kept_result_of(
    reference: Source,
    candidates: Sequence[Source],
    config: PathLike | None = None,
    tol: Iterable[str] = (),
    stages: Iterable[str] = (),
    strict: bool | None = None,
    baseline: Source | None = None,
    shown: Experiments | None = None,
) -> Result:
    tol, stages = several(tol), several(stages)
    result = _result_of(reference, candidates, config, tol, stages, strict, baseline, shown)
    test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]
    _counts[test] += 1
    name = f"{test}#{_counts[test]}"
    files = {"reference": reference, "candidate": candidates[0], "config": config}
    given = {key: x for key, x in (files | {"baseline": baseline}).items() if x is not None}
    paths = {key: Path(x) for key, x in given.items() if isinstance(x, str | os.PathLike)}
    if len(paths) == len(given) and not shown and all(map(_is_small, paths.values())):
        options = {"name": name, "tol": tol, "stages": stages, "strict": strict}
        if _counts[test] <= _MOST_IN_A_TEST:
            _keep(HARVEST / hashlib.sha256(name.encode()).hexdigest()[:12], paths, options)
    return result


def _is_small(path: Path) -> bool:
    """Whether it is a local file or folder that is worth a copy. A URL is not."""
    files = (file for file in (path, *path.rglob("*")) if file.is_file())
    return path.exists() and sum(file.stat().st_size for file in files) <= _MOST_BYTES


def _keep(folder: Path, paths: dict[str, Path], options: Mapping[str, object]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    copies = {key: folder / key / path.name for key, path in paths.items()}
    for key, copy in copies.items():
        copy.parent.mkdir(parents=True)
        (shutil.copytree if paths[key].is_dir() else shutil.copy)(paths[key], copy)
    case = {**options, **{key: str(copy) for key, copy in copies.items()}}
    (folder / "case.json").write_text(json.dumps(case))
