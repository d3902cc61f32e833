"""The streams of a parameter file: LoDTensor, SelectedRows and vocabulary.

The parsers touch only headers, so `data` may be a view that reads a file on demand.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from lodtool.errors import DataError, plural
from lodtool.model import dtypes
from lodtool.model.arrays import Ints
from lodtool.model.ranges import as_bytes
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.wire import tensors
from lodtool.wire.tensors import Buffer, Sliceable, TensorLayout, need
from lodtool.wire.values import encode_tensor, load_tensor

Kind = Literal["tensor", "selected_rows", "vocabulary"]
ROWS_HEADER = struct.Struct("<IQ")  # Version, number of ids.
HEIGHT = struct.Struct("<q")
COUNT = struct.Struct("<Q")  # Of a vocabulary's tokens, or of a token's bytes.
TOKEN_ID = struct.Struct("<i")


class VariableLayout(NamedTuple):
    """Where a variable's parts lie. A vocabulary counts as a tensor of its own bytes."""

    kind: Kind
    tensor: TensorLayout
    rows: tuple[int, int] = (0, 0)
    """The start and the number of a SelectedRows' ids."""
    height: int = 0


Parser = Callable[[Sliceable, int, int], VariableLayout]


def parse_dense(data: Sliceable, at: int, stop: int) -> VariableLayout:
    return VariableLayout("tensor", tensors.parse_tensor(data, at, stop))


def parse_sparse(data: Sliceable, at: int, stop: int) -> VariableLayout:
    start = need(ROWS_HEADER.size, at, stop, "the SelectedRows' header")
    version, count = ROWS_HEADER.unpack(data[at:start])
    if version:
        raise DataError(f"the SelectedRows' version is {version}, not 0", "tensor")
    at = need(8 * count, start, stop, f"a list of {plural(count, 'id')}")
    end = need(HEIGHT.size, at, stop, "the height")
    (height,) = HEIGHT.unpack(data[at:end])
    values = TensorLayout([], *tensors.parse_data_header(data, end, stop))
    return VariableLayout("selected_rows", values, (start, count), height)


def vocabulary_entries(data: Sliceable, at: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where each token's bytes start and stop. Its id follows them."""
    start = need(COUNT.size, at, stop, "the vocabulary's size")
    (count,) = COUNT.unpack(data[at:start])
    need(count * (COUNT.size + TOKEN_ID.size), start, stop, f"a vocabulary of {count:,} tokens")
    for _ in range(count):
        at = need(COUNT.size, start, stop, "a token's length")
        start = need(COUNT.unpack(data[start:at])[0] + TOKEN_ID.size, at, stop, "a token")
        yield at, start - TOKEN_ID.size


def parse_vocabulary(data: Sliceable, at: int, stop: int) -> VariableLayout:
    ends = (end + TOKEN_ID.size for _, end in vocabulary_entries(data, at, stop))
    size = max(ends, default=at + COUNT.size) - at
    desc = tensors.make_desc(dtypes.BY_NAME["uint8"], [size])
    return VariableLayout("vocabulary", TensorLayout([], desc, at))


def decode_vocabulary(data: bytes) -> dict[str, int]:
    return {
        data[start:end].decode(errors="surrogateescape"): TOKEN_ID.unpack_from(data, end)[0]
        for start, end in vocabulary_entries(data, 0, len(data))
    }


def parse_alone(data: Sliceable, stop: int, declared: Kind | None = None) -> VariableLayout:
    """A file of one variable. The right reading is the one that ends at the file's end."""
    if declared == "vocabulary":
        parsers = [parse_vocabulary]
    else:
        parsers = [parse_dense, parse_sparse][:: 1 if declared == "tensor" else -1]
    for parse in parsers:
        with suppress(DataError):
            if (layout := parse(data, 0, stop)).tensor.stop == stop:
                return layout
    # Blame the reading that its headers speak for.
    parse = next((one for one in parsers if _opens(one, data)), parsers[0 if declared else -1])
    left = plural(stop - parse(data, 0, stop).tensor.stop, "byte")
    raise DataError(f"the file has {left} left after its variable", "tensor")


def parse_in_combined(data: Sliceable, at: int, stop: int, declared: Kind | None) -> VariableLayout:
    """The next variable of a combined file. A tensor opens with a 0, a vocabulary with its size."""
    if declared == "vocabulary" and not _opens(parse_dense, data, at):
        return parse_vocabulary(data, at, stop)
    if declared is None and any(data[at : at + 4]):
        with suppress(DataError):
            return parse_vocabulary(data, at, stop)
    return parse_dense(data, at, stop)


def _opens(parse: Parser, data: Sliceable, at: int = 0) -> bool:
    """Whether the headers are sound, however much of the values is there."""
    try:
        parse(data, at, 1 << 62)
    except (DataError, struct.error):
        return False
    return True


def starts_variable(data: Sliceable) -> bool:
    return _opens(parse_dense, data) or _opens(parse_sparse, data)


def starts_combined(data: Sliceable, stop: int) -> bool:
    """Whether a whole LoDTensor is followed by the start of another."""
    try:
        return _opens(parse_dense, data, parse_dense(data, 0, stop).tensor.stop)
    except DataError:
        return False


def encode_rows_header(rows: Ints, height: int) -> list[Buffer]:
    """What comes before a SelectedRows' Tensor."""
    return [ROWS_HEADER.pack(0, len(rows)), as_bytes(rows).data, HEIGHT.pack(height)]


def encode_variable(variable: Variable) -> bytes:
    """The content of a variable file."""
    if not isinstance(variable, SelectedRows):
        return b"".join(encode_tensor(variable))
    values = variable.values
    header = tensors.encode_data_header(dtypes.from_numpy(values.dtype), values.shape)
    ids = encode_rows_header(variable.rows, variable.height)
    return b"".join([*ids, header, as_bytes(values).data])


def decode_variable(data: Buffer) -> Variable:
    """The inverse of `encode_variable`."""
    layout = parse_alone(data, len(data))
    tensor = load_tensor(data, layout.tensor)
    if layout.kind == "tensor":
        return tensor
    start, count = layout.rows
    rows = np.frombuffer(data, np.int64, count, start).copy()
    return SelectedRows.wrap(rows, layout.height, tensor.data)
