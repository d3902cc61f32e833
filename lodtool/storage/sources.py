"""Inputs as ranges of bytes. Files are read, never mapped: a mapped file that shrinks is fatal."""

import errno
import io
import os
import stat
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

from lodtool.errors import STDIN, UsageError
from lodtool.storage import paths
from lodtool.storage.paths import blaming


class Handle(ABC):
    """An open source."""

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target` with the bytes at `offset`, which `Source.reach` has shown to exist."""

    def read(self, offset: int, size: int) -> memoryview:
        target = memoryview(bytearray(size))
        self.read_into(offset, target)
        return target


class Source(ABC):
    """A picklable description of an input, which holds nothing open between tasks."""

    name: str
    """What messages call it."""
    path: str
    """What opens it. A URL here may hold credentials."""
    size: int | None
    """None for a pipe that has not ended."""
    skip_bytes = 4096
    """Reading through this many bytes is as cheap as starting a new read."""

    is_remote = False
    is_stream = False

    @abstractmethod
    def open(self) -> AbstractContextManager[Handle]: ...

    def reach(self, offset: int) -> int:
        """`offset`, or the size if that is less."""
        assert self.size is not None
        return min(offset, self.size)

    def measure(self) -> int:
        """The size, for which a pipe has to be read to its end."""
        return self.reach(1 << 62)

    def peek(self, offset: int, size: int) -> bytes:
        """Up to `size` bytes."""
        with self.open() as handle:
            return bytes(handle.read(offset, max(self.reach(offset + size) - offset, 0)))

    def file(self) -> io.BufferedReader:
        """A seekable file object, for libraries that want one."""
        return io.BufferedReader(SourceFile(self), 1 << 16)

    def release(self, offset: int) -> None:  # noqa: B027
        """Say that nothing before `offset` will be read again."""

    def precede(self, other: "Source") -> None:  # noqa: B027
        """Say which source will be read after this one."""

    def close(self) -> None:  # noqa: B027
        pass


class SourceFile(io.RawIOBase):
    """Holds nothing open, so a forked process may go on with it."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence != os.SEEK_SET:
            offset += self._position if whence == os.SEEK_CUR else self._source.measure()
        if offset < 0:
            raise OSError(errno.EINVAL, "cannot seek before the start")
        self._position = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        target, start = memoryview(buffer).cast("B"), self._position
        count = max(self._source.reach(start + len(target)) - start, 0)
        with self._source.open() as handle:
            handle.read_into(start, target[:count])
        self._position += count
        return count


class FileHandle(Handle):
    def __init__(self, path: str, name: str) -> None:
        self.name = name
        with blaming(name, "read it"):
            self.file = open(path, "rb", buffering=0)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.file.close()

    def read_into(self, offset: int, target: memoryview) -> None:
        try:
            self.file.seek(offset)
            while len(target) and (count := self.file.readinto(target)):
                offset, target = offset + count, target[count:]
        except OSError as error:
            raise UsageError(f"{self.name}: cannot read byte {offset}: {error.strerror}") from error
        if len(target):
            raise changed(self.name)


def changed(name: str) -> UsageError:
    """Not a `DataError`: nothing can be said about the data, least of all that it is damaged."""
    return UsageError(f"{name} shrank or was replaced while it was being read; try again")


class FileSource(Source):
    size: int

    def __init__(self, name: str, status: os.stat_result) -> None:
        self.name = name
        self.path = os.path.abspath(name)
        self.size = status.st_size
        self.inode = status.st_ino

    def open(self) -> FileHandle:
        handle = FileHandle(self.path, self.name)
        if os.fstat(handle.file.fileno()).st_ino != self.inode:
            handle.file.close()
            raise changed(self.name)
        return handle


class MemorySource(Source, Handle):
    name = path = "<memory>"

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.size = len(data)

    def open(self) -> AbstractContextManager[Handle]:
        return nullcontext(self)

    def read_into(self, offset: int, target: memoryview) -> None:
        target[:] = self.data[offset : offset + len(target)]


def open_source(path: str, temp_dir: str | None = None) -> Source:
    """Describe a local file, a named pipe, a URL, or `-` for standard input."""
    if paths.is_url(path):
        paths.require_remote(path)
        from lodtool.storage.remote import open_remote

        return open_remote(path, temp_dir)
    if path == "-" and os.isatty(0):
        raise UsageError("standard input is a terminal: name a file, or pipe the data in")
    with blaming(path, "read it"):
        if path != "-" and stat.S_ISREG((status := os.stat(path)).st_mode):
            return FileSource(path, status)
        from lodtool.storage.pipes import PipeSource

        stream = open(0 if path == "-" else path, "rb", closefd=path != "-")  # noqa: SIM115
        paths.widen_pipe(stream.fileno())
        return PipeSource(STDIN if path == "-" else path, stream, temp_dir)
