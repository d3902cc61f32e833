"""Reads named plain arrays, from .npz or safetensors, as a model or as a dataset."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from lodtool import limits
from lodtool.errors import DataError
from lodtool.formats.arrays import Incoming, Listing, checksum_spans, needed_offsets
from lodtool.formats.arrays_dataset import ArraysDataset
from lodtool.formats.reader import EVERYTHING, Reader, Span
from lodtool.formats.variables import Model, ModelReader, Slot
from lodtool.storage.sources import Source
from lodtool.wire import variables

_DATASET_KEY = re.compile(r"(.+)\.(values|records|starts|dims|offsets\.\d+)", re.S)


def open_arrays(source: Source, format: str, list_arrays: Callable[[Source], Listing]) -> Reader:
    try:
        arrays = list_arrays(source)
    except DataError as error:
        return _ArraysModel(source, format, error)
    matches = [_DATASET_KEY.fullmatch(key) for key in arrays]
    names = dict.fromkeys(match[1] for match in matches if match)
    paired = all(f"{name}.values" in arrays and f"{name}.records" in arrays for name in names)
    if names and all(matches) and paired and not any("variable" in a.note for a in arrays.values()):
        return ArraysDataset(source, format, arrays, list(names))
    return _ArraysModel(source, format, arrays)


class _ArraysModel(ModelReader):
    def __init__(self, source: Source, format: str, arrays: Listing | DataError) -> None:
        super().__init__(source)
        self.format, self._arrays = format, arrays

    def _parse(self) -> Model:
        if isinstance(arrays := self._arrays, DataError):
            raise arrays
        groups = {key: _group(array) for key, array in arrays.items()}
        taken = {part for _, parts in groups.values() for part in parts}
        slots = {}
        for key, (name, parts) in groups.items():
            # An array that is no tensor does no harm to a command that does not want it.
            unwanted = self.keep and name not in self.keep and isinstance(arrays[key].dtype, str)
            if key not in taken and not unwanted:
                slots[name] = _slot(arrays[key], [needed_offsets(arrays, part) for part in parts])
        return Model(slots)

    def spans(self, size: int, wanted: range = EVERYTHING) -> Iterator[Span]:
        yield from super().spans(size, wanted)
        if 0 in wanted and not isinstance(self._arrays, DataError):
            yield from checksum_spans(self._arrays)


def _integer(array: Incoming, key: str, allowed: range) -> int:
    value = array.note.get(key, 0)
    if type(value) is not int or value not in allowed:
        raise array.fault(f"its note gives {key} as {value!r}")
    return value


def _group(array: Incoming) -> tuple[str, list[str]]:
    """The name of the variable that an array holds, and the keys of its ids or offsets."""
    if "height" in array.note:
        name = array.key.removesuffix(".values")
        return name, [f"{name}.rows"]
    levels = _integer(array, "levels", range(limits.MAX_LEVELS + 1))
    return array.key, [f"{array.key}.offsets.{number}" for number in range(levels)]


def _slot(array: Incoming, parts: list[Incoming]) -> Slot:
    slot = Slot(array.tensor_dtype(), array.shape, array.values)
    names = (array.note.get(key) for key in ("variable", "structured"))
    slot.variable, slot.structured = (name if isinstance(name, str) else None for name in names)
    if "height" in array.note:
        height = _integer(array, "height", range(-(1 << 63), 1 << 63))
        (rows,) = parts
        return replace(
            slot, kind="selected_rows", rows=rows.values, ids=rows.shape[0], height=height
        )
    if array.note.get("vocabulary"):
        data = array.values().tobytes()
        variables.parse_alone(data, len(data), "vocabulary")
        if (slot.dtype.name, len(slot.dims)) != ("uint8", 1):
            raise array.fault("a vocabulary must be a flat array of uint8")
        slot.kind = "vocabulary"
    return replace(slot, levels=[part.values for part in parts])
