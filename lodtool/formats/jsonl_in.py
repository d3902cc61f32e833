"""Reads JSON Lines: `scan`'s default and raw forms, and plain samples or nested records."""

import codecs
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lodtool.errors import DataError, Location, UsageError
from lodtool.formats.json_columns import is_exact
from lodtool.formats.json_lines import Form, Lines, find_lines, natural_order
from lodtool.formats.json_values import FieldSpec, Seen
from lodtool.formats.reader import SMALL_SPAN, CountedReader, Span
from lodtool.limits import MAX_LINE_BYTES
from lodtool.storage.sources import Source
from lodtool.storage.workers import Workers
from lodtool.wire import foreign

# Text is several times the size of the tensors that it holds.
_TEXT_BYTES = 2 * SMALL_SPAN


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
        elif isinstance(row, dict) and all(map(is_exact, row.values())):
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
            offsets, filled = find_lines(text)
            lines, last = len(offsets) - 1, len(text) < size
            if np.diff(offsets).max() > MAX_LINE_BYTES:
                message = f"the line is longer than the limit of {MAX_LINE_BYTES:,} bytes"
                raise DataError(message, "json", Location(self.source.name, line=line + lines - 1))
            if not last:
                # The last line may go on, and so may the last record.
                whole = int(np.searchsorted(filled, lines - 1))
                whole -= whole % form.batch_size
                lines, filled = int(np.append(filled, lines - 1)[whole]), filled[:whole]
            if not lines:
                size = min(4 * size, size + MAX_LINE_BYTES // 4)
                continue
            size, count = int(offsets[lines]), -(-len(filled) // form.batch_size)
            if count:
                yield Lines(self.source, start, size, line, range(record, record + count), form)
            start, line, record = start + size, line + lines, record + count
            size = max(_TEXT_BYTES, min(2 * size // max(count, 1), MAX_LINE_BYTES))
