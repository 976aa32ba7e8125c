"""Runs tasks that read tensors: on this machine's cores, or wherever `executing_on` says."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from tracediff.progress import progress

Result = TypeVar("Result")
Batch = deque[Callable[[], Any]]

# More would wait for the same memory, and each holds some megabytes of it.
_MOST_THREADS = 16
_BATCHES_FOR_THREAD = 8
_OPENING_COST = 1 << 16
"""A task takes as long as this many elements before it has read any."""


@dataclass(frozen=True, slots=True)
class Task(Generic[Result]):
    run: Callable[[], Result]
    """It may be sent to another machine and may run twice, so it pickles and changes nothing."""
    elements: int


class Executor(Protocol):
    def batch_size(self, total: int) -> int:
        """How many elements to hand over at once, out of this total."""

    def results(self, batches: list[Batch]) -> Iterator[list[Any]]:
        """What `run_batch` returns for each batch, in order."""


class Threads:
    def __init__(self, count: int | None = None) -> None:
        self._count = count or min(_cores(), _MOST_THREADS)

    def batch_size(self, total: int) -> int:
        return max(1 << 20, min(total // (self._count * _BATCHES_FOR_THREAD), 1 << 23))

    def results(self, batches: list[Batch]) -> Iterator[list[Any]]:
        if min(self._count, len(batches)) <= 1:
            yield from map(run_batch, batches)
            return
        pool = ThreadPoolExecutor(self._count)
        try:
            yield from pool.map(run_batch, batches)
        finally:
            pool.shutdown(cancel_futures=True)


_chosen: ContextVar[Executor | None] = ContextVar("executor", default=None)


@contextmanager
def executing_on(executor: Executor) -> Iterator[None]:
    token = _chosen.set(executor)
    try:
        yield
    finally:
        _chosen.reset(token)


def run_all(
    description: str, tasks: Iterable[Task[Result]], *, remote: bool = False
) -> Iterator[Result]:
    """The results in order, under a progress bar. The first task to fail raises its error.

    `remote` tasks mostly wait for the network, so more of them run at once than there are cores.
    """
    tasks = list(tasks)
    executor = _chosen.get() or _threads_for(tasks, remote)
    batches, costs = _batched(tasks, executor)
    del tasks  # A task holds the tensors that it has opened, so only its batch may keep it.
    with progress(description, sum(costs)) as advance:
        for cost, results in zip(costs, executor.results(batches), strict=True):
            yield from results
            advance(cost)


def run_batch(batch: Batch) -> list[Any]:
    """Empties the batch as it goes, so that each task lets go of the tensors that it opened."""
    return [batch.popleft()() for _ in range(len(batch))]


def _threads_for(tasks: list[Task[Any]], remote: bool) -> Threads:
    if remote:
        return Threads(_MOST_THREADS)
    # Small tasks are mostly Python, so threads would only lose time in passing the GIL around.
    are_small = sum(task.elements for task in tasks) < len(tasks) * _OPENING_COST
    return Threads(1 if are_small else None)


def _batched(tasks: list[Task[Any]], executor: Executor) -> tuple[list[Batch], list[int]]:
    batches: list[Batch] = []
    costs: list[int] = []
    size = executor.batch_size(sum(task.elements + _OPENING_COST for task in tasks))
    for task in tasks:
        if not costs or costs[-1] >= size:
            batches.append(deque())
            costs.append(0)
        batches[-1].append(task.run)
        costs[-1] += task.elements + _OPENING_COST
    return batches, costs


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
