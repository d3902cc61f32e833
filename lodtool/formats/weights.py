"""What the sinks of models share: all the variables, under the chosen keys, still unread."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from lodtool.errors import DataError, Location, UsageError, plural
from lodtool.formats.inputs import Inputs
from lodtool.formats.reader import Done
from lodtool.formats.variables import ModelReader, Slot, Stretch, one_record
from lodtool.model.column import Block, Column
from lodtool.model.dtypes import INT64

# What an array's name, dtype and shape do not say about it. docs/models.md lists the keys.
Note = dict[str, Any]


@dataclass
class Weight:
    """One variable on its way out."""

    name: str
    """Its name in the program."""
    column: Column
    where: Location
    structured: str | None = None
    vocabulary: bool = False

    def refusal(self, message: str) -> DataError:
        return DataError(message, location=self.where)


def tell_notes(inputs: Inputs) -> None:
    """Pass on what the readers have to say about their names."""
    for reader in inputs.readers:
        if isinstance(reader, ModelReader) and reader.is_read and not inputs.fields.names:
            for remark in [*reader.model.notes, *(w.message for w in reader.model.warnings)]:
                inputs.notify(f"{reader.source.name}: {remark}")


def gather(inputs: Inputs, results: Iterable[Done[list[Block]]]) -> list[Weight]:
    """The variables of all inputs, which may be the shards of one model."""
    readers = {r.source.name: r for r in inputs.readers if isinstance(r, ModelReader)}
    weights: dict[str, Weight] = {}
    for done in results:
        path = done.place.path
        slots = inputs.fields.apply(readers[path].model.slots) if path in readers else {}
        for block in done.value:
            for name, column in block.columns.items():
                weight = Weight(name, column, Location(path, field=name))
                if slot := slots.get(name):
                    weight = _described(weight, slot, renamed=bool(inputs.fields.names))
                if len(block) > 1 or weight.name in weights:
                    raise weight.refusal(
                        "a model has each variable once, but this one comes again; "
                        "name one input, or pick one record with --records"
                    )
                weights[weight.name] = weight
    if not weights:
        raise DataError("there are no variables to write", "empty")
    tell_notes(inputs)
    return list(weights.values())


def _described(weight: Weight, slot: Slot, renamed: bool) -> Weight:
    if slot.kind == "vocabulary" and weight.column.dtype != slot.dtype:
        raise weight.refusal("--cast would break this vocabulary; leave it out with --fields")
    name = weight.name if renamed else slot.variable or weight.name
    return replace(
        weight, name=name, structured=slot.structured, vocabulary=slot.kind == "vocabulary"
    )


def keyed(inputs: Inputs, weights: list[Weight], keys: str) -> list[tuple[str, Weight]]:
    """Each weight with its key: its variable's name, or its key in a state_dict."""
    if keys == "variables":
        return [(weight.name, weight) for weight in weights]
    if keys != "structured":
        raise UsageError(f"--keys is variables or structured, not {keys!r}")
    unknown = [weight.name for weight in weights if weight.structured is None]
    if len(unknown) == len(weights):
        raise DataError(
            "the state_dict keys are unknown, since only a .pdiparams.info file beside a .pdmodel "
            "has them; `--keys variables` uses the variables' names",
            location=Location(weights[0].where.path),
        )
    if unknown:
        count = plural(len(unknown), "variable")
        inputs.notify(f"no state_dict key for {count}, such as {unknown[0]}: the name is kept")
    return [(weight.structured or weight.name, weight) for weight in weights]


@dataclass
class Flat:
    """A plain array under its key, as a column of one record with no LoD."""

    key: str
    column: Column
    note: Note
    where: Location


def used_values(weight: Weight) -> Column:
    """A SelectedRows' values without the unused capacity, still unread."""
    column = weight.column
    try:
        Block({weight.name: column}, column.bounds[:1]).require_valid()
    except DataError as error:
        raise DataError(error.message, error.rule, weight.where) from None
    _, used = column.ids_and_values()
    if isinstance(column.source, Stretch):
        used.source = column.source.part(0, int(used.bounds[-1]))
    return used


def flatten(weights: list[tuple[str, Weight]]) -> list[Flat]:
    """The plain arrays that hold these weights."""
    flats: dict[str, Flat] = {}
    for key, weight in weights:
        for flat in _parts(key, weight):
            if other := flats.get(flat.key):
                raise weight.refusal(f"its key {flat.key} is also that of {other.where.field}")
            flats[flat.key] = flat
    return list(flats.values())


def _parts(key: str, weight: Weight) -> Iterator[Flat]:
    column, where = weight.column, weight.where
    note: Note = {"variable": weight.name}
    if weight.structured is not None:
        note["structured"] = weight.structured
    if weight.vocabulary:
        note["vocabulary"] = True
    if column.sparse:
        rows, height = column.sparse
        yield Flat(f"{key}.rows", one_record(INT64, rows.shape, rows), {}, where)
        yield Flat(f"{key}.values", used_values(weight), note | {"height": height}, where)
        return
    if column.levels:
        note["levels"] = len(column.levels)
    yield Flat(key, replace(column, levels=[]), note, where)
    for number, offsets in enumerate(column.lod(0)):
        yield Flat(f"{key}.offsets.{number}", one_record(INT64, offsets.shape, offsets), {}, where)
