"""Several inputs as one dataset, and the engine that maps a job over them in parallel."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from functools import partial
from operator import methodcaller
from typing import Any, Self, TypedDict, TypeVar, Unpack
from weakref import WeakSet

from lodtool.errors import DataError, Finding, Location, UsageError
from lodtool.extras import require
from lodtool.formats.batch import Batch, Fields
from lodtool.formats.discover import Discovery
from lodtool.formats.reader import EVERYTHING, SMALL_SPAN, Done, Failed, Reader, Span, run_span
from lodtool.storage.outputs import Guard
from lodtool.storage.workers import Workers

T = TypeVar("T")
Task = TypeVar("Task")
Path = str | os.PathLike[str]
Paths = Path | Iterable[Path]
Plan = Iterable[tuple[Reader, Span]]


class Settings(TypedDict, total=False):
    """The keyword arguments that every command's function takes."""

    jobs: int | None
    """How many workers to use. The default is the number of usable cores."""
    names: Sequence[str] | None
    """What to call the fields."""
    temp_dir: Path | None
    progress: Callable[[int, int | None], None] | None
    """Called with the bytes read so far and, where known, the total."""
    notify: Callable[[str], None] | None
    """Called with remarks, such as which files of a folder were skipped."""


class Inputs:
    """Open inputs. Closing them stops the workers and removes whatever was spooled."""

    def __init__(
        self,
        paths: Paths,
        find: Callable[[Discovery, list[str]], list[Reader]] = Discovery.readers,
        *,
        fields: Sequence[str] | None = None,
        batch_size: int | None = None,
        scheduler: Any = None,
        **settings: Unpack[Settings],
    ) -> None:
        if unknown := settings.keys() - Settings.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size must be at least 1, not {batch_size}")
        names = distinct(settings.get("names"), "--names")
        self.fields = Fields(names, distinct(fields, "--fields"))
        self.workers = Workers(settings.get("jobs"))
        self.notify = settings.get("notify") or _ignore
        self.progress = settings.get("progress") or _ignore
        self.temp_dir = os.fspath(settings.get("temp_dir") or "") or None
        self._running: WeakSet[Generator[Any, None, None]] = WeakSet()
        listed = [paths] if isinstance(paths, str | os.PathLike) else paths
        with ExitStack() as stack:
            discovery = Discovery(stack, self.temp_dir, self.notify)
            self.readers = find(discovery, [os.fspath(path) for path in listed])
            self._choose_workers(stack, settings.get("jobs"), scheduler)
            self._stack = stack.pop_all()
        for reader in self.readers:
            reader.keep, reader.batch_size = None if names else self.fields.keep, batch_size
            reader.temp_dir = self.temp_dir

    def _choose_workers(self, stack: ExitStack, jobs: int | None, scheduler: Any) -> None:
        sources = [source for reader in self.readers for source in reader.sources]
        if scheduler is not None:
            if piped := [source.name for source in sources if source.is_stream]:
                raise UsageError(f"{piped[0]} is a stream, which a cluster's workers cannot reach")
            require("dask", "--scheduler")
            from lodtool.storage.cluster import Cluster

            self.workers = Cluster(scheduler)
            stack.callback(self.workers.close)
        elif jobs is None and any(source.is_remote for source in sources):
            # Most of their time goes in waiting.
            self.workers = Workers(max(self.workers.jobs, 6))
        self.workers.may_fork &= all(reader.survives_fork for reader in self.readers)

    def only(self, readers: list[Reader]) -> Self:
        """Some of the inputs, as a dataset that can be sent to a worker."""
        part = copy(self)
        part.readers, part.workers = readers, Workers(1)
        return part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for results in list(self._running):
            results.close()
        self._stack.close()

    def __getstate__(self) -> dict[str, Any]:
        # A copy neither reports to this process nor owns its temporary files.
        local = {"_stack": None, "_running": None, "notify": _ignore, "progress": _ignore}
        return vars(self) | local

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stack=ExitStack(), _running=WeakSet())

    @property
    def is_model(self) -> bool:
        return all(reader.is_model for reader in self.readers)

    def guard(self) -> Guard:
        return Guard(source for reader in self.readers for source in reader.sources)

    def count(self) -> int:
        return sum(self.counts())

    def total_bytes(self) -> int | None:
        """None while a pipe has not ended."""
        sizes = [source.size for reader in self.readers for source in reader.sources]
        return None if None in sizes else sum(filter(None, sizes))

    def counts(self) -> list[int]:
        """The number of records in each input."""
        if self.workers.is_local:
            return [reader.count() for reader in self.readers]
        return [count for _, count in self.work(methodcaller("count"), self.readers)]

    def plan_each(self, planner: Callable[[Reader], Iterable[Span]]) -> Plan:
        """Plan each input with a picklable function. On a cluster, the workers do that too."""
        if self.workers.is_local:
            yield from ((reader, span) for reader in self.readers for span in planner(reader))
            return
        for reader, (spans, planned) in self.work(partial(_plan_all, planner), self.readers):
            vars(reader).update(vars(planned), source=reader.source)
            yield from ((reader, span) for span in spans)

    def plan(self, size: int = SMALL_SPAN, records: slice | None = None) -> Plan:
        """The spans that hold these records of the whole dataset."""
        wanted = self._resolve(records)
        if wanted == EVERYTHING and not self.workers.is_local:
            yield from self.plan_each(methodcaller("spans", size))
            return
        for number, reader in enumerate(self.readers, 1):
            if not wanted:
                return
            reader.prepare(self.workers)
            # Count first: a pipe's spool goes as its spans are read.
            count = reader.count() if wanted != EVERYTHING and number < len(self.readers) else 0
            yield from ((reader, span) for span in reader.spans(size, wanted))
            if count:
                stop = wanted.stop if wanted.stop == EVERYTHING.stop else wanted.stop - count
                wanted = range(max(wanted.start - count, 0), stop)

    def _resolve(self, records: slice | None) -> range:
        if records is None:
            return EVERYTHING
        if records.step not in (None, 1):
            raise UsageError("a range of records cannot have a step")
        from_end = min(records.start or 0, records.stop or 0) < 0
        return (range(self.count()) if from_end else EVERYTHING)[records]

    def work(
        self, function: Callable[[Task], T], tasks: Iterable[Task], threads: bool = False
    ) -> Iterator[tuple[Task, T]]:
        """`Workers.map`, which closing the inputs stops."""
        results = self.workers.map(function, tasks, threads)
        self._running.add(results)
        return results

    def events(
        self,
        job: Callable[[Batch], Any],
        plan: Plan,
        *,
        threads: bool = False,
        again: bool = False,
    ) -> Iterator[tuple[Reader, object]]:
        """Run the plan, yielding in order each `Done`, `Finding` and other item of its spans.

        Say `again` if the inputs will be read once more, so that a pipe's spool is kept.
        """
        run = partial(run_span, job, self.fields)
        owners: deque[Reader] = deque()
        results = self.work(
            partial(_run_task, run), _tasks(plan, owners, self.workers.task_bytes), threads
        )
        done, total = 0, self.total_bytes()
        for task, outcomes in results:
            for span, outcome in zip(task, outcomes, strict=True):
                reader = owners.popleft()
                for event in reader.settle(span, outcome, run):
                    yield reader, event
                if not again:
                    reader.release(span)
                done += span.size
            self.progress(done, total)

    def map(
        self,
        job: Callable[[Batch], T],
        plan: Plan | None = None,
        *,
        threads: bool = False,
        again: bool = False,
    ) -> Iterator[Done[T]]:
        """`events`, for a job that needs sound data: the first error is raised."""
        plan = self.plan() if plan is None else plan
        for _, done in _results(self.events(job, plan, threads=threads, again=again)):
            yield done

    def suits_threads(self, parses: bool) -> bool:
        """Whether threads are the better workers for a job whose results are as large as the data.

        They hand those over for nothing, so processes pay only where the GIL would bind.
        """
        ends = self.readers[0], self.readers[-1]
        return not any(reader.holds_the_gil(parses) for reader in ends)

    def hand_over(
        self, job: Callable[[Batch], T], plan: Plan, parses: bool = True
    ) -> Iterator[tuple[Reader, Done[T]]]:
        """`map`, for a job whose results are as large as the data."""
        # A model's variables are read after the job, so they stay in this process and in the spool.
        lasting = any(reader.is_model for reader in self.readers)
        threads = lasting or self.suits_threads(parses)
        yield from _results(self.events(job, plan, threads=threads, again=lasting))


def _results(events: Iterable[tuple[Reader, object]]) -> Iterator[tuple[Reader, Done[Any]]]:
    for reader, event in events:
        if isinstance(event, Done):
            yield reader, event
        else:
            raise_error(reader, event)


def raise_error(reader: Reader, event: object) -> None:
    """Raise the error that an event stands for, if it does."""
    if isinstance(event, Failed):
        if isinstance(event.error, DataError):
            event.error.location = event.place.resolve(event.error.location)
        raise event.error
    if isinstance(event, DataError):
        raise event.at(path=reader.source.name)
    if isinstance(event, Finding) and event.severity == "error":
        raise event.within(Location(reader.source.name)).to_error()


def distinct(names: Sequence[str] | None, option: str) -> tuple[str, ...] | None:
    if isinstance(names, str):
        names = names.split(",")
    if names and (len(set(names)) < len(names) or not all(names)):
        raise UsageError(f"{option} needs names that differ and are not empty")
    return tuple(names) if names else None


def _ignore(*_: object) -> None:
    pass


def _tasks(plan: Plan, owners: deque[Reader], enough: int) -> Iterator[list[Span]]:
    """Put small spans together, so that ten thousand shards are not ten thousand tasks."""
    task: list[Span] = []
    size = 0
    for reader, span in plan:
        owners.append(reader)
        task.append(span)
        size += span.size + 4096
        if size >= enough:
            yield task
            task, size = [], 0
    if task:
        yield task


def _plan_all(
    planner: Callable[[Reader], Iterable[Span]], reader: Reader
) -> tuple[list[Span], Reader]:
    return list(planner(reader)), reader


def _run_task(run: Callable[[Span], list[object]], task: list[Span]) -> list[list[object]]:
    return [run(span) for span in task]
