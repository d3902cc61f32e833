"""Inputs and outputs behind URLs.

Reads are ranged. A reader that moves steadily forward gets ever larger ranges, fetched ahead of it,
and what was fetched lately is kept, so that the workers do not fetch again what the planner read.
"""

import io
import os
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple

from lodtool.errors import UsageError
from lodtool.storage import paths
from lodtool.storage.outputs import Data, Output, exists, temporary_name
from lodtool.storage.pipes import PipeSource
from lodtool.storage.sources import Handle, Source, changed
from lodtool.storage.store import Store

_SMALLEST = 1 << 16
_LARGEST = 8 << 20
# Reading through this many unwanted bytes takes about as long as a new request.
_SKIP = 1 << 20
_AHEAD = 3
_NEIGHBOURS = 12
_KEPT_BYTES = 96 << 20
_UPLOAD_PART = 32 << 20
# Where an object appears only when its upload is completed. Elsewhere a temporary is renamed.
_ATOMIC = {"s3", "s3a", "gs", "gcs"}


class _Extent(NamedTuple):
    key: object
    start: int
    stop: int
    data: Future[bytes]


class _Fetcher:
    """The process's latest ranges, fetched or on their way."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._extents: deque[_Extent] = deque()
        self._bytes = 0
        self._pool = ThreadPoolExecutor(16)

    def find(self, source: "RemoteSource", offset: int) -> _Extent | None:
        with self._lock:
            found = (e for e in reversed(self._extents) if e.key == source.key)
            return next((e for e in found if e.start <= offset < e.stop), None)

    def fetch(self, source: "RemoteSource", start: int, size: int) -> _Extent:
        stop = source.reach(start + size)
        # A small remainder is not worth a request of its own.
        stop = source.size if source.size - stop <= 3 * _SMALLEST else stop
        extent = _Extent(source.key, start, stop, self._pool.submit(source.download, start, stop))
        with self._lock:
            self._extents.append(extent)
            self._bytes += stop - start
            while self._bytes > _KEPT_BYTES or len(self._extents) > 512:
                oldest = self._extents.popleft()
                self._bytes -= oldest.stop - oldest.start
        return extent

    def forget(self, key: object) -> None:
        with self._lock:
            for extent in [extent for extent in self._extents if extent.key == key]:
                extent.data.cancel()
                self._extents.remove(extent)
                self._bytes -= extent.stop - extent.start


_fetcher = _Fetcher()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _Fetcher.__init__(_fetcher))


class _RemoteHandle(Handle):
    def __init__(self, source: "RemoteSource") -> None:
        self._source = source
        self._size = 0
        """Of the latest range, which doubles while the reader keeps coming to its end."""
        self._stop: int | None = None

    def read_into(self, offset: int, target: memoryview) -> None:
        source = self._source
        if offset == 0:
            source.fetch_neighbours()
        while len(target):
            extent = _fetcher.find(source, offset)
            if extent is None or extent.stop != self._stop:
                steady = self._stop is not None and 0 <= offset - self._stop <= _SKIP
                self._size = min(2 * self._size, _LARGEST) if steady else _SMALLEST
                start = self._stop if steady and self._stop else offset
                size = offset - start + max(len(target), self._size)
                extent = extent or _fetcher.fetch(source, start, size)
                self._stop = extent.stop
                if self._size == _LARGEST:
                    self._fetch_ahead(extent.stop)
            try:
                data = memoryview(extent.data.result())[offset - extent.start :][: len(target)]
            except UsageError:
                _fetcher.forget(source.key)
                raise
            target[: len(data)] = data
            offset, target = offset + len(data), target[len(data) :]

    def _fetch_ahead(self, at: int) -> None:
        for _ in range(_AHEAD):
            if at < self._source.size:
                at = (
                    _fetcher.find(self._source, at) or _fetcher.fetch(self._source, at, _LARGEST)
                ).stop


class RemoteSource(Source):
    size: int
    is_remote = True

    def __init__(self, store: Store, size: int) -> None:
        self.path = store.url
        self.name = store.name
        self.size = size
        self.key = os.urandom(12)
        """Tells this opening from any other, during which the object may have changed."""
        self.following: RemoteSource | None = None
        self._store: tuple[int, Store] | None = os.getpid(), store

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_store": None, "following": None}

    def open(self) -> AbstractContextManager[Handle]:
        return nullcontext(_RemoteHandle(self))

    def precede(self, other: Source) -> None:
        self.following = other if isinstance(other, RemoteSource) else None

    def fetch_neighbours(self) -> None:
        """Shards are read in order, so ask for the start of the next few now."""
        source = self.following
        for _ in range(_NEIGHBOURS):
            if source is None:
                return
            if source.size and not _fetcher.find(source, 0):
                _fetcher.fetch(source, 0, _SMALLEST)
            source = source.following

    def download(self, start: int, stop: int) -> bytes:
        if self._store is None or self._store[0] != os.getpid():
            self._store = os.getpid(), Store(self.path)
        store = self._store[1]

        def attempt() -> bytes:
            data: bytes = store.fs.cat_file(store.path, start=start, end=stop)
            if len(data) != stop - start:
                store.fs.invalidate_cache()
                if store.fs.size(store.path) != self.size:
                    raise changed(self.name)
                raise ConnectionError(f"asked for {stop - start:,} bytes but got {len(data):,}")
            return data

        return store.retrying(f"read bytes {start}:{stop}", attempt)

    def close(self) -> None:
        _fetcher.forget(self.key)


class _Download(io.RawIOBase):
    """A whole response as a stream, in which a dropped connection is an error and not an end."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._file = store.retrying("read it", lambda: store.fs.open(store.path, block_size=0))

    def readinto(self, buffer: Any) -> int:
        with self._store.blaming("read it"):
            data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()


def _serves_ranges(store: Store) -> bool:
    with store.fs.open(store.path, block_size=0, headers={"Range": "bytes=0-0"}) as file:
        return bool(file.r.status == 206)


def open_remote(url: str, temp_dir: str | None) -> Source:
    store = Store(url)
    info = store.info()
    if info["type"] == "directory":
        raise UsageError(f"{store.name} is a folder")
    if store.is_web and not (
        info["size"] and store.retrying("read it", lambda: _serves_ranges(store))
    ):
        return PipeSource(store.name, io.BufferedReader(_Download(store)), temp_dir)
    return RemoteSource(store, info["size"])


class RemoteOutput(Output):
    def __init__(self, url: str, force: bool) -> None:
        self._target, self._force = Store(url), force
        self.name = self._target.name
        if self._target.is_web:
            raise UsageError(f"{self.name}: cannot write over HTTP; name a file or an object store")
        self._atomic = url.partition("://")[0] in _ATOMIC
        folder, base = paths.split(url)
        self._store = (
            self._target if self._atomic else Store(paths.join(folder, temporary_name(base)))
        )
        options = {"autocommit": False, "block_size": _UPLOAD_PART} if self._atomic else {}
        with self._target.blaming("write"):
            self._file = self._store.fs.open(self._store.path, "wb", **options)

    def write(self, data: Data) -> None:
        with self._target.blaming("write"):
            self._file.write(data)
        self.size += memoryview(data).nbytes

    def finish(self) -> None:
        with self._target.blaming("write"):
            self._file.close()

    def commit(self) -> None:
        self.finish()
        self._target.fs.invalidate_cache(self._target.path)
        if not self._force and self._target.exists():
            raise exists(self.name)
        if self._atomic:
            with self._target.blaming("write"):
                self._file.commit()
        else:
            self._store.move(self._target.url)

    def abort(self) -> None:
        with suppress(Exception):
            if self._atomic:
                # Marked closed, the file will not upload its buffer when it is collected.
                self._file.closed = True
                self._file.discard()
            else:
                self._file.close()
                self._store.remove()
