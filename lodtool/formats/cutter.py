"""Hands out a stream of chunks a given amount at a time, decoding only the chunks that it cuts."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from lodtool.errors import UsageError
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import EVERYTHING
from lodtool.formats.recordio_out import stored_stream, to_chunks
from lodtool.storage.stored import Stored
from lodtool.wire import chunks
from lodtool.wire.chunks import Layout
from lodtool.wire.records import Records


def cuts_inside(cuts: Sequence[int]) -> Callable[[int, int], bool]:
    """Whether one of these ascending record numbers falls inside a chunk, after its start."""
    return lambda first, count: bisect_right(cuts, first) < bisect_right(cuts, first + count - 1)


class Cutter:
    """Without a `wanted` range, what it hands out is verified only once `has_more` is false."""

    def __init__(
        self,
        inputs: Inputs,
        layout: Layout,
        is_cut: Callable[[int, int], bool],
        wanted: range = EVERYTHING,
    ) -> None:
        self._stream = stored_stream(inputs, layout, is_cut, wanted, wanted == EVERYTHING)
        self._layout = layout
        self._queue: deque[Stored] = deque()
        self._open = Records(b"", [0])
        """What is left of a chunk that has been cut."""

    def has_more(self) -> bool:
        if not (len(self._open) or self._queue) and (piece := next(self._stream, None)):
            self._queue.append(piece)
        return bool(len(self._open) or self._queue)

    def finish(self) -> None:
        """Read on to the end, where no record may be left."""
        if self.has_more():
            raise UsageError("an input gained records while it was being read; try again")

    def _break_up(self) -> None:
        """Turn the next piece into single chunks, or if it is one, into records."""
        data = memoryview(self._queue.popleft().data)
        singles = [Stored(data[c.offset : c.stop], c.records) for c, _ in chunks.each_chunk(data)]
        if len(singles) == 1:
            self._open = chunks.decode_chunks(data)
        else:
            self._queue.extendleft(reversed(singles))

    def _pop(self, count: int) -> Records:
        taken = self._open.slice(0, count)
        self._open = self._open.slice(len(taken), len(self._open))
        return taken

    def take(self, count: int) -> Iterator[Stored]:
        """The next `count` records, or as many as are left."""
        while count and self.has_more():
            if len(self._open):
                pieces = to_chunks(self._pop(count), self._layout)
            elif self._queue[0].records <= count:
                pieces = [self._queue.popleft()]
            else:
                self._break_up()
                continue
            count -= sum(piece.records for piece in pieces)
            yield from pieces

    def take_record(self) -> memoryview:
        while self.has_more() and not len(self._open):
            self._break_up()
        return self._pop(1)[0]

    def take_bytes(self, size: int) -> Iterator[Stored]:
        """The next records that fit in `size` stored bytes, and at least one."""
        room = size
        while self.has_more():
            if len(self._open):
                piece = self._fit(room, at_least_one=room == size)
                if piece is None:
                    return
            elif len(self._queue[0].data) <= room:
                piece = self._queue.popleft()
            else:
                self._break_up()
                continue
            room -= len(piece.data)
            yield piece
            # A top-up of under 1% is not worth another chunk.
            if room <= size // 100:
                return

    def _fit(self, room: int, at_least_one: bool) -> Stored | None:
        """Encode about as many open records as fit, going by how well they compress."""
        count = max(min(self._open.count_within(0, 8 * room), chunks.CHUNK_RECORDS), 1)
        while True:
            records = self._open.slice(0, count)
            data = chunks.encode_chunk(records, self._layout)
            if len(data) <= room or (count == 1 and at_least_one):
                return Stored(data, len(self._pop(count)))
            if count == 1:
                return None
            fitting = records.count_within(0, len(records.payload) * room // len(data))
            count = max(min(fitting, count - 1), 1)
