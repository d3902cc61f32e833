"""Names of files and folders, local or behind a URL."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from lodtool.errors import UsageError
from lodtool.extras import require

if TYPE_CHECKING:
    from lodtool.storage.store import Store

_URL = re.compile(r"[a-z][a-z0-9+]+(::[a-z0-9+:]+)?://", re.I)
_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?[^\s'\"]*=[^\s'\"]*")


def is_url(path: str) -> bool:
    return bool(_URL.match(path))


def localise(path: str | os.PathLike[str]) -> str:
    """A `file://` URL as a path, so that it gets a local file's safeguards."""
    return os.fspath(path).removeprefix("file://")


def redact(text: str) -> str:
    """Drop the passwords and signed queries of the URLs in `text`."""
    return _SECRETS.sub("", text) if "://" in text else text


@contextmanager
def blaming(name: str, doing: str) -> Iterator[None]:
    """Turn the system's errors into `UsageError`s that name the file."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"{name}: cannot {doing}: {error.strerror or error}") from error


def require_remote(url: str) -> None:
    require("remote", redact(url))


def is_folder(path: str) -> bool:
    return _store(path).is_folder() if is_url(path) else os.path.isdir(path)


def is_file(path: str) -> bool:
    """A FIFO is not, since opening it would wait. A broken link is, so that it gets reported."""
    if is_url(path):
        return not is_folder(path)
    return os.path.isfile(path) or not os.path.exists(path)


def exists(path: str) -> bool:
    return _store(path).exists() if is_url(path) else os.path.lexists(path)


def list_folder(folder: str) -> list[str]:
    """The names in a folder, sorted, dotfiles included."""
    if is_url(folder):
        return sorted(_store(folder).list())
    with blaming(folder, "list it"):
        return sorted(os.listdir(folder))


def join(folder: str, *names: str) -> str:
    return (
        "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)
    )


def split(path: str) -> tuple[str, str]:
    """The folder and the name."""
    if is_url(path):
        folder, _, name = _SECRETS.sub(lambda m: m[0] * m[0].endswith("@"), path).rpartition("/")
        return folder, name
    return os.path.split(path)


def is_same(one: str | os.PathLike[str], other: str | os.PathLike[str]) -> bool:
    """Whether two names, of files that need not exist, lead to one place."""
    return len({p if is_url(p) else os.path.realpath(p) for p in map(localise, (one, other))}) == 1


def identify(url: str) -> str:
    """The same text for every spelling of one object's URL."""
    store = _store(url)
    return str(store.fs.unstrip_protocol(store.path))


def anchor(path: str) -> str:
    """The path as it must be for a process with another working folder."""
    return path if is_url(path) else os.path.abspath(path)


def sync_folder(path: str) -> None:
    # Some file systems cannot sync a folder. A file is whole under one name or the other anyway.
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def widen_pipe(descriptor: int) -> None:
    """Linux's usual 64 KiB make the two ends take turns, which halves their speed."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)


def move(old: str, new: str) -> None:
    if is_url(old):
        _store(old).move(new)
    else:
        with blaming(new, "write"):
            os.replace(old, new)


def remove(path: str) -> None:
    if is_url(path):
        _store(path).remove()
    else:
        with blaming(path, "remove it"):
            os.unlink(path)


def expand(paths: Iterable[str]) -> list[str]:
    """Expand the patterns that the shell did not."""
    found = []
    for path in map(localise, paths):
        matches: Sequence[str]
        if is_url(path):
            matches = _store(path).glob() if re.search(r"[*?[]", redact(path)) else [path]
        elif path == "-" or os.path.lexists(path) or not re.search(r"[*?[]", path):
            matches = [path]
        else:
            import glob

            matches = glob.glob(path, recursive=True)
        if not matches:
            raise UsageError(f"{redact(path)}: no file matches this pattern")
        found += sorted(matches)
    if not found:
        raise UsageError("no input was given")
    if found.count("-") > 1:
        raise UsageError("standard input can be named only once")
    return found


def _store(url: str) -> "Store":
    require_remote(url)
    from lodtool.storage.store import Store

    return Store(url)
