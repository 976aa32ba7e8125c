import pytest

from benchmarks.faults.plants import text
from benchmarks.ports import sharded


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """Records the sharded example, with pieces of its source replaced, once for each such run."""
    traces = {}

    def record(way, *edits, ranks=2):
        if (key := (way, ranks, *edits)) not in traces:
            run = sharded.launch(
                text(*edits)(sharded.source()), way, 1 if way == "single" else ranks
            )
            traces[key] = run.record(tmp_path_factory.mktemp("ranks") / way)
        return traces[key]

    return record


@pytest.fixture(scope="session")
def single(recorded):
    return recorded("single")
