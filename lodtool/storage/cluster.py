"""A Dask cluster as the worker pool. Tasks are the same; only where they run differs."""

import logging
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError
from typing import Any

import distributed
from distributed.comm.core import CommClosedError

from lodtool.errors import UsageError
from lodtool.storage import paths
from lodtool.storage.workers import Result, Task, Workers, ordered

_WAIT_SECONDS = 15


class Cluster(Workers):
    is_local = False
    # Enough work that the scheduler's cost for a task is small beside it.
    task_bytes = 64 << 20

    def __init__(self, scheduler: Any) -> None:
        """Take a scheduler's address, or a `distributed.Client`, which stays the caller's."""
        self._owned = isinstance(scheduler, str)
        try:
            self._client = scheduler
            if self._owned:
                logging.getLogger("distributed").setLevel(logging.CRITICAL)
                self._client = distributed.Client(
                    scheduler, timeout=_WAIT_SECONDS, set_as_default=False
                )
            self._client.wait_for_workers(1, timeout=_WAIT_SECONDS)
            super().__init__(sum(self._client.nthreads().values()))
        except (OSError, ValueError) as error:
            self.close()
            raise UsageError(f"cannot use the Dask cluster: {paths.redact(str(error))}") from None

    def map(
        self, function: Callable[[Task], Result], tasks: Iterable[Task], threads: bool = False
    ) -> Generator[tuple[Task, Result], None, None]:
        # A task whose worker dies is run again elsewhere, which every task of ours allows.
        pool = self._client.get_executor(pure=False)
        try:
            yield from ordered(pool, function, tasks, 4 * self.jobs)
        except (
            CancelledError,
            distributed.KilledWorker,
            CommClosedError,
        ) as error:
            raise UsageError(f"the Dask cluster did not finish the work: {error!r}") from None

    def close(self) -> None:
        if self._owned and not isinstance(self._client, str):
            self._client.close()
