"""The pytest plugin. Every pytest run loads it, so it imports the differ only when used."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from tracediff.golden.usage import Usage

if TYPE_CHECKING:
    from tracediff.golden.fixture import Golden

_USAGE = pytest.StashKey[Usage]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("tracediff").addoption(
        "--tracediff-update",
        action="store_true",
        help="write the golden traces of the tests that run, in place of comparing with them",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_USAGE] = usage = Usage(config)
    config.pluginmanager.register(usage, "tracediff-usage")


@pytest.fixture
def golden(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator["Golden"]:
    """`with golden():` records its block, and compares it with this test's golden trace."""
    from tracediff.golden.fixture import Golden

    usage = request.config.stash[_USAGE]
    yield (fixture := Golden(request.node, tmp_path_factory, usage))
    if request.node.nodeid in usage.passed and not fixture.was_used:
        pytest.fail(
            "`golden` compared nothing. Put the code to record under `with golden():`.",
            pytrace=False,
        )
