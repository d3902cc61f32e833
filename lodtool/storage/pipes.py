"""A stream as a source that any worker can read at any offset."""

import os
import tempfile
from contextlib import AbstractContextManager, nullcontext
from typing import IO, Any

from lodtool.storage.paths import blaming
from lodtool.storage.sources import FileHandle, Handle, Source


class PipeSource(Source, Handle):
    """A stream, pulled into temporary segment files only as far as someone has asked.

    Workers read the segments, and `release` deletes them, so one pass over a pipe of any length
    needs only the space of the chunks in hand.
    """

    SEGMENT_BYTES = 16 << 20
    is_stream = True

    def __init__(self, name: str, stream: IO[bytes], temp_dir: str | None) -> None:
        self.name = self.path = name
        self.size = None
        self._stream = stream
        self._pulled = 0
        self._released = 0
        with blaming(temp_dir or tempfile.gettempdir(), "make a temporary folder"):
            self._temporary = tempfile.TemporaryDirectory(prefix=".lodtool-", dir=temp_dir)
        self._folder = os.path.abspath(self._temporary.name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stream": None, "_temporary": None, "size": self._pulled}

    def _segment(self, offset: int) -> str:
        return os.path.join(self._folder, str(offset // self.SEGMENT_BYTES))

    def reach(self, offset: int) -> int:
        while self.size is None and self._pulled < offset:
            room = self.SEGMENT_BYTES - self._pulled % self.SEGMENT_BYTES
            with blaming(self.name, "read it"):
                data = self._stream.read(min(room, max(offset - self._pulled, 1 << 16), 1 << 20))
            if not data:
                self.size = self._pulled
                break
            segment = self._segment(self._pulled)
            with blaming(segment, "spool the input (see --temp-dir)"), open(segment, "ab") as file:
                file.write(data)
            self._pulled += len(data)
        return min(offset, self._pulled)

    def open(self) -> AbstractContextManager[Handle]:
        return nullcontext(self)

    def read_into(self, offset: int, target: memoryview) -> None:
        while len(target):
            within = offset % self.SEGMENT_BYTES
            count = min(len(target), self.SEGMENT_BYTES - within)
            with FileHandle(self._segment(offset), self.name) as segment:
                segment.read_into(within, target[:count])
            offset, target = offset + count, target[count:]

    def release(self, offset: int) -> None:
        while self._released + self.SEGMENT_BYTES <= offset:
            os.unlink(self._segment(self._released))
            self._released += self.SEGMENT_BYTES

    def close(self) -> None:
        self._stream.close()
        self._temporary.cleanup()
