"""Reads JSON Lines: `scan`'s default and raw forms, and plain samples or nested records."""

import binascii
import codecs
import io
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from typing import Any, Literal

import numpy as np
import orjson

from lodtool.errors import DataError, Location, UsageError
from lodtool.formats import json_values
from lodtool.formats.batch import Batch, BlockBatch, RecordBatch, is_numbered
from lodtool.formats.json_text import UNFINISHED
from lodtool.formats.json_values import FieldSpec, Seen, describe
from lodtool.formats.reader import SMALL_SPAN, CountedReader, Span
from lodtool.limits import MAX_LINE_BYTES
from lodtool.model.column import Block, Column
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place, read_stored
from lodtool.storage.workers import Workers
from lodtool.wire import foreign
from lodtool.wire.records import Records

# Text is several times the size of the tensors that it holds.
_TEXT_BYTES = 2 * SMALL_SPAN
_STRING_OR_BARE = re.compile(rb'"(?:\\.|[^"\\])*+"?|(NaN|-?Infinity)')
_SPACE = b" \t\r\n" + codecs.BOM_UTF8


@dataclass(frozen=True)
class Form:
    """How lines become records."""

    kind: Literal["exact", "raw", "samples", "nested"] = "exact"
    specs: dict[str, FieldSpec] = field(default_factory=dict)
    """The fields, in order."""
    picked: bool = False
    """Whether other keys are dropped, and not an error."""
    batch_size: int = 1


def natural_order(name: str) -> tuple[list[str | tuple[int, str]], str]:
    parts = re.split(r"([0-9]+)", name)
    digits = [part.lstrip("0") for part in parts]
    return [(len(digits[i]), digits[i]) if i % 2 else part for i, part in enumerate(parts)], name


@dataclass
class Lines:
    """Whole lines of a file that make whole records."""

    source: Source
    start: int
    size: int
    first_line: int
    records: range
    form: Form

    def _text(self) -> bytes:
        return bytes(read_stored(self.source, self.start, self.start + self.size))

    def _lines(self, text: bytes) -> tuple[list[bytes], list[int]]:
        lines = [line.lstrip(_SPACE) for line in io.BytesIO(text).readlines()]
        return list(filter(None, lines)), list(
            compress(range(self.first_line, self.first_line + len(lines)), lines)
        )

    def _parse(self, lines: list[bytes], numbers: list[int]) -> list[Any]:
        rows: list[Any] = []
        try:
            with suppress(orjson.JSONDecodeError):
                rows.extend(map(orjson.loads, lines))
            rows.extend(orjson.loads(_quote_non_finite(line)) for line in lines[len(rows) :])
        except orjson.JSONDecodeError as error:
            where = Location(self.source.name, line=numbers[len(rows)])
            raise DataError(_not_json(lines[len(rows)], error), "json", where) from None
        return rows

    def first_row(self) -> Any:
        lines, numbers = self._lines(self._text())
        return self._parse(lines[:1], numbers)[0]

    def observe(self, names: list[str]) -> list[Seen]:
        rows = [row for row in self._parse(*self._lines(self._text())) if type(row) is dict]
        return [Seen.of([row[name] for row in rows if name in row]) for name in names]

    def read(self) -> Iterator[Batch]:
        lines, numbers = self._lines(text := self._text())
        if self.form.kind != "exact" and b"true" not in text and b"false" not in text:
            specs = {name: replace(spec, no_bools=True) for name, spec in self.form.specs.items()}
            self = replace(self, form=replace(self.form, specs=specs))
        step = self.form.batch_size
        place = Place(
            self.source.name, self.records.start, len(self.records), lines=numbers[::step]
        )
        rows = self._parse(lines, numbers)
        if self.form.kind == "raw":
            yield RecordBatch(place, Records.join(map(self._decode_raw, rows, numbers)))
            return
        blocks = self._convert(rows, numbers)
        if any(_may_hide_integers(block, self.form) for block in blocks):
            import json  # orjson reads an integer beyond 64 bits as a float, without a word.

            blocks = self._convert(list(map(json.loads, lines)), numbers)
        first = 0
        for block in blocks:
            block.index, first = block.index + first, first + len(block)
        yield BlockBatch(place, blocks)

    def _decode_raw(self, row: Any, number: int) -> bytes:
        try:
            return binascii.a2b_base64(row, strict_mode=True)
        except (TypeError, ValueError):
            message = f"expected a base64 string, as on the first line, but found {describe(row)}"
            raise DataError(message, "json", Location(self.source.name, line=number)) from None

    def _convert(self, rows: list[Any], numbers: list[int]) -> list[Block]:
        """Convert all rows at once, and on failure halve them until the reason has one line."""
        try:
            return [_to_block(rows, self.form)]
        except DataError as error:
            failure = error
        if len(rows) > 1:
            half = len(rows) // 2
            blocks = self._convert(rows[:half], numbers[:half])
            blocks += self._convert(rows[half:], numbers[half:])
            # Only in the exact form may each line have a schema of its own.
            if self.form.kind == "exact":
                return blocks
        failure.rule = failure.rule or "json"
        raise failure.at(path=self.source.name, line=numbers[0])


def _quote_non_finite(line: bytes) -> bytes:
    """Python's `json` saves NaN and Infinity bare, which JSON does not allow."""
    if b"NaN" not in line and b"Infinity" not in line:
        return line
    return _STRING_OR_BARE.sub(lambda found: b'"%s"' % found[1] if found[1] else found[0], line)


def _not_json(line: bytes, error: orjson.JSONDecodeError) -> str:
    if line.rstrip().endswith(UNFINISHED):
        return "the line is unfinished: the command that wrote it failed"
    if line.strip() in (b"[", b"{"):
        converter = "jq -c '.[]'" if line.startswith(b"[") else "jq -c ."
        return f"expected one JSON value a line, not one spread over many; `{converter}` makes that"
    hint = "; lines must end in LF or CRLF, not in CR alone" * (b"\r" in line.rstrip())
    return f"this is not JSON: {error.msg} at column {error.pos + 1}{hint}"


def _may_hide_integers(block: Block, form: Form) -> bool:
    if form.kind == "exact":
        return False
    floats = [
        c
        for n, c in block.columns.items()
        if c.dtype.kind == "float" and not form.specs[n].declared
    ]
    return any((np.abs(c.values[np.isfinite(c.values)]) >= 2**63).any() for c in floats)


def _to_block(rows: list[Any], form: Form) -> Block:
    if set(map(type, rows)) != {dict}:
        raise DataError(f"expected an object a line but found {describe(rows[0])}")
    names = list(form.specs)
    if form.kind == "exact" and not form.picked and is_numbered(names) and is_numbered(rows[0]):
        names = sorted(rows[0], key=natural_order)
    count = -(-len(rows) // form.batch_size)
    columns = {}
    for name in names:
        try:
            values = [row[name] for row in rows]
            if form.kind == "exact":
                columns[name] = json_values.exact_column(values)
            else:
                columns[name] = _to_column(values, form.specs[name], form)
        except KeyError:
            raise DataError("the key is missing", location=Location(field=name)) from None
        except DataError as error:
            raise error.at(field=name) from None
    if not form.picked and set(map(len, rows)) != {len(names)}:
        extra = min({key for row in rows for key in row}.difference(names))
        message = "the first line does not have this key; --fields picks the keys to keep"
        raise DataError(message, location=Location(field=extra))
    return Block(columns, np.arange(count))


def _to_column(values: list[Any], spec: FieldSpec, form: Form) -> Column:
    assert spec.dtype is not None and spec.levels is not None
    if spec.levels < 0:
        scalars = json_values.to_array(values, spec.dtype, spec.declared)
        return Column(spec.dtype, np.empty((len(values), 0), np.int64), [], scalars)
    if form.kind == "nested":
        values, sizes = json_values.unnest(values)
    else:
        sizes = np.diff([*range(0, len(values), form.batch_size), len(values)])
    return Column.from_tensor(json_values.to_tensor(values, spec), sizes, spec.dtype)


class JsonLinesReader(CountedReader):
    """Unless `hopeful` is set, every line is read once to infer the types before any is used."""

    format = "jsonl"

    def __init__(
        self, source: Source, declared: dict[str, FieldSpec] | None = None, nested: bool = False
    ) -> None:
        super().__init__(source)
        self._declared = declared or {}
        self._nested = nested
        self._form: Form | None = None
        self._inferred = False
        self.hopeful = False

    def restart(self) -> bool:
        """Forget the types that the first lines suggested. Returns whether there were any."""
        guessed = self.hopeful and self._inferred
        self._form, self._plan, self.hopeful = None, None, False
        return guessed

    def prepare(self, workers: Workers) -> None:
        if self._form is not None:
            return
        form = self._recognise()
        open_names = [n for n, spec in form.specs.items() if not spec.dtype or spec.levels is None]
        if form.kind in ("samples", "nested") and open_names:
            self._inferred, seen = True, [Seen()] * len(open_names)
            observe: Callable[[Lines], list[Seen]] = partial(Lines.observe, names=open_names)
            spans = self._cut(form)
            for _, later in workers.map(observe, [next(spans)] if self.hopeful else spans):
                seen = list(map(Seen.then, seen, later))
            for name, found in zip(open_names, seen, strict=True):
                form.specs[name] = form.specs[name].completed(found, form.kind == "nested")
        self._form = form

    def _recognise(self) -> Form:
        fields, declared, batch_size = self.keep, self._declared, self.batch_size
        head, where = self.source.peek(0, 256), Location(self.source.name)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            message = "the file is UTF-16, but JSON Lines is UTF-8; `iconv -f utf-16` converts it"
            raise DataError(message, "json", where)
        if name := foreign.name_file(head):
            raise DataError(name, "magic", where)
        first = next(self._cut(Form()), None)
        row = first.first_row() if first else {}
        form = Form("nested" if self._nested else "samples", {}, bool(fields), batch_size or 1)
        if isinstance(row, str):
            form = replace(form, kind="raw")
        elif isinstance(row, dict) and all(map(json_values.is_exact, row.values())):
            form = replace(form, kind="exact")
        if first and batch_size and form.kind != "samples":
            raise UsageError("--batch-size groups samples, but these lines are whole records")
        if (
            first
            and (declared or (fields and form.kind == "raw"))
            and form.kind in ("exact", "raw")
        ):
            raise UsageError("these lines are records as `scan` prints them, which fix their types")
        keys = list(row) if isinstance(row, dict) else list(declared)
        if not fields:
            fields = (
                list(declared) if set(keys) == set(declared) else sorted(keys, key=natural_order)
            )
        if first and (unknown := [name for name in declared if name not in fields]):
            raise UsageError(f"--field names {unknown[0]}, but the fields are {', '.join(fields)}")
        return replace(form, specs={name: declared.get(name, FieldSpec()) for name in fields})

    def holds_the_gil(self, parses: bool) -> bool:
        return True

    def all_spans(self, size: int) -> Iterator[Lines]:
        self.prepare(Workers(1))
        assert self._form is not None
        return self._cut(self._form)

    def release(self, span: Span) -> None:
        if isinstance(span, Lines) and not (self._inferred and self.hopeful):
            self.source.release(span.start)

    def _cut(self, form: Form) -> Iterator[Lines]:
        start, line, record, size = 0, 1, 0, _TEXT_BYTES
        while text := self.source.peek(start, size):
            lines, last = io.BytesIO(text).readlines(), len(text) < size
            if max(map(len, lines)) > MAX_LINE_BYTES:
                message = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
                where = Location(self.source.name, line=line + len(lines) - 1)
                raise DataError(message, "json", where)
            if not last:
                lines.pop()
            filled = [at for at, one in enumerate(lines) if one.lstrip(_SPACE)]
            if not last and (spare := len(filled) % form.batch_size):
                del lines[filled[-spare] :], filled[-spare:]
            if not lines:
                size = min(4 * size, size + MAX_LINE_BYTES // 4)
                continue
            size, count = sum(map(len, lines)), -(-len(filled) // form.batch_size)
            if count:
                yield Lines(self.source, start, size, line, range(record, record + count), form)
            start, line, record = start + size, line + len(lines), record + count
            size = max(_TEXT_BYTES, min(2 * size // max(count, 1), MAX_LINE_BYTES))
