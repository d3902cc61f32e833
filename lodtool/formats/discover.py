"""From what the user typed to one reader an input: globs, folders and telling formats apart."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack

from lodtool import extras
from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.reader import Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.storage.sources import Source, blaming, open_source
from lodtool.wire.chunks import MAGIC

SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{5,})-of-(?P<total>\d{5,})(?P<suffix>\..*)?", re.S
)
_JSON_LINES = (".jsonl", ".ndjson")
_ARROW = (".arrow", ".arrows", ".feather", ".ipc")
_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def detect(source: Source, named: bool) -> str | None:
    """The format of a data file, or None. A file that the user `named` gets the doubt's benefit."""
    head, suffix = source.peek(0, 64), os.path.splitext(source.name)[1].lower()
    if head.startswith(MAGIC):
        return "recordio"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"ARROW1") or (head.startswith(b"\xff" * 4) and (named or suffix in _ARROW)):
        return "arrow"
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if suffix in _JSON_LINES or (named and (text[:2] in (b'{"', b"{ ") or head[:2] in _BOMS)):
        return "jsonl"
    return None


def make_reader(source: Source, format: str | None) -> Reader:
    if format == "jsonl":
        from lodtool.formats.jsonl import JsonLinesReader

        return JsonLinesReader(source)
    if format in ("parquet", "arrow"):
        extras.require("arrow", f"reading {source.name}")
        from lodtool.formats.arrow_in import open_table

        return open_table(source, format)
    # Whatever is unknown may be RecordIO with a damaged start. Its reader says what it finds.
    return RecordIOReader(source)


def expand(paths: Iterable[str]) -> list[str]:
    """Expand the patterns that the shell did not."""
    found = []
    for path in paths:
        if path == "-" or os.path.lexists(path) or not re.search(r"[*?[]", path):
            found.append(path)
            continue
        import glob

        if not (matches := sorted(glob.glob(path, recursive=True))):
            raise UsageError(f"{path}: no file matches this pattern")
        found += matches
    if not found:
        raise UsageError("no input was given")
    if found.count("-") > 1:
        raise UsageError("standard input can be named only once")
    return found


class Discovery:
    """Opens inputs, and has `stack` close them."""

    def __init__(
        self, stack: ExitStack, temp_dir: str | None, notify: Callable[[str], None]
    ) -> None:
        self.stack = stack
        self.temp_dir = temp_dir
        self.notify = notify

    def source(self, path: str) -> Source:
        source = open_source(path, self.temp_dir)
        self.stack.callback(source.close)
        return source

    def readers(self, paths: Iterable[str]) -> list[Reader]:
        # Nothing is read, least of all from a pipe, until every input is known to exist.
        inputs = [path if os.path.isdir(path) else self.source(path) for path in expand(paths)]
        readers = []
        for one in inputs:
            if isinstance(one, str):
                readers += self._folder(one)
            else:
                refuse_empty_pipe(one)
                readers.append(make_reader(one, detect(one, named=True)))
        return readers

    def _folder(self, folder: str) -> list[Reader]:
        with blaming(folder, "list it"):
            names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        paths = [os.path.join(folder, name) for name in names]
        sources = {p: self.source(p) for p in paths if os.path.isfile(p) or not os.path.exists(p)}
        formats = {path: detect(source, named=False) for path, source in sources.items()}
        kinds = {format: path for path, format in formats.items() if format}
        if len(kinds) > 1:
            found = " and ".join(f"{os.path.basename(p)} is {f}" for f, p in kinds.items())
            message = f"the folder holds data of several formats: {found}; name the files to read"
            raise DataError(message, location=Location(folder))
        suffixes = {_shard_suffix(path) for path, format in formats.items() if format}
        suffixes = (suffixes or {".recordio"}) - {""}
        data = [path for path in sources if formats[path] or _shard_suffix(path) in suffixes]
        if skipped := sorted(map(os.path.basename, set(paths).difference(data))):
            more = f" and {len(skipped) - 10:,} more" if len(skipped) > 10 else ""
            self.notify(f"{folder}: skipped what is not data: {', '.join(skipped[:10])}{more}")
        if not data:
            raise DataError("the folder holds no data files", "empty", Location(folder))
        _refuse_gaps(data)
        format = next(iter(kinds), None)
        return [make_reader(sources[path], format) for path in data]


def refuse_empty_pipe(source: Source) -> None:
    if source.size is None and not source.reach(1):
        message = "nothing arrived; the command before this one may have failed"
        raise DataError(message, "empty", Location(source.name))


def _shard_suffix(path: str) -> str:
    """What marks a file as one of the shards, even when its content is beyond recognition."""
    return os.path.splitext(path)[1] or ("-of-" if SHARD_NAME.fullmatch(path) else "")


def _refuse_gaps(paths: list[str]) -> None:
    sets = defaultdict(set)
    for match in filter(None, map(SHARD_NAME.fullmatch, paths)):
        sets[match["stem"], match["total"], match["suffix"] or ""].add(int(match["index"]))
    for (stem, total, suffix), present in sets.items():
        # Some writers number their shards from 1.
        first = int(int(total) in present and 0 not in present)
        missing = next((n for n in range(first, first + int(total)) if n not in present), None)
        if missing is not None:
            message = f"this shard is missing: the folder has {len(present):,} of {int(total):,}"
            raise DataError(message, location=Location(f"{stem}-{missing:05}-of-{total}{suffix}"))
