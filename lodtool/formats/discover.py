"""From what the user typed to one reader an input: globs, folders and telling formats apart."""

import codecs
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from lodtool import extras
from lodtool.errors import DataError, Location
from lodtool.formats.reader import Reader
from lodtool.formats.recordio import RecordIOReader
from lodtool.storage import paths
from lodtool.storage.sources import Source, open_source
from lodtool.wire import signatures
from lodtool.wire.chunks import MAGIC

SHARD_NAME = re.compile(
    r"(?P<stem>.*)-(?P<index>\d{5,})-of-(?P<total>\d{5,})(?P<suffix>\..*)?", re.S
)
_JSON_LINES = (".jsonl", ".ndjson")
_ARROW = (".arrow", ".arrows", ".feather", ".ipc")
_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


def detect(source: Source, named: bool) -> str | None:
    """The format of a data file, or None. A file that the user `named` gets the doubt's benefit."""
    head, name = source.peek(0, 256), paths.split(source.name)[1]
    suffix = os.path.splitext(name)[1].lower()
    if head.startswith(MAGIC):
        return "recordio"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(b"ARROW1") or (head.startswith(b"\xff" * 4) and (named or suffix in _ARROW)):
        return "arrow"
    if signatures.is_npz(head) or suffix == ".npz":
        return "npz"
    if signatures.is_safetensors(head) or suffix == ".safetensors":
        return "safetensors"
    if suffix == ".varmsg" or (named and suffix not in _JSON_LINES and signatures.is_message(head)):
        return "varmsg"
    if suffix == ".pdiparams" or name == "__params__":
        return "pdiparams"
    if head.startswith(bytes(4)):
        from lodtool.formats import params

        if params.starts_variable(source):
            return "pdiparams" if params.is_combined(source) else "variables"
    if named and signatures.is_program(head):
        message = "this is a model's program, which holds no data; name its weights or its folder"
        raise DataError(message, "magic", Location(source.name))
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if suffix in _JSON_LINES or (named and (text[:2] in (b'{"', b"{ ") or head[:2] in _BOMS)):
        return "jsonl"
    return None


class Discovery:
    """Opens inputs, and has `stack` close them."""

    def __init__(
        self, stack: ExitStack, temp_dir: str | None, notify: Callable[[str], None]
    ) -> None:
        self.stack = stack
        self.temp_dir = temp_dir
        self.notify = notify
        self._latest: Source | None = None

    def source(self, path: str) -> Source:
        source = open_source(path, self.temp_dir)
        self.stack.callback(source.close)
        if self._latest:
            self._latest.precede(source)
        self._latest = source
        return source

    def beside(self, path: str) -> Source | None:
        """A file that may lie beside an input, such as its program."""
        return self.source(path) if paths.exists(path) and paths.is_file(path) else None

    def readers(self, given: Iterable[str]) -> list[Reader]:
        # Nothing is read, least of all from a pipe, until every input is known to exist.
        inputs = [(p, None if paths.is_folder(p) else self.source(p)) for p in paths.expand(given)]
        readers = []
        for path, source in inputs:
            if source is None:
                readers += self._folder(path)
            else:
                refuse_empty_pipe(source)
                readers.append(self._reader(path, source, detect(source, named=True)))
        return readers

    def _reader(self, path: str, source: Source, format: str | None) -> Reader:
        if format == "jsonl":
            from lodtool.formats.jsonl_in import JsonLinesReader

            return JsonLinesReader(source)
        if format in ("parquet", "arrow"):
            extras.require("arrow", f"reading {source.name}")
            from lodtool.formats.arrow_in import open_table

            return open_table(source, format)
        if format in ("pdiparams", "variables"):
            from lodtool.formats.params import open_file

            return open_file(self.beside, path, source)
        if format == "varmsg":
            from lodtool.formats.varmsg import MessageReader

            return MessageReader(source)
        if format in ("npz", "safetensors"):
            from lodtool.formats.arrays_in import open_arrays

            if format == "npz":
                from lodtool.formats.npz import list_arrays
            else:
                extras.require("models", f"reading {source.name}")
                from lodtool.formats.safetensors import list_arrays

            return open_arrays(source, format, list_arrays)
        # Whatever is unknown may be RecordIO with a damaged start. Its reader says what it finds.
        return RecordIOReader(source)

    def _folder(self, folder: str) -> list[Reader]:
        where, names = Location(paths.redact(folder)), _visible(folder)
        sources = {n: self.source(p) for n in names if paths.is_file(p := paths.join(folder, n))}
        formats = {name: detect(source, named=False) for name, source in sources.items()}
        if set(formats.values()) <= {None, "variables"}:
            # A slash in a variable's name makes subfolders.
            for name in list(_nested(folder, [n for n in names if n not in sources], {folder})):
                sources[name] = self.source(paths.join(folder, name))
                is_variable = detect(sources[name], named=False) == "variables"
                formats[name] = "variables" if is_variable else None
        kinds = {format: name for name, format in formats.items() if format}
        if len(kinds) > 1:
            found = " and ".join(f"{name} is {format}" for format, name in kinds.items())
            message = f"the folder holds data of several formats: {found}; name the files to read"
            raise DataError(message, location=where)
        suffixes = {_shard_suffix(name) for name, format in formats.items() if format}
        suffixes = (suffixes or {".recordio"}) - {""}
        data = [
            name
            for name in sources
            if formats[name] or (_shard_suffix(name) in suffixes and (kinds or name in names))
        ]
        format = next(iter(kinds), None)
        readers: list[Reader] = []
        if format == "variables":
            from lodtool.formats.params import open_folder

            readers = [open_folder(self.beside, folder, {name: sources[name] for name in data})]
        elif data:
            _refuse_gaps([sources[name].name for name in data])
            readers = [self._reader(paths.join(folder, n), sources[n], format) for n in data]
        used = {paths.split(source.name)[1] for reader in readers for source in reader.sources}
        used |= {name.partition("/")[0] for name in data}
        if skipped := [name for name in names if name not in used]:
            more = f" and {len(skipped) - 10:,} more" if len(skipped) > 10 else ""
            self.notify(f"{where.path}: skipped what is not data: {', '.join(skipped[:10])}{more}")
        if not readers:
            raise DataError("the folder holds no data files", "empty", where)
        return readers


def _visible(folder: str) -> list[str]:
    return [name for name in paths.list_folder(folder) if not name.startswith(".")]


def _nested(folder: str, names: list[str], above: set[str]) -> Iterator[str]:
    """The files in those of the `names` that are subfolders, except in other models' folders."""
    for name in names:
        path = paths.join(folder, name)
        # A link may lead back up.
        if not paths.is_folder(path) or os.path.realpath(path) in map(os.path.realpath, above):
            continue
        if "__model__" not in (inner := _visible(path)):
            files = dict.fromkeys(one for one in inner if paths.is_file(paths.join(path, one)))
            deeper = _nested(path, [one for one in inner if one not in files], above | {path})
            yield from (f"{name}/{one}" for one in (*files, *deeper))


def refuse_empty_pipe(source: Source) -> None:
    if source.size is None and not source.reach(1):
        message = "nothing arrived; the command before this one may have failed"
        raise DataError(message, "empty", Location(source.name))


def _shard_suffix(path: str) -> str:
    """What marks a file as one of the shards, even when its content is beyond recognition."""
    return os.path.splitext(path)[1] or ("-of-" if SHARD_NAME.fullmatch(path) else "")


def _refuse_gaps(names: list[str]) -> None:
    sets = defaultdict(set)
    for match in filter(None, map(SHARD_NAME.fullmatch, names)):
        sets[match["stem"], match["total"], match["suffix"] or ""].add(int(match["index"]))
    for (stem, total, suffix), present in sets.items():
        # Some writers number their shards from 1.
        first = int(int(total) in present and 0 not in present)
        missing = next((n for n in range(first, first + int(total)) if n not in present), None)
        if missing is not None:
            message = f"this shard is missing: the folder has {len(present):,} of {int(total):,}"
            raise DataError(message, location=Location(f"{stem}-{missing:05}-of-{total}{suffix}"))
