"""Forked workers, each with pipes and shared memory of its own.

The standard library's pools share one result pipe, and wait for ever if a worker is killed while it
writes to it. Here that is the end of a pipe, which is seen at once. They also take longer to import
and start than some commands take to run.
"""

import gc
import mmap
import os
import pickle
import select
import signal
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from io import FileIO
from itertools import cycle
from queue import SimpleQueue
from typing import Any, NoReturn

from lodtool.errors import LodError, UsageError
from lodtool.storage.paths import widen_pipe

_LENGTH = struct.Struct("<Q")
_STOPPERS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# One task in hand and one waiting, so that a worker is never idle.
_TASKS_A_WORKER = 2
# Each of those has a slot of shared memory for its result, since a pipe costs several times a plain
# copy. Only the pages that get used take memory. A larger result takes the pipe.
_SLOT_BYTES = 32 << 20
# A signal that comes just before a worker blocks does not wake it, so it is sent again.
_REPEAT_SECONDS = 0.05


def _pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    widen_pipe(writing)
    return FileIO(reading, "rb"), FileIO(writing, "wb")


def _send(pipe: FileIO, data: bytes) -> None:
    for piece in (memoryview(_LENGTH.pack(len(data))), memoryview(data)):
        while len(piece):
            piece = piece[pipe.write(piece) :]


def _receive(pipe: FileIO) -> bytearray:
    def read(size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while len(rest):
            if not (count := pipe.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data

    return read(_LENGTH.unpack(read(_LENGTH.size))[0])


def _answer(pipe: FileIO, slot: mmap.mmap, value: object) -> None:
    """An empty message stands for the slot."""
    slot.seek(0)
    try:
        pickle.dump(value, slot, pickle.HIGHEST_PROTOCOL)
    except ValueError:
        _send(pipe, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
    else:
        _send(pipe, b"")


def _serve(tasks: FileIO, results: FileIO, slots: Iterator[mmap.mmap]) -> NoReturn:
    def stop(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit  # So that a task's temporary files are removed on the way out.

    def listen() -> None:
        with suppress(EOFError):
            while True:
                inbox.put(_receive(tasks))
        # The parent has gone.
        while True:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_REPEAT_SECONDS)

    try:
        inbox: SimpleQueue[bytearray] = SimpleQueue()
        threading.Thread(target=listen, daemon=True).start()
        for number in _STOPPERS:
            signal.signal(number, stop if number == signal.SIGTERM else signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPERS)
        # Tasks build millions of short-lived containers, and almost no cycles.
        gc.freeze()
        gc.set_threshold(1_000_000)
        for slot in slots:
            try:
                function, task = pickle.loads(inbox.get())
                _answer(results, slot, (function(task), None))
            except Exception as error:
                if not isinstance(error, LodError):
                    import traceback

                    error.add_note(traceback.format_exc())
                _answer(results, slot, (None, error))
    finally:
        os._exit(0)


class _Worker:
    def __init__(self, siblings: list["_Worker"]) -> None:
        (theirs, self.tasks), (self.results, answers) = _pipe(), _pipe()
        self.owed: deque[int] = deque()
        self.slots = cycle([mmap.mmap(-1, _SLOT_BYTES) for _ in range(_TASKS_A_WORKER)])
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPERS)
        try:
            self.pid = os.fork()
            if not self.pid:
                for worker in (self, *siblings):
                    worker.tasks.close()
                    worker.results.close()
                _serve(theirs, answers, self.slots)
            siblings.append(self)
        finally:
            theirs.close()
            answers.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def reap(self) -> None:
        """Wait for a worker that has been told to stop."""
        hang_up = select.poll()
        hang_up.register(self.results, 0)
        with suppress(ChildProcessError, ProcessLookupError), self.tasks, self.results:
            while not hang_up.poll(1000 * _REPEAT_SECONDS):
                os.kill(self.pid, signal.SIGTERM)
            os.waitpid(self.pid, 0)


def forked_map(
    function: Callable[[Any], Any], tasks: Iterator[Any], jobs: int, depth: int
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each task and its result in order, with at most `depth` of them unclaimed."""
    workers: list[_Worker] = []
    pending: deque[Any] = deque()
    done: dict[int, tuple[Any, Exception | None]] = {}
    sent, more, owner = 0, True, os.getpid()
    try:
        poller, by_pipe = select.poll(), {}
        for _ in range(jobs):
            worker = _Worker(workers)
            by_pipe[worker.results.fileno()] = worker
            poller.register(worker.results, select.POLLIN)
        while more or pending:
            idlest = min(workers, key=lambda worker: len(worker.owed))
            has_room = more and len(pending) < depth and len(idlest.owed) < _TASKS_A_WORKER
            is_ready = sent - len(pending) in done
            for pipe, _ in poller.poll(0 if has_room or is_ready else None):
                worker = by_pipe[pipe]
                message, slot = _or_died(_receive, worker.results), next(worker.slots)
                done[worker.owed.popleft()] = pickle.loads(message or slot)
            if has_room and not (is_ready and idlest.owed):
                try:
                    pending.append(next(tasks))
                except StopIteration:
                    more = False
                    continue
                message = pickle.dumps((function, pending[-1]), pickle.HIGHEST_PROTOCOL)
                _or_died(_send, idlest.tasks, message)
                idlest.owed.append(sent)
                sent += 1
            elif is_ready:
                result, error = done.pop(sent - len(pending))
                if error:
                    raise error
                yield pending.popleft(), result
    finally:
        for worker in workers if os.getpid() == owner else ():
            os.kill(worker.pid, signal.SIGTERM)
        for worker in workers if os.getpid() == owner else ():
            worker.reap()


def _or_died(transfer: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return transfer(*arguments)
    except (EOFError, BrokenPipeError):
        message = "a worker process died, perhaps for lack of memory; try fewer --jobs"
        raise UsageError(message) from None
