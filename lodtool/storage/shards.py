"""A set of numbered output files that appear together, or not at all."""

import os
import re
from contextlib import suppress
from typing import Self

from lodtool.errors import UsageError
from lodtool.storage.outputs import FileOutput, Guard, Output, exists
from lodtool.storage.sources import blaming


class ShardSet:
    """`STEM-00000-of-00004.recordio` and so on. Shards get their names once all are written."""

    def __init__(self, guard: Guard, folder: str, stem: str, force: bool) -> None:
        self.folder = folder
        self.stem = stem
        self.force = force
        self.paths: list[str] = []
        self._shards: list[FileOutput] = []
        self._made: list[str] = []
        self._committed = 0
        if folder == "-":
            raise UsageError("shards cannot go to standard output; name a folder")
        pattern = re.compile(re.escape(stem) + r"-\d{5,}-of-\d{5,}\.recordio")
        with blaming(folder, "write shards"):
            names = os.listdir(folder) if os.path.lexists(folder) else []
        self._old = [
            os.path.join(folder, name) for name in sorted(filter(pattern.fullmatch, names))
        ]
        for path in self._old:
            guard.check(path, force=True)
            if not force:
                raise exists(path)

    def _path(self, number: int, total: int) -> str:
        return os.path.join(self.folder, f"{self.stem}-{number:05}-of-{total:05}.recordio")

    def add(self) -> Output:
        """Start the next shard. The caller finishes it."""
        if not self._shards:
            folder = os.path.abspath(self.folder)
            while not os.path.exists(folder):
                self._made.append(folder)
                folder = os.path.dirname(folder)
            with blaming(self.folder, "write shards"):
                os.makedirs(self.folder, exist_ok=True)
        name = os.path.join(self.folder, f"{self.stem}-{len(self._shards):05}")
        shard = FileOutput(name, force=True)
        self._shards.append(shard)
        return shard

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._commit()
        finally:
            if self._committed < len(self._shards):
                self._abort()

    def _commit(self) -> None:
        for shard in self._shards:
            shard.finish()
        self.paths = [self._path(n, len(self._shards)) for n in range(len(self._shards))]
        # Until the last rename the set has a gap, so a mix of old and new never reads as whole.
        replaced = set(self.paths[:-1])
        for path in self._old:
            if path not in replaced:
                with blaming(path, "remove it"):
                    os.unlink(path)
        for shard, path in zip(self._shards, self.paths, strict=True):
            shard.name = shard.path = path
            shard.commit()
            self._committed += 1

    def _abort(self) -> None:
        for shard in self._shards:
            shard.abort()
        for path in self.paths[: self._committed]:
            with suppress(OSError):
                os.unlink(path)
        for folder in self._made:
            with suppress(OSError):
                os.rmdir(folder)
