"""What a saved program says about its variables: names, dtypes and shapes, and state_dict keys."""

import io
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

from lodtool.errors import DataError
from lodtool.model import dtypes
from lodtool.model.dtypes import DType
from lodtool.wire import foreign
from lodtool.wire.protos import message_class
from lodtool.wire.variables import Kind

_MESSAGES = (
    ("ProgramDesc", "1 blocks BlockDesc*"),
    ("BlockDesc", "3 vars VarDesc*"),
    ("VarDesc", "1 name bytes, 2 type VarType, 3 persistable bool"),
    ("VarType", "1 type int32, 2 selected_rows TensorDesc, 3 lod_tensor LoDTensorDesc"),
    ("LoDTensorDesc", "1 tensor TensorDesc"),
    ("TensorDesc", "1 data_type int32, 2 dims int64*"),
)
_KINDS: dict[int, Kind] = {7: "tensor", 8: "selected_rows", 27: "vocabulary"}
_JSON_DTYPES = {
    **{f"0.t_f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"0.t_i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"0.t_c{bits}": f"complex{bits}" for bits in (64, 128)},
    "0.t_bf16": "bfloat16",
    "0.t_ui8": "uint8",
    "0.t_bool": "bool",
}


class Declared(NamedTuple):
    """A variable that the program saves. What the program does not say is None."""

    name: str
    kind: Kind = "tensor"
    dtype: DType | None = None
    dims: tuple[int, ...] | None = None
    """A dim of -1 stands for any size."""
    certain: bool = True
    """False where only the saved tensors can tell whether it is one of them."""


def _unreadable(data: bytes, form: str) -> DataError:
    message = foreign.name_file(data[:256]) or f"this is not a {form} program, or it is damaged"
    return DataError(message, "program")


def parse_protobuf(data: bytes) -> list[Declared]:
    """The persistable variables of all blocks. A name may come more than once."""
    program = message_class(_MESSAGES, "proto2", "reading a protobuf program")()
    from google.protobuf.message import DecodeError

    try:
        program.ParseFromString(data)
    except DecodeError:
        raise _unreadable(data, "protobuf") from None
    if not program.blocks:
        raise _unreadable(data, "protobuf")
    found = []
    for variable in (variable for block in program.blocks for variable in block.vars):
        if variable.persistable and (kind := _KINDS.get(variable.type.type)):
            declared = Declared(variable.name.decode(errors="backslashreplace"), kind)
            types = variable.type
            desc = types.lod_tensor.tensor if kind == "tensor" else types.selected_rows
            if desc.HasField("data_type"):
                dtype = dtypes.BY_ID.get(desc.data_type)
                declared = declared._replace(dtype=dtype, dims=tuple(desc.dims))
            found.append(declared)
    return found


def parse_json(data: bytes) -> list[Declared]:
    """The saved variables of the top block. A name may come more than once."""
    import orjson

    try:
        return list(_json_variables(orjson.loads(data)["program"]["regions"][0]["blocks"][0]))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _unreadable(data, "JSON") from None


def _json_variables(block: Any) -> Iterator[Declared]:
    for op in block["ops"]:
        if op["#"] == "p" and op.get("OA", [1])[0]:
            yield _json_variable(op["A"][3], op["O"]["TT"])._replace(certain="OA" in op)
        elif op["#"] == "1.data":
            named = {entry["N"]: entry["AT"] for entry in (*op["A"], *op.get("OA", ()))}
            if "persistable" in named and named["persistable"]["D"][0]["D"]:
                yield _json_variable(named["name"]["D"], op["O"][0]["TT"])


def _json_variable(name: Any, tensor_type: Any) -> Declared:
    if not isinstance(name, str):
        raise TypeError(name)
    if tensor_type["#"] != "0.t_dtensor":
        return Declared(name)
    element, dims = tensor_type["D"][:2]
    dtype = dtypes.BY_NAME.get(_JSON_DTYPES.get(element["#"], ""))
    return Declared(name, "tensor", dtype, tuple(map(int, dims)))


class _PlainUnpickler(pickle._Unpickler):
    """The one written in Python: the C one allocates whatever a stated memo index asks for."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and lodtool runs no code")


def parse_info(data: bytes) -> dict[str, str]:
    """The state_dict key of each variable that a `.info` file gives one."""
    try:
        info = _PlainUnpickler(io.BytesIO(data), encoding="utf-8").load()
        keys = {name: entry.get("structured_name") for name, entry in info.items()}
    except Exception as error:  # A damaged pickle may raise anything.
        reason = error if isinstance(error, pickle.UnpicklingError) else "it is damaged"
        raise DataError(f"not a pickle of plain dicts: {reason}", "program") from None
    return {name: key for name, key in keys.items() if isinstance(key, str)}
