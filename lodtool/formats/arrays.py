"""The named plain arrays of an .npz or safetensors file, as its headers list them."""

import math
from dataclasses import dataclass, field
from typing import Any, TypeVar

import orjson

from lodtool.errors import DataError, Location
from lodtool.formats.reader import Span
from lodtool.formats.variables import Load
from lodtool.formats.weights import Note
from lodtool.model import dtypes
from lodtool.model.dtypes import INT64, DType
from lodtool.wire.tensors import make_desc

T = TypeVar("T")


@dataclass
class Incoming:
    """An array as its header describes it."""

    key: str
    dtype: DType | str
    """Or the name of a type that no tensor has, which matters only if the array is wanted."""
    shape: tuple[int, ...]
    values: Load
    note: Note = field(default_factory=dict)
    check: Span | None = None
    """Verifies the array's checksum, where reading it does not."""

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self.dtype, str) else math.prod(self.shape) * self.dtype.itemsize

    def fault(self, message: str) -> DataError:
        return DataError(message, "tensor", Location(field=self.key))

    def tensor_dtype(self) -> DType:
        if isinstance(self.dtype, str):
            way_out = "--fields picks the arrays to keep"
            raise self.fault(f"a tensor cannot hold {self.dtype}; {way_out}")
        try:
            return make_desc(self.dtype, self.shape).dtype
        except DataError as error:
            raise error.at(field=self.key) from None

    def require_offsets(self, rank: int = 1) -> None:
        if self.dtype != INT64 or len(self.shape) != rank:
            raise self.fault(f"the array must be int64 with {rank} dim{'s' * (rank > 1)}")


def parse_note(text: Any) -> Note:
    """Other tools may keep anything in the same place."""
    try:
        note = orjson.loads(text)
    except ValueError:
        return {}
    return note if isinstance(note, dict) else {}


def noted_dtype(note: Note, stored: T, itemsize: int) -> DType | T:
    """The dtype that a note gives an array, for which its format had no name."""
    noted = dtypes.BY_NAME.get(str(note.get("dtype")))
    return noted if noted and noted.itemsize == itemsize else stored


Listing = dict[str, Incoming]


def needed_offsets(arrays: Listing, key: str, rank: int = 1) -> Incoming:
    if key not in arrays:
        raise DataError(f"the array {key} is missing", "tensor")
    arrays[key].require_offsets(rank)
    return arrays[key]


def checksum_spans(arrays: Listing) -> list[Span]:
    return [array.check for array in arrays.values() if array.check]
