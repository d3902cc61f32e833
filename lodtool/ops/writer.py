"""`lodtool.Writer`: RecordIO from Python, a record at a time."""

import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np
import numpy.typing as npt

from lodtool.errors import DataError, UsageError
from lodtool.formats.inputs import Path
from lodtool.formats.recordio_out import open_recordio
from lodtool.model.tensor import LoDTensor
from lodtool.storage.outputs import Guard
from lodtool.storage.workers import Workers
from lodtool.wire.chunks import CHUNK_BYTES, CHUNK_RECORDS, Layout, encode_chunk
from lodtool.wire.records import Records, pack_length
from lodtool.wire.tensors import Buffer, encode_count
from lodtool.wire.values import encode_tensor


class Writer:
    """The file appears when the writer closes. An error in its `with` block discards it."""

    def __init__(
        self,
        path: Path,
        *,
        dialect: str | None = None,
        compression: str | None = None,
        force: bool = False,
        jobs: int | None = None,
    ) -> None:
        self._layout = Layout.choose(dialect, compression, None)
        self._jobs = Workers(jobs).jobs
        self._output = open_recordio(Guard(), path, force)
        self._abort = weakref.finalize(self, self._output.abort)
        self._pool = ThreadPoolExecutor(self._jobs)
        self._encoding: deque[Future[bytearray]] = deque()
        self._payload, self._bounds = bytearray(), [0]
        self.records = 0

    def write(self, record: Iterable[LoDTensor | npt.ArrayLike] | LoDTensor) -> None:
        """Add a record of LoDTensors or plain arrays. Their memory is free to reuse afterwards."""
        if isinstance(record, Mapping):
            raise UsageError("RecordIO stores no names: give a record's tensors as a list")
        values = [record] if isinstance(record, LoDTensor | np.ndarray) else list(record)
        pieces: list[Buffer] = [encode_count(len(values))]
        for number, value in enumerate(values):
            try:
                tensor = value if isinstance(value, LoDTensor) else LoDTensor(value)
                tensor.require_valid()
                pieces += encode_tensor(tensor)
            except DataError as error:
                raise error.at(
                    path=self._output.name, record=self.records, field=f"f{number}"
                ) from None
        self._add(pieces)

    def write_raw(self, record: bytes) -> None:
        """Add a record of any bytes."""
        self._add([memoryview(record).cast("B")])

    def _add(self, pieces: list[Buffer]) -> None:
        if not self._abort.alive:
            raise UsageError("the writer is closed")
        self._payload += pack_length(sum(map(len, pieces)))
        for piece in pieces:
            self._payload += piece
        self._bounds.append(len(self._payload))
        self.records += 1
        if len(self._bounds) > CHUNK_RECORDS or len(self._payload) >= CHUNK_BYTES:
            self._flush(self._jobs - 1)

    def _flush(self, pending: int) -> None:
        try:
            if len(self._bounds) > 1:
                records = Records(memoryview(self._payload), self._bounds)
                self._encoding.append(self._pool.submit(encode_chunk, records, self._layout))
                self._payload, self._bounds = bytearray(), [0]
            while len(self._encoding) > pending:
                self._output.write(self._encoding.popleft().result())
        except BaseException:
            # A chunk is lost, so the file must never appear.
            self.abort()
            raise

    def close(self) -> None:
        if self._abort.alive:
            self._flush(0)
            self._pool.shutdown()
            self._abort.detach()
            with self._output:
                pass

    def abort(self) -> None:
        """Discard what was written."""
        self._pool.shutdown(cancel_futures=True)
        self._abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self.abort()
        else:
            self.close()
