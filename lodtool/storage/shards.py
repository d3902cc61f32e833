"""A set of numbered output files that appear together, or not at all."""

import os
import re
from contextlib import suppress
from typing import Self

from lodtool.errors import LodError, UsageError
from lodtool.storage import paths
from lodtool.storage.outputs import Guard, Output, exists, open_file


def make_folder(folder: str) -> list[str]:
    """Returns the folders that it had to make, innermost first. Object stores need none."""
    made = []
    if not paths.is_url(folder):
        parent = os.path.abspath(folder)
        while not os.path.exists(parent):
            made.append(parent)
            parent = os.path.dirname(parent)
        with paths.blaming(folder, "make this folder"):
            os.makedirs(folder, exist_ok=True)
    return made


class ShardSet:
    """`STEM-00000-of-00004.recordio` and so on. Shards are dotfiles until all are written."""

    def __init__(self, guard: Guard, folder: str, stem: str, force: bool) -> None:
        if folder == "-":
            raise UsageError("shards cannot go to standard output; name a folder")
        self.folder = paths.anchor(folder)
        self.paths: list[str] = []
        self._shown = folder
        self._stem = stem
        self._mark = f".{os.urandom(6).hex()}-"
        self._count = 0
        self._open: list[Output] = []
        self._made: list[str] | None = None
        self._named: list[str] = []
        pattern = re.compile(re.escape(stem) + r"-\d{5,}-of-\d{5,}\.recordio")
        names = paths.list_folder(folder) if paths.exists(folder) else []
        self._old = [paths.join(folder, name) for name in filter(pattern.fullmatch, names)]
        for path in self._old:
            guard.check(path, force=True)
            if not force:
                raise exists(paths.redact(path))

    def _staged(self, number: int) -> str:
        return paths.join(self.folder, f"{self._mark}{number}.tmp")

    def prepare(self) -> None:
        if self._made is None:
            self._made = make_folder(self.folder)

    def adopt(self, copy: Self) -> None:
        """Take over the shards that a copy of this set has written in another process."""
        self._count = copy._count

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_open": []}

    def reserve(self) -> str:
        """Where the next shard is to be written, by any process on any machine."""
        self.prepare()
        self._count += 1
        return self._staged(self._count - 1)

    def add(self) -> Output:
        """Start the next shard. The caller commits it."""
        shard = open_file(self.reserve(), force=True)
        shard.name = paths.redact(paths.join(self._shown, f"{self._stem}-{self._count - 1:05}"))
        self._open.append(shard)
        return shard

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._commit()
        finally:
            self._clean_up(failed=not self.paths)

    def _commit(self) -> None:
        names = [f"{self._stem}-{n:05}-of-{self._count:05}.recordio" for n in range(self._count)]
        final = [paths.join(self._shown, name) for name in names]
        for number, path in enumerate(final):
            if path in self._old and not paths.is_url(path):
                with paths.blaming(path, "replace it"):
                    os.chmod(self._staged(number), os.stat(path).st_mode & 0o777)
        # Until the last rename the set has a gap, so a mix of old and new never reads as whole.
        for path in set(self._old).difference(final[:-1]):
            paths.remove(path)
        for number, path in enumerate(final):
            paths.move(self._staged(number), path)
            self._named.append(path)
        paths.sync_folder(self.folder)
        self.paths = [paths.redact(path) for path in final]

    def _clean_up(self, failed: bool) -> None:
        if self._made is None:
            return
        for shard in self._open if failed else ():
            shard.abort()
        with suppress(LodError):
            # This also finds what a worker that was killed had begun.
            own = [name for name in paths.list_folder(self.folder) if self._mark in name]
            for path in [paths.join(self.folder, name) for name in own] + self._named * failed:
                paths.remove(path)
        for folder in self._made if failed else ():
            with suppress(OSError):
                os.rmdir(folder)
