"""Outputs that appear whole or not at all, and never in place of an input."""

import os
import stat
import sys
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import BinaryIO, Self

from lodtool.errors import STDIN, UsageError
from lodtool.storage import paths
from lodtool.storage.paths import blaming
from lodtool.storage.sources import FileSource, Source

Data = bytes | bytearray | memoryview


class Output(ABC):
    """Somewhere to write. Leaving the `with` block commits it, or aborts it after an error."""

    name: str
    size = 0
    restartable = True
    """Whether `abort` takes back what was written."""
    is_wanted = True
    """If this is false at the end of the `with` block, the output is aborted."""

    @abstractmethod
    def write(self, data: Data) -> None: ...

    @abstractmethod
    def finish(self) -> None:
        """Make the data safe, without showing it under its name yet."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind or not self.is_wanted:
            self.abort()
            return
        try:
            self.commit()
        except BaseException:
            self.abort()
            raise


class _Streamed(Output):
    file: BinaryIO

    def write(self, data: Data) -> None:
        with blaming(self.name, "write"):
            self.size += self.file.write(data)


class FileOutput(_Streamed):
    """Writes a dotfile beside the target, then syncs it and renames it."""

    def __init__(self, name: str, force: bool) -> None:
        self.name = name
        self.force = force
        # Write through a symbolic link, as the shell's `>` does.
        self.path = os.path.realpath(name)
        folder, base = os.path.split(self.path)
        self.temporary = os.path.join(folder, temporary_name(base))
        with blaming(name, "write"):
            # Private from the first byte if it replaces a private file.
            mode = stat.S_IMODE(os.stat(name).st_mode) if os.path.exists(name) else 0o666
            self.file = open(  # noqa: SIM115
                self.temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)
            )

    def finish(self) -> None:
        if not self.file.closed:
            with blaming(self.name, "write"):
                self.file.flush()
                os.fsync(self.file.fileno())
                self.file.close()

    def commit(self) -> None:
        self.finish()
        with blaming(self.name, "write"):
            if os.path.exists(self.path):
                if not self.force:
                    raise exists(self.name)
                os.chmod(self.temporary, stat.S_IMODE(os.stat(self.path).st_mode))
            os.replace(self.temporary, self.path)
        paths.sync_folder(os.path.dirname(self.path))

    def abort(self) -> None:
        with suppress(OSError):
            os.unlink(self.temporary)
        with suppress(OSError):
            self.file.close()


def temporary_name(base: str) -> str:
    return f".{_shorten(base)}.{os.urandom(6).hex()}.tmp"


def is_temporary_of(bases: Iterable[str]) -> Callable[[str], bool]:
    shortened = {f".{_shorten(base)}" for base in bases}
    return lambda name: name.endswith(".tmp") and name.rsplit(".", 2)[0] in shortened


def _shorten(base: str) -> str:
    """Keep the temporary's name legal and distinct, however long the output's is."""
    return base if len(base) <= 48 else f"{base[:40]}{zlib.crc32(os.fsencode(base)):08x}"


def open_file(path: str, force: bool) -> Output:
    """A file or an object. `Guard.open` is the way in for a path that the user named."""
    if not paths.is_url(path):
        return FileOutput(path, force)
    paths.require_remote(path)
    from lodtool.storage.remote import RemoteOutput

    return RemoteOutput(path, force)


class PipeOutput(_Streamed):
    """Standard output, a FIFO or a device, where nothing can be taken back.

    After a failure it ends the stream with `unfinished`, so that the next command fails too.
    """

    restartable = False

    def __init__(self, name: str, text: bool, unfinished: bytes) -> None:
        self.name = "<stdout>" if name == "-" else name
        with blaming(self.name, "write"):
            if name == "-":
                sys.stdout.flush()
            self.file = open(1 if name == "-" else name, "wb", closefd=name != "-")  # noqa: SIM115
        paths.widen_pipe(self.file.fileno())
        self.unfinished = b"" if self.file.isatty() else unfinished
        if self.file.isatty() and not text:
            raise UsageError("binary data is not sent to a terminal: use -o FILE, or a pipe")

    def write(self, data: Data) -> None:
        super().write(data)
        self.finish()

    def finish(self) -> None:
        with blaming(self.name, "write"):
            self.file.flush()

    def commit(self) -> None:
        self.file.close()

    def abort(self) -> None:
        with suppress(OSError, ValueError), self.file:
            self.file.write(self.unfinished)


def exists(name: str) -> UsageError:
    return UsageError(f"{name} exists; use --force to replace it")


class Guard:
    """Knows the inputs by identity, so that no link or redirection can make one an output."""

    def __init__(self, inputs: Iterable[Source] = ()) -> None:
        self._inputs: dict[tuple[int, int], str] = {}
        self._objects: set[str] = set()
        for source in inputs:
            if source.is_remote:
                self._objects.add(paths.identify(source.path))
            elif isinstance(source, FileSource) or source.name == STDIN:
                with blaming(source.name, "read it"):
                    status = os.stat(source.path if isinstance(source, FileSource) else 0)
                self._inputs[status.st_dev, status.st_ino] = source.name

    def check(self, name: str, force: bool) -> bool:
        """Refuse an output that may not be written. Returns whether it is a stream."""
        if paths.is_url(name):
            if paths.identify(name) in self._objects:
                raise UsageError(f"{paths.redact(name)} is an input; write somewhere else")
            if not force and paths.exists(name):
                raise exists(paths.redact(name))
            return False
        with blaming(name, "write"):
            try:
                status = os.stat(1 if name == "-" else name)
            except FileNotFoundError:
                return False
        if stat.S_ISDIR(status.st_mode):
            raise UsageError(f"{name} is a folder; name a file to write")
        if not stat.S_ISREG(status.st_mode):
            return True
        if same := self._inputs.get((status.st_dev, status.st_ino)):
            shown = "standard output" if name == "-" else name
            raise UsageError(f"{shown} is the input {same}; write somewhere else")
        if name != "-" and not force:
            raise exists(name)
        return name == "-"

    def open(
        self, path: str | os.PathLike[str], force: bool, text: bool = False, unfinished: bytes = b""
    ) -> Output:
        name = paths.localise(path)
        if name == "/dev/stdout":
            name = "-"
        if name.endswith(os.sep):
            raise UsageError(f"{paths.redact(name)} is a folder; name a file to write")
        if self.check(name, force):
            return PipeOutput(name, text, unfinished)
        return open_file(name, force)
