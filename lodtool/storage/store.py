"""One URL's file system, through fsspec. Whatever it raises becomes a `UsageError` with no secrets.

A failure to reach the data is never a `DataError`: it says nothing about the data.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import fsspec

from lodtool.errors import UsageError
from lodtool.storage.paths import redact

T = TypeVar("T")
# Seconds before each new try. S3's client has tried several times by itself before each of these.
RETRY_WAITS = (0.2, 1.0)
_FINAL = (
    UsageError,
    FileNotFoundError,
    PermissionError,
    ImportError,
    NotImplementedError,
    ValueError,
)


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self.name = redact(url)
        self.is_web = url.lower().startswith(("http://", "https://"))
        with self.blaming("open it"):
            self.fs, self.path = fsspec.core.url_to_fs(url)

    @contextmanager
    def blaming(self, doing: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:
            missing = isinstance(error, FileNotFoundError)
            cause = error.__cause__ if missing and self.is_web and error.__cause__ else error
            reason = redact(f"{type(cause).__name__}: {cause}")
            if isinstance(cause, FileNotFoundError):
                reason = "no such file"
            # The chain of causes would show the whole URL under --debug.
            raise UsageError(f"{self.name}: cannot {doing}: {reason}") from None

    def retrying(self, doing: str, call: Callable[[], T]) -> T:
        with self.blaming(doing):
            for wait in RETRY_WAITS:
                try:
                    return call()
                except _FINAL:
                    raise
                except Exception:
                    time.sleep(wait)
            return call()

    def _url(self, path: str) -> str:
        """The URL of another path on the same file system."""
        if self.is_web:
            return path
        if self.url.rstrip("/").endswith(own := self.path.strip("/")):
            return self.url.rstrip("/").removesuffix(own) + path.lstrip("/")
        return str(self.fs.unstrip_protocol(path))

    def info(self) -> dict[str, Any]:
        return self.retrying("read it", lambda: dict(self.fs.info(self.path)))

    def exists(self) -> bool:
        self.fs.invalidate_cache(self.path)
        return self._type() is not None

    def _type(self) -> str | None:
        """Unlike fsspec's own tests, this does not take a failure to connect for an absence."""

        def ask() -> str | None:
            try:
                return str(self.fs.info(self.path)["type"])
            except FileNotFoundError:
                return None

        return self.retrying("look for it", ask)

    def is_folder(self) -> bool:
        return self.name.endswith("/") if self.is_web else self._type() == "directory"

    def list(self) -> set[str]:
        # A listing also tells each file's size, so opening them costs no further request.
        self.fs.invalidate_cache(self.path)
        entries = self.retrying("list it", lambda: self.fs.ls(self.path, detail=True))
        paths = {entry["name"].rstrip("/") for entry in entries} - {self.path.rstrip("/")}
        return {path.rpartition("/")[2] for path in paths}

    def glob(self) -> "tuple[str, ...]":
        self.fs.invalidate_cache()
        found = self.retrying("list it", lambda: self.fs.glob(self.path))
        return tuple(
            self._url(path) for path in found if not path.rpartition("/")[2].startswith(".")
        )

    def move(self, url: str) -> None:
        with self.blaming("rename it"):
            self.fs.cp_file(self.path, Store(url).path)
        self.remove()

    def remove(self) -> None:
        with self.blaming("remove it"):
            self.fs.rm_file(self.path)
            self.fs.invalidate_cache(self.path)
