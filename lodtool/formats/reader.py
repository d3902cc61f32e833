"""What a format must offer in order to be read by every command."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from lodtool.errors import DataError, Finding, Location, LodError
from lodtool.formats.batch import Batch, Fields, RecordBatch
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place
from lodtool.storage.workers import Workers

if TYPE_CHECKING:
    from lodtool.model.selected_rows import Variable

T = TypeVar("T")
# Stored bytes a span, for jobs whose results are as large as the data, and for those that sum up.
SMALL_SPAN = 1 << 20
LARGE_SPAN = 4 << 20
EVERYTHING = range(1 << 62)


class Span(Protocol):
    """A picklable piece of work. Its bounds depend on the data alone."""

    @property
    def size(self) -> int:
        """The stored bytes that it covers."""

    def read(self) -> Iterable[object]:
        """Yield batches (or a `Place` and `Records`) for the job, findings, and anything else."""


class CountedSpan(Span, Protocol):
    @property
    def records(self) -> range:
        """The numbers of its records in their file."""


@dataclass
class Ready:
    """A span whose items the planner already has."""

    items: list[object]
    size: int = 0

    def read(self) -> list[object]:
        return self.items


@dataclass
class Trimmed:
    """The `wanted` records of a span."""

    span: Span
    wanted: range

    @property
    def size(self) -> int:
        return self.span.size

    def read(self) -> Iterator[object]:
        for item in self.span.read():
            if not isinstance(item, Batch):
                yield item
            elif own := overlap(self.wanted, item.place.record, len(item)):
                yield item.slice(own.start, own.stop)


def overlap(wanted: range, first: int, count: int) -> range:
    """Which of the `count` records from number `first` on are wanted, counted from that one."""
    return range(max(wanted.start - first, 0), min(wanted.stop - first, count))


@dataclass
class Done(Generic[T]):
    """A job's result for one batch."""

    place: Place
    value: T


@dataclass
class Failed:
    """A job's error, held back until the batch is known to be real and its place is known."""

    place: Place
    error: LodError


def run_span(job: Callable[[Batch], Any], fields: Fields, span: Span) -> list[object]:
    """Apply `job` to each of the span's batches. This is what a worker does."""
    events: list[object] = []
    try:
        for item in span.read():
            if type(item) is tuple:
                item = RecordBatch(*item)
            if isinstance(item, Batch):
                item.fields = fields
                events += _run_job(job, item)
            else:
                events.append(item)
    except DataError as error:
        events.append(error)
    return events


def _run_job(job: Callable[[Batch], Any], batch: Batch) -> list[Done[Any] | Failed]:
    try:
        return [Done(batch.place, job(batch))]
    except LodError as error:
        # Deliver the records before the bad one, as a reader that took one at a time would.
        before = error.location.record if isinstance(error, DataError) else None
        if not before:
            return [Failed(batch.place, error)]
        assert isinstance(error, DataError)
        error.location = error.location._replace(record=0)
        rest = batch.place.slice(before, len(batch))
        return [*_run_job(job, batch.slice(0, before)), Failed(rest, error)]


class Reader(ABC):
    """One input."""

    format: str
    is_model = False
    """Whether it holds weights: named variables, which are read only when they are asked for."""
    survives_fork = True
    keep: Sequence[str] | None = None
    """The only fields that will be used, for a format whose other fields may not be tensors."""
    temp_dir: str | None = None
    batch_size: int | None = None
    """Samples a record, for a format that holds samples and not records."""

    def __init__(self, source: Source) -> None:
        self.source = source

    @property
    def sources(self) -> list[Source]:
        """Every file that is read, and so must not be written."""
        return [self.source]

    def prepare(self, workers: Workers) -> None:  # noqa: B027
        """Do whatever must come before `spans`."""

    @abstractmethod
    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        """Plan the reading of the `wanted` records, about `size` stored bytes a span."""

    def holds_the_gil(self, parses: bool) -> bool:
        """Whether reading is mostly Python and short NumPy calls, rather than codecs and copies."""
        return False

    def skim(self) -> Iterator[Span]:
        """`spans`, for a job that looks at headers and LoDs alone, and whose results are small."""
        return self.spans(LARGE_SPAN)

    @abstractmethod
    def count(self) -> int:
        """The number of records, from as little reading as the format allows."""

    def settle(
        self, span: Span, events: list[object], run: Callable[[Span], list[object]]
    ) -> list[object]:
        """Given each span's events in order, return the final ones."""
        return events

    def release(self, span: Span) -> None:  # noqa: B027
        """Say that no span before this one will be read again."""

    @abstractmethod
    def record(self, number: int) -> Batch:
        """A batch of just that record."""

    def tensors(self, number: int, fields: Fields) -> dict[str, Variable]:
        """That record's tensors, in memory of their own."""
        batch = self.record(number)
        batch.fields = fields
        try:
            return batch.first_record()
        except DataError as error:
            error.location = batch.place.resolve(error.location)
            raise

    def head(self) -> Batch | None:
        """A batch that starts with the first record, if there is one."""
        spans = self.spans(SMALL_SPAN, range(1))
        return next((batch for span in spans for batch in self.read_now(span)), None)

    def read_now(self, span: Span) -> Iterator[Batch]:
        """The span's batches, on this thread."""
        for item in span.read():
            if isinstance(item, Finding) and item.severity == "error":
                raise item.within(Location(self.source.name)).to_error()
            if isinstance(item, Batch):
                yield item


class CountedReader(Reader):
    """A format that knows, as it plans each span, which records that will hold."""

    _plan: list[CountedSpan] | None = None
    _cached: tuple[range, list[Batch]] = (range(0), [])

    @abstractmethod
    def all_spans(self, size: int) -> Iterator[CountedSpan]: ...

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        for span in self.all_spans(size):
            own = overlap(wanted, span.records.start, len(span.records))
            if len(own) == len(span.records):
                yield span
            elif own:
                yield Trimmed(span, wanted)
            if span.records.stop >= wanted.stop:
                return

    def _planned(self) -> list[CountedSpan]:
        if self._plan is None:
            self._plan = list(self.all_spans(SMALL_SPAN))
        return self._plan

    def count(self) -> int:
        return sum(len(span.records) for span in self._planned())

    def record(self, number: int) -> Batch:
        held, batches = self._cached
        if number not in held:
            span = next(span for span in self._planned() if number in span.records)
            held, batches = self._cached = span.records, list(self.read_now(span))
        batch = next(b for b in batches if number < b.place.record + len(b))
        return batch.slice(number - batch.place.record, number - batch.place.record + 1)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_cached"}
