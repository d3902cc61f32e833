"""Reads Paddle's parameter files: combined ones, one variable a file, and folders of those."""

import os
from contextlib import AbstractContextManager, suppress

from lodtool import limits
from lodtool.errors import DataError, UsageError, plural
from lodtool.formats import programs
from lodtool.formats.batch import numbered
from lodtool.formats.programs import Open, Program
from lodtool.formats.variables import Model, ModelReader, Slot, Stretch, refuse_foreign
from lodtool.model.dtypes import INT64
from lodtool.storage import paths
from lodtool.storage.sources import Handle, Source
from lodtool.wire import variables
from lodtool.wire.programs import Declared
from lodtool.wire.variables import Kind, VariableLayout


class _Bytes:
    """A source that can be sliced like bytes, and reads little more than is asked for."""

    def __init__(self, source: Source, handle: Handle) -> None:
        self._source, self._handle = source, handle
        self._start, self._held = 0, memoryview(b"")

    def __getitem__(self, part: slice) -> memoryview:
        if part.start < self._start or part.stop > self._start + len(self._held):
            stop = self._source.reach(max(part.stop, part.start + self._source.skip_bytes))
            self._start = min(part.start, stop)
            self._held = self._handle.read(self._start, stop - self._start)
        return self._held[part.start - self._start : part.stop - self._start]


def starts_variable(source: Source) -> bool:
    with source.open() as handle:
        return variables.starts_variable(_Bytes(source, handle))


def is_combined(source: Source) -> bool:
    name = paths.split(source.name)[1]
    if name.endswith((".pdiparams", ".pdparams", ".params")) or name in ("__params__", "params"):
        return True
    with source.open() as handle:
        return variables.starts_combined(_Bytes(source, handle), source.measure())


def _slot(source: Source, layout: VariableLayout) -> Slot:
    levels, (dtype, dims, nbytes), start = layout.tensor
    slot = Slot(dtype, dims, Stretch(source, start, dtype, nbytes // dtype.itemsize), layout.kind)
    slot.levels = [Stretch(source, at, INT64, size // 8) for at, size in levels]
    if layout.kind == "selected_rows":
        (at, slot.ids), slot.height = layout.rows, layout.height
        slot.rows = Stretch(source, at, INT64, slot.ids)
    return slot


def _read_alone(source: Source, declared: Kind | None) -> Slot:
    with source.open() as handle:
        try:
            data, stop = _Bytes(source, handle), source.measure()
            return _slot(source, variables.parse_alone(data, stop, declared))
        except DataError as error:
            refuse_foreign(source)
            raise error.at(path=source.name) from None


class CombinedReader(ModelReader):
    """Tensors back to back. Only a program knows their names."""

    format = "pdiparams"

    def __init__(self, source: Source, candidates: list[Program]) -> None:
        super().__init__(source)
        self._programs = candidates

    @property
    def sources(self) -> list[Source]:
        return [self.source, *(one for program in self._programs for one in program.sources)]

    def _parse(self) -> Model:
        refuse_foreign(self.source)
        if not self._programs:
            why = "no program (STEM.pdmodel, STEM.json, __model__ or model) lies beside the file"
            return self._unnamed(self._walk([]), why)
        for program in self._programs[:-1]:
            with suppress(DataError):
                return self._named(program)
        return self._named(self._programs[-1])

    def _unnamed(self, slots: list[Slot], why: str) -> Model:
        return Model(numbered(slots), [f"the fields are numbered, since {why}"])

    def _named(self, program: Program) -> Model:
        slots = self._walk(programs.combined_order(program))
        if (names := programs.name_slots(program, slots)) is None:
            why = f"{program.name} does not say which of its parameters are saved"
            return self._unnamed(slots, why)
        named = dict(zip(names, slots, strict=True))
        return Model(named, warnings=program.add_keys(named))

    def _walk(self, declared: list[Declared]) -> list[Slot]:
        source, at, stop = self.source, 0, self.size
        slots: list[Slot] = []
        with source.open() as handle:
            data = _Bytes(source, handle)
            while at < stop:
                expected = declared[len(slots)] if len(slots) < len(declared) else None
                try:
                    if len(slots) == limits.MAX_FIELDS:
                        limit = f"{limits.MAX_FIELDS:,}"
                        raise DataError(f"the file has more than {limit} tensors", "tensor")
                    kind = expected.kind if expected else None
                    layout = variables.parse_in_combined(data, at, stop, kind)
                except DataError as error:
                    name = expected.name if expected else f"f{len(slots)}"
                    raise error.at(offset=at, field=name) from None
                slots.append(_slot(source, layout))
                at = layout.tensor.stop
        return slots


class VariablesReader(ModelReader):
    """One variable a file: a single file, or a folder that must hold all that its program saves."""

    format = "variables"

    def __init__(
        self, files: dict[str, Source], program: Program | None, folder: str | None = None
    ) -> None:
        super().__init__(next(iter(files.values())) if folder is None else _Folder(folder))
        self._files, self._program, self._whole = files, program, folder is not None

    @property
    def sources(self) -> list[Source]:
        return [*self._files.values(), *(self._program.sources if self._program else ())]

    @property
    def size(self) -> int:
        return sum(source.measure() for source in self._files.values())

    def _parse(self) -> Model:
        declared = self._program.declared() if self._program else {}
        model = Model({})
        for name, source in self._files.items():
            kind = declared[name].kind if name in declared else None
            try:
                model.slots[name] = _read_alone(source, kind)
            except DataError as error:
                raise error.at(field=name) from None
        if self._program:
            self._hold_against(self._program, model)
        return model

    def _hold_against(self, program: Program, model: Model) -> None:
        declared = program.declared()
        for name, one in declared.items():
            slot = model.slots.get(name)
            if not programs.fits(one, slot) if slot else self._whole:
                found = programs.mismatch(one, slot, "its file")
                raise program.disagreement(len(declared), len(model.slots), found, name)
        if self._whole and (extra := [name for name in model.slots if name not in declared]):
            count = plural(len(extra), "variable file")
            model.notes.append(f"{program.name} does not list {count}, such as {extra[0]}")


class _Folder(Source):
    """Stands for a folder in messages. It has no bytes of its own."""

    size = 0

    def __init__(self, name: str) -> None:
        self.name = name

    def open(self) -> AbstractContextManager[Handle]:
        raise UsageError(f"{self.name} is a folder of variables, and this needs a file")


def open_file(open: Open, path: str, source: Source) -> ModelReader:
    """The reader of one parameter file, with the program that lies beside it."""
    combined = is_combined(source)
    if source.is_stream:
        return CombinedReader(source, []) if combined else VariablesReader({"f0": source}, None)
    folder, name = paths.split(path)
    if combined and (candidates := programs.of_stem(open, path)):
        return CombinedReader(source, candidates)
    program = programs.in_folder(open, folder)
    if combined:
        return CombinedReader(source, [program] if program else [])
    return VariablesReader({_text(name): source}, program)


def open_folder(open: Open, folder: str, files: dict[str, Source]) -> ModelReader:
    """The reader of a folder's variable files, which are given by their paths inside it."""
    named = {_text(name): files[name] for name in sorted(files)}
    return VariablesReader(named, programs.in_folder(open, folder), paths.redact(folder))


def _text(name: str) -> str:
    """A file's name as a program's would be decoded, even if it is not UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
