"""Finds the program beside a parameter file, and holds it against the tensors."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from lodtool.errors import DataError, Finding, Location, plural
from lodtool.formats.variables import Slot
from lodtool.storage import paths
from lodtool.storage.sources import Source
from lodtool.wire import programs
from lodtool.wire.programs import Declared
from lodtool.wire.signatures import is_program

# Gives the file at a path, if there is one.
Open = Callable[[str], Source | None]
_SUFFIXES = (".pdmodel", ".json")
_KINDS = {"selected_rows": "a SelectedRows of ", "vocabulary": "a vocabulary", "tensor": ""}
# What Paddle appends to the name of a parameter that it does not save.
_UNSAVED = "__non_persistable"


def _read(source: Source) -> bytes:
    return source.peek(0, source.measure())


@dataclass
class Program:
    """One program, or with a `.meta` file those of all a model's methods."""

    files: list[Source]
    info: Source | None = None
    _declared: dict[str, Declared] | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        return " and ".join(paths.split(file.name)[1] for file in self.files)

    @property
    def sources(self) -> list[Source]:
        return [*self.files, *([self.info] if self.info else [])]

    def declared(self) -> dict[str, Declared]:
        """The saved variables, each once, in the order of a combined file."""
        if self._declared is None:
            found: dict[str, Declared] = {}
            for file in self.files:
                is_json = file.name.endswith(".json")
                try:
                    parse = programs.parse_json if is_json else programs.parse_protobuf
                    for one in parse(_read(file)):
                        found.setdefault(one.name, one)
                except DataError as error:
                    raise error.at(path=file.name) from None
            self._declared = dict(sorted(found.items()))
        return self._declared

    def add_keys(self, slots: dict[str, Slot]) -> list[Finding]:
        """Give the slots their state_dict keys. The weights are sound without them."""
        try:
            keys = programs.parse_info(_read(self.info)) if self.info else {}
        except DataError as error:
            assert self.info
            message = f"{paths.split(self.info.name)[1]} is ignored, as it is {error.message}"
            return [Finding("program", message, severity="warning")]
        for name, slot in slots.items():
            slot.structured = keys.get(name)
        return []

    def disagreement(self, saves: int, holds: int, mismatch: str, name: str | None) -> DataError:
        counts = f"{self.name} saves {plural(saves, 'variable')} and this holds {holds:,}"
        message = f"the program does not fit: {counts}; the first mismatch is that {mismatch}"
        return DataError(message, "program", Location(field=name))


def _open_file(open: Open, path: str, doubtful: bool) -> Source | None:
    """A file whose name is `doubtful` must also look like a program."""
    source = open(path)
    return None if source and doubtful and not is_program(source.peek(0, 256)) else source


def in_folder(open: Open, folder: str) -> Program | None:
    """The program that Fluid saves under a fixed name."""
    found = (_open_file(open, paths.join(folder, n), n == "model") for n in ("__model__", "model"))
    return next((Program([source]) for source in found if source), None)


def of_stem(open: Open, path: str) -> list[Program]:
    """The programs that share a parameter file's stem, the likelier first.

    A model that was saved twice, by two versions of Paddle, has one of each form.
    """
    folder, name = paths.split(path)
    stem = os.path.splitext(name)[0]
    stems = [stem]
    if open(paths.join(folder, f"{stem}.meta")):
        method = re.compile(rf"{re.escape(stem)}\.\w+")
        listed = map(os.path.splitext, paths.list_folder(folder or os.curdir))
        stems += sorted({one for one, _ in listed if method.fullmatch(one)})
    found = []
    for suffix in _SUFFIXES:
        candidates = (paths.join(folder, one + suffix) for one in stems)
        files = [f for one in candidates if (f := _open_file(open, one, suffix == ".json"))]
        if files:
            info = open(paths.join(folder, f"{name}.info")) if suffix == ".pdmodel" else None
            found.append(Program(files, info))
    return found if found and found[0].info else found[::-1]


def fits(declared: Declared, slot: Slot) -> bool:
    if declared.kind != slot.kind or declared.dtype not in (None, slot.dtype):
        return False
    if declared.dims is None:
        return True
    # A program gives a SelectedRows the height of the whole table.
    pairs = list(zip_longest(declared.dims, slot.dims))[slot.kind == "selected_rows" :]
    return all(have is not None and want in (have, -1) for want, have in pairs)


def _describe(one: Declared | Slot) -> str:
    if one.kind == "vocabulary" or one.dims is None:
        return _KINDS[one.kind].removesuffix(" of ") or "a tensor"
    return f"{_KINDS[one.kind]}{one.dtype.name if one.dtype else 'a tensor'} {list(one.dims)}"


def mismatch(declared: Declared | None, slot: Slot | None, what: str) -> str:
    """Say how a stored variable, which `what` names, differs from its declaration."""
    if declared is None:
        assert slot
        return f"{what}, {_describe(slot)}, has no variable in the program"
    found = _describe(slot) if slot else "missing"
    return f"the program has {declared.name} as {_describe(declared)} but {what} is {found}"


def combined_order(program: Program) -> list[Declared]:
    return [one for one in program.declared().values() if one.kind != "selected_rows"]


def name_slots(program: Program, slots: list[Slot]) -> list[str] | None:
    """The name of each tensor of a combined file, or None if they fit in more ways than one."""
    declared = combined_order(program)
    likely = [one for one in declared if one.certain or not one.name.endswith(_UNSAVED)]
    for candidates in (likely, declared):
        if ways := _alignments(candidates, slots):
            return ways[0] if len(ways) == 1 else None
    pairs = enumerate(zip_longest(likely, slots))
    number, (one, slot) = next((n, pair) for n, pair in pairs if None in pair or not fits(*pair))
    found = mismatch(one, slot, f"tensor {number}")
    raise program.disagreement(len(likely), len(slots), found, one and one.name)


def _alignments(declared: list[Declared], slots: list[Slot]) -> list[list[str]]:
    """Up to two ways to pair the slots with the declarations, leaving out only uncertain ones."""
    spare = len(declared) - len(slots)
    # For each number of declarations left out so far, which ones they may be.
    ways: dict[int, list[tuple[int, ...]]] = {0: [()]}
    for at, one in enumerate(declared):
        before, ways = ways, {}
        for skipped, choices in before.items():
            if at - skipped < len(slots) and fits(one, slots[at - skipped]):
                _keep(ways, skipped, choices)
            if not one.certain and skipped < spare:
                _keep(ways, skipped + 1, ((*choice, at) for choice in choices))
    return [
        [one.name for at, one in enumerate(declared) if at not in choice]
        for choice in ways.get(spare, ())
    ]


def _keep(
    ways: dict[int, list[tuple[int, ...]]], skipped: int, more: Iterable[tuple[int, ...]]
) -> None:
    ways[skipped] = [*ways.get(skipped, ()), *more][:2]
