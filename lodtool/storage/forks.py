"""Forked workers, each with pipes of its own.

The standard library's pools share one result pipe, and wait for ever if a worker is killed while it
writes to it. Here that is the end of a pipe, which is seen at once. They also take longer to import
and start than some commands take to run.
"""

import fcntl
import gc
import os
import pickle
import select
import signal
import struct
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from io import FileIO
from queue import SimpleQueue
from typing import Any, NoReturn

from lodtool.errors import LodError, UsageError

_LENGTH = struct.Struct("<Q")
_STOPPERS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
# One task in hand and one waiting, so that a worker is never idle.
_TASKS_A_WORKER = 2


def _pipe() -> tuple[FileIO, FileIO]:
    reading, writing = os.pipe()
    with suppress(OSError):
        fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 1 << 20)
    return FileIO(reading, "rb"), FileIO(writing, "wb")


def _send(pipe: FileIO, value: object) -> None:
    data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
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


def _serve(tasks: FileIO, results: FileIO) -> NoReturn:
    def stop(number: int, frame: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit  # So that a task's temporary files are removed on the way out.

    def listen() -> None:
        with suppress(EOFError):
            while True:
                inbox.put(_receive(tasks))
        # The parent has gone.
        os.kill(os.getpid(), signal.SIGTERM)

    try:
        inbox: SimpleQueue[bytearray] = SimpleQueue()
        threading.Thread(target=listen, daemon=True).start()
        for number in _STOPPERS:
            signal.signal(number, stop if number == signal.SIGTERM else signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOPPERS)
        # Tasks build millions of short-lived containers, and almost no cycles.
        gc.freeze()
        gc.set_threshold(1_000_000)
        while True:
            try:
                function, task = pickle.loads(inbox.get())
                _send(results, (function(task), None))
            except Exception as error:
                if not isinstance(error, LodError):
                    import traceback

                    error.add_note(traceback.format_exc())
                _send(results, (None, error))
    finally:
        os._exit(0)


class _Worker:
    def __init__(self, siblings: list["_Worker"]) -> None:
        (theirs, self.tasks), (self.results, answers) = _pipe(), _pipe()
        self.owed: deque[int] = deque()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOPPERS)
        try:
            self.pid = os.fork()
            if not self.pid:
                for worker in (self, *siblings):
                    worker.tasks.close()
                    worker.results.close()
                _serve(theirs, answers)
            siblings.append(self)
        finally:
            theirs.close()
            answers.close()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def forked_map(
    function: Callable[[Any], Any], tasks: Iterator[Any], jobs: int, depth: int
) -> Generator[tuple[Any, Any], None, None]:
    """Yield each task and its result in order, with at most `depth` of them unclaimed."""
    workers: list[_Worker] = []
    pending: deque[Any] = deque()
    done: dict[int, bytearray] = {}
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
                answer = _or_died(_receive, by_pipe[pipe].results)
                done[by_pipe[pipe].owed.popleft()] = answer
            if has_room and not (is_ready and idlest.owed):
                try:
                    pending.append(next(tasks))
                except StopIteration:
                    more = False
                    continue
                _or_died(_send, idlest.tasks, (function, pending[-1]))
                idlest.owed.append(sent)
                sent += 1
            elif is_ready:
                result, error = pickle.loads(done.pop(sent - len(pending)))
                if error:
                    raise error
                yield pending.popleft(), result
    finally:
        for worker in workers if os.getpid() == owner else ():
            os.kill(worker.pid, signal.SIGTERM)
        for worker in workers if os.getpid() == owner else ():
            with suppress(ChildProcessError), worker.tasks, worker.results:
                os.waitpid(worker.pid, 0)


def _or_died(transfer: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return transfer(*arguments)
    except (EOFError, BrokenPipeError):
        message = "a worker process died, perhaps for lack of memory; try fewer --jobs"
        raise UsageError(message) from None
