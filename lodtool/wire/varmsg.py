"""VariableMessage: one variable as Fluid's trainers and parameter servers exchange it."""

import struct
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import numpy as np

from lodtool import limits
from lodtool.errors import DataError, UsageError, plural
from lodtool.model import dtypes
from lodtool.model.arrays import Array
from lodtool.model.ranges import as_bytes, on_host
from lodtool.model.selected_rows import SelectedRows, Variable
from lodtool.model.tensor import LoDTensor
from lodtool.wire.protos import message_class
from lodtool.wire.tensors import Buffer, make_desc, need

_MESSAGES = (
    (
        "VariableMessage",
        "1 varname string, 2 type int32, 3 data_type int32, 4 dims int64*, 5 lod_level int64,"
        "6 lod LodData*, 7 slr_height int64, 8 serialized bytes, 9 rows bytes,"
        "10 out_varname string, 11 profile int64, 12 trainer_id int64, 13 table_name string",
    ),
    ("LodData", "1 lod_data int64*"),
)
_DENSE, _SPARSE, _NCCL_ID = range(3)
_ELEMENTS, _ROWS = 8, 9
_PART_HEADER = struct.Struct("<iq")  # Field number, length.
_MAX_MESSAGE_BYTES = (1 << 31) - 1


class Routing(TypedDict, total=False):
    """The fields that say where a message goes, and not what it holds."""

    out_varname: str
    profile: int
    trainer_id: int
    table_name: str


class Message(NamedTuple):
    name: str
    variable: Variable


def _new_message(**fields: Any) -> Any:
    return message_class(_MESSAGES, "proto3", "a VariableMessage")(**fields)


@overload
def to_message(
    name: str, variable: Variable | Array, attach: Literal[False] = ..., **routing: Unpack[Routing]
) -> bytes: ...
@overload
def to_message(
    name: str, variable: Variable | Array, attach: Literal[True], **routing: Unpack[Routing]
) -> tuple[bytes, bytes]: ...
def to_message(
    name: str, variable: Variable | Array, attach: bool = False, **routing: Unpack[Routing]
) -> bytes | tuple[bytes, bytes]:
    """Encode a variable as one message (gRPC), or with `attach` as message and attachment (brpc).

    The LoD is carried as it is, valid or not.
    """
    if not name:
        raise UsageError("a VariableMessage needs a name")
    try:
        message = _new_message(varname=name, **routing)
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot build the VariableMessage: {error}") from None
    if not isinstance(variable, LoDTensor | SelectedRows):
        variable = LoDTensor(on_host(variable))
    parts = {}
    if isinstance(variable, SelectedRows):
        variable.require_valid()
        values, parts[_ROWS] = variable.values, as_bytes(variable.rows).data
        message.type, message.slr_height = _SPARSE, variable.height
    else:
        values, message.lod_level = variable.data, len(variable.lod)
        for level in variable.lod:
            message.lod.add(lod_data=level.tolist())
    desc = make_desc(dtypes.from_numpy(values.dtype), values.shape)
    message.data_type = desc.dtype.id
    message.dims.extend(desc.dims)
    parts = {_ELEMENTS: as_bytes(values).data, **parts}
    if attach:
        pieces = [p for n, part in parts.items() for p in (_PART_HEADER.pack(n, len(part)), part)]
        return message.SerializeToString(), b"".join(pieces)
    # A tag and a length take at most 6 bytes.
    if message.ByteSize() + sum(len(part) + 6 for part in parts.values()) > _MAX_MESSAGE_BYTES:
        raise DataError("a protobuf message holds under 2 GiB; an attachment has no such limit")
    message.serialized, message.rows = bytes(parts[_ELEMENTS]), bytes(parts.get(_ROWS, b""))
    encoded: bytes = message.SerializeToString()
    return encoded


def _fault(message: str) -> DataError:
    return DataError(message, "tensor")


def _parse(data: Buffer) -> Any:
    message = _new_message()
    from google.protobuf.message import DecodeError

    try:
        message.ParseFromString(data)
    except DecodeError:
        raise _fault("this is not a VariableMessage, or it is cut short or damaged") from None
    return message


def _attached(attachment: Buffer) -> dict[int, Buffer]:
    data, at = memoryview(attachment), 0
    parts: dict[int, Buffer] = {}
    while at < len(data):
        start = need(_PART_HEADER.size, at, len(data), "the header of an attached field")
        number, size = _PART_HEADER.unpack_from(data, at)
        if number not in (_ELEMENTS, _ROWS) or number in parts or size < 0:
            found = f"field {number} of {size:,} bytes at byte {at}"
            raise _fault(f"an attachment holds fields 8 and 9, once each, but this has {found}")
        at = need(size, start, len(data), f"the attached field {number}")
        parts[number] = data[start:at]
    return parts


def from_message(message: Buffer, attachment: Buffer | None = None) -> Message:
    """Decode either form into the name and the variable, whose arrays are writable copies."""
    fields = _parse(message)
    parts = {_ELEMENTS: fields.serialized, _ROWS: fields.rows} | _attached(attachment or b"")
    if not fields.varname:
        raise _fault("the VariableMessage has no varname")
    if fields.type not in (_DENSE, _SPARSE):
        held = "an NCCL id" if fields.type == _NCCL_ID else f"the unknown type {fields.type}"
        raise _fault(f"the message holds {held}, not a LoDTensor or SelectedRows")
    if fields.data_type not in dtypes.BY_ID:
        raise _fault(f"{fields.data_type} is not the id of a tensor dtype")
    dtype, dims, nbytes = make_desc(dtypes.BY_ID[fields.data_type], fields.dims)
    if (size := len(parts[_ELEMENTS])) != nbytes:
        hint = "; its attachment may be missing" * (not size and not attachment)
        wanted = f"{dtype.name} {list(dims)} needs {plural(nbytes, 'byte')}"
        raise _fault(f"{wanted} but the message has {size:,}{hint}")
    values = np.frombuffer(parts[_ELEMENTS], dtype.numpy).reshape(dims).copy()
    if fields.type == _SPARSE:
        if len(parts[_ROWS]) % 8:
            raise _fault(f"the ids have {len(parts[_ROWS]):,} bytes, which is not a multiple of 8")
        rows = np.frombuffer(parts[_ROWS], np.int64).copy()
        return Message(fields.varname, SelectedRows.wrap(rows, fields.slr_height, values))
    if fields.lod_level != len(fields.lod):
        found = plural(len(fields.lod), "level")
        raise _fault(f"lod_level is {fields.lod_level} but the LoD has {found}")
    if fields.lod_level > limits.MAX_LEVELS:
        raise _fault(
            f"the LoD has {fields.lod_level:,} levels, over the limit of {limits.MAX_LEVELS}"
        )
    levels = [np.array(level.lod_data, np.int64) for level in fields.lod]
    return Message(fields.varname, LoDTensor.wrap(values, levels))


def routing_of(message: Buffer) -> Routing:
    """The fields of a message that `from_message` leaves aside."""
    fields = _parse(message)
    return Routing(
        out_varname=fields.out_varname,
        profile=fields.profile,
        trainer_id=fields.trainer_id,
        table_name=fields.table_name,
    )
