"""The worker pool: an ordered map with a bounded number of tasks in flight.

A task's bounds never depend on the number of workers, so neither does any result.
"""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from lodtool.errors import UsageError

if TYPE_CHECKING:
    from concurrent.futures import Executor, Future

Task = TypeVar("Task")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Workers:
    is_local = True
    task_bytes = 1 << 19
    """Spans are put together until a task has this many stored bytes."""

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None and jobs < 1:
            raise UsageError(f"jobs must be at least 1, not {jobs}")
        self.jobs = jobs or usable_cores()
        # Spawned workers would each import NumPy, and run the caller's script again.
        self.may_fork = sys.platform == "linux" and not os.environ.get("LODTOOL_NO_FORK")

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], threads: bool = False
    ) -> Generator[tuple[Task, Result], None, None]:
        """Yield each task with its result, in order.

        Ask for `threads` where the work frees the GIL and the results are large. Otherwise forked
        processes are used wherever forking is safe.
        """
        tasks = iter(tasks)
        first = list(islice(tasks, self.jobs))
        jobs, tasks = len(first), chain(first, tasks)
        del first
        if jobs < 2:
            yield from ((task, function(task)) for task in tasks)
            return
        if not threads and self.may_fork and threading.active_count() == 1:
            from lodtool.storage.forks import forked_map

            yield from forked_map(function, tasks, jobs, 2 * jobs + 1)
            return
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(jobs) as pool:
            yield from ordered(pool, function, tasks, 2 * jobs)

    def close(self) -> None:
        pass


def ordered(
    pool: "Executor", function: Callable[[Task], Result], tasks: Iterable[Task], depth: int
) -> Generator[tuple[Task, Result], None, None]:
    pending: deque[tuple[Task, Future[Result]]] = deque()
    try:
        for task in tasks:
            pending.append((task, pool.submit(function, task)))
            while pending and (len(pending) > depth or pending[0][1].done()):
                yield pending[0][0], pending.popleft()[1].result()
        while pending:
            yield pending[0][0], pending.popleft()[1].result()
    finally:
        for _, future in pending:
            future.cancel()
