"""Turns a stretch of JSON Lines into records, and says which line is wrong."""

import binascii
import codecs
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from operator import itemgetter
from typing import Any, Literal

import numpy as np
import orjson

from lodtool.errors import DataError, Location
from lodtool.formats.batch import Batch, BlockBatch, RecordBatch, is_numbered
from lodtool.formats.json_columns import ExactField, PlainField
from lodtool.formats.json_text import UNFINISHED
from lodtool.formats.json_values import FieldSpec, Seen, describe
from lodtool.model.arrays import Ints
from lodtool.model.column import Block
from lodtool.model.ranges import windows
from lodtool.storage.sources import Source
from lodtool.storage.spans import Place, read_stored
from lodtool.wire.records import Records

# Parsed, this much text still fits a core's cache.
_GROUP_BYTES = 1 << 16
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

    def _lines(self, text: bytes) -> tuple[list[bytes], Sequence[int]]:
        """The lines that are not blank, and their numbers."""
        lines = [line.lstrip(_SPACE) for line in io.BytesIO(text).readlines()]
        numbers = range(self.first_line, self.first_line + len(lines))
        if all(lines):
            return lines, numbers
        return list(filter(None, lines)), list(compress(numbers, lines))

    def _parse(self, lines: list[bytes], numbers: Sequence[int]) -> list[Any]:
        rows: list[Any] = []
        try:
            with suppress(orjson.JSONDecodeError):
                rows.extend(map(orjson.loads, lines))
            rows.extend(orjson.loads(_quote_non_finite(line)) for line in lines[len(rows) :])
        except orjson.JSONDecodeError as error:
            where = Location(self.source.name, line=numbers[len(rows)])
            raise DataError(_not_json(lines[len(rows)], error), "json", where) from None
        return rows

    def _groups(self, lines: list[bytes], numbers: Sequence[int]) -> Iterator[list[Any]]:
        """The parsed lines, few enough at a time to stay in the cache."""
        fitting = _GROUP_BYTES * len(lines) // sum(map(len, lines))
        # Each field has a fixed cost for a group.
        step = max(fitting, min(len(self.form.specs) // 2, 32), 1)
        for at in range(0, len(lines), step):
            yield self._parse(lines[at : at + step], numbers[at : at + step])

    def first_row(self) -> Any:
        lines, numbers = self._lines(self._text())
        return self._parse(lines[:1], numbers)[0]

    def observe(self, names: list[str]) -> list[Seen]:
        seen = [Seen()] * len(names)
        for group in self._groups(*self._lines(self._text())):
            rows = [row for row in group if type(row) is dict]
            later = (Seen.of([row[name] for row in rows if name in row]) for name in names)
            seen = list(map(Seen.then, seen, later))
        return seen

    def read(self) -> Iterator[Batch]:
        lines, numbers = self._lines(text := self._text())
        firsts = numbers[:: self.form.batch_size]
        place = Place(self.source.name, self.records.start, len(self.records), lines=firsts)
        if self.form.kind == "raw":
            rows = self._parse(lines, numbers)
            yield RecordBatch(place, Records.join(map(self._decode_raw, rows, numbers)))
            return
        no_bools = self.form.kind != "exact" and not _has_bools(text)
        blocks, first = self._convert(lines, numbers, no_bools), 0
        for block in blocks:
            block.index, first = block.index + first, first + len(block)
        yield BlockBatch(place, blocks)

    def _decode_raw(self, row: Any, number: int) -> bytes:
        try:
            return binascii.a2b_base64(row, strict_mode=True)
        except (TypeError, ValueError):
            message = f"expected a base64 string, as on the first line, but found {describe(row)}"
            raise DataError(message, "json", Location(self.source.name, line=number)) from None

    def _convert(self, lines: list[bytes], numbers: Sequence[int], no_bools: bool) -> list[Block]:
        """Convert all lines at once, and on failure halve them until the reason has one line."""
        try:
            block = _to_block(self._groups(lines, numbers), self.form, no_bools)
            if _may_hide_integers(block, self.form):
                import json  # orjson reads an integer beyond 64 bits as a float, without a word.

                block = _to_block(iter([list(map(json.loads, lines))]), self.form, no_bools)
            return [block]
        except DataError as error:
            if error.location.line:
                raise
            failure = error
        if len(lines) > 1:
            half = len(lines) // 2
            blocks = self._convert(lines[:half], numbers[:half], no_bools)
            blocks += self._convert(lines[half:], numbers[half:], no_bools)
            # Only in the exact form may each line have a schema of its own.
            if self.form.kind == "exact":
                return blocks
        failure.rule = failure.rule or "json"
        raise failure.at(path=self.source.name, line=numbers[0])


def _has_bools(text: bytes) -> bool:
    """Whether `true` or `false` may be in the text. Searching `bytes` takes ten times as long."""
    data = np.frombuffer(text.ljust(4), np.uint8)
    words = windows(data, 4)[np.flatnonzero(data[3:] == ord("e"))].view("S4")
    return bool(np.count_nonzero((words == b"true") | (words == b"alse")))


def find_lines(text: bytes) -> tuple[Ints, Ints]:
    """The offsets of the lines, and which ones are not blank."""
    data = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(data[:-1] == ord("\n")) + 1
    offsets = np.concatenate([[0], ends, [len(text)]])
    filled = ~np.isin(data[offsets[:-1]], list(_SPACE))
    for line in np.flatnonzero(~filled).tolist():
        filled[line] = bool(text[offsets[line] : offsets[line + 1]].lstrip(_SPACE))
    return offsets, np.flatnonzero(filled)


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
    for name, column in () if form.kind == "exact" else block.columns.items():
        if column.dtype.kind == "float" and not form.specs[name].declared:
            values = column.values
            if np.isfinite(values[(values >= 2**63) | (values <= -(2**63))]).any():
                return True
    return False


def _fields(form: Form, first: Any, no_bools: bool) -> dict[str, ExactField | PlainField]:
    if form.kind != "exact":
        options = form.kind == "nested", form.batch_size, no_bools
        return {name: PlainField(spec, *options) for name, spec in form.specs.items()}
    names = list(form.specs)
    if not form.picked and is_numbered(names) and is_numbered(first):
        names = sorted(first, key=natural_order)
    return {name: ExactField() for name in names}


def _to_block(groups: Iterator[list[Any]], form: Form, no_bools: bool) -> Block:
    fields, count, name = None, 0, None
    try:
        for rows in groups:
            count += len(rows)
            if set(map(type, rows)) != {dict}:
                raise DataError(f"expected an object a line but found {describe(rows[0])}")
            fields = _fields(form, rows[0], no_bools) if fields is None else fields
            for name, one in fields.items():
                one.add(list(map(itemgetter(name), rows)))
            if not form.picked and sum(map(len, rows)) != len(fields) * len(rows):
                name = min({key for row in rows for key in row}.difference(fields))
                raise DataError(
                    "the first line does not have this key; --fields picks the keys to keep"
                )
            name = None
        columns = {}
        for name, one in (fields or {}).items():
            columns[name] = one.column()
    except KeyError:
        raise DataError("the key is missing", location=Location(field=name)) from None
    except DataError as error:
        raise error.at(field=name) from None
    return Block(columns, np.arange(-(-count // form.batch_size)))
