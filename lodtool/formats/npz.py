"""Reads and writes NumPy's .npz: a zip of .npy files. An array's note is its member's comment."""

import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tokenize import TokenError
from typing import IO, Any, cast

import numpy as np
import orjson
from numpy.lib import format as npy

from lodtool.errors import DataError, Location
from lodtool.formats.arrays import Incoming, Listing, noted_dtype, parse_note
from lodtool.formats.arrays_out import ArraysSink, Outgoing, plain, refusal
from lodtool.formats.outlet import Outlet
from lodtool.formats.variables import Load, Stretch, refuse_foreign
from lodtool.model import dtypes
from lodtool.model.arrays import Array
from lodtool.model.dtypes import DType
from lodtool.storage.outputs import Output
from lodtool.storage.sources import Source

# Of a member's local header, only the lengths of its name and its extra field are needed.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENCRYPTED = 0x1
_MAX_DEFLATE_RATIO = 1032
_MAX_TEXT_BYTES = 0xFFFF


@contextmanager
def _reading(source: Source, key: str | None = None) -> Iterator[None]:
    faults = zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError
    try:
        yield
    except (*faults, OSError, ValueError, TypeError, LookupError, SyntaxError, TokenError) as error:
        rule = "checksum" if "CRC" in str(error) else "tensor"
        message = f"the .npz is damaged or cut short: {error or 'the data ends early'}"
        raise DataError(message, rule, Location(source.name, field=key)) from None


@dataclass
class _Member:
    """One .npy file of the archive."""

    source: Source
    info: zipfile.ZipInfo
    start: int

    @property
    def size(self) -> int:
        """As a span. Its bytes count towards the progress where they are used."""
        return 0

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        # Going through ZipFile would parse the whole directory again for each array.
        with self.source.file() as file, _reading(self.source, self.key):
            file.seek(self.start)
            yield cast(IO[bytes], zipfile.ZipExtFile(file, "r", self.info))

    @property
    def key(self) -> str:
        return self.info.filename.removesuffix(".npy")

    def read(self) -> list[object]:
        """As a span: verify the checksum."""
        with self.open() as file:
            while file.read(1 << 20):
                pass
        return []

    def load(self, dtype: DType) -> Array:
        with self.open() as file:
            array: Array = npy.read_array(file, allow_pickle=False)
        return (
            array.astype(array.dtype.newbyteorder("="), "C", copy=False).ravel().view(dtype.numpy)
        )


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    first = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)


def _describe(source: Source, info: zipfile.ZipInfo) -> Incoming:
    if info.header_offset < 0:
        raise ValueError(f"{info.filename} starts before the file does")
    lengths = _LOCAL_HEADER.unpack(source.peek(info.header_offset, _LOCAL_HEADER.size))
    member = _Member(source, info, info.header_offset + _LOCAL_HEADER.size + sum(lengths))
    stored, end = info.compress_type == zipfile.ZIP_STORED, member.start + info.compress_size
    if info.flag_bits & _ENCRYPTED or not (stored or info.compress_type == zipfile.ZIP_DEFLATED):
        message = "the array is encrypted, or compressed in a way that NumPy does not write"
        raise DataError(message, "compression", Location(field=member.key))
    most = info.compress_size * (1 if stored else _MAX_DEFLATE_RATIO)
    if source.reach(end) < end or info.file_size > most:
        raise ValueError(f"{member.key} states more bytes than it has")
    with member.open() as file:
        (shape, fortran, found), skip = _header(file), file.tell()
    note = parse_note(info.comment)
    # NumPy saves ml_dtypes' types as bare bytes, and only bfloat16 has two.
    name = "bfloat16" if found == np.dtype("V2") else found.name
    dtype = dtypes.BY_NAME.get(name, f"NumPy's {found}")
    dtype = dtype if found.hasobject else noted_dtype(note, dtype, found.itemsize)
    if isinstance(dtype, str):
        return Incoming(member.key, dtype, shape, np.empty(0).copy)
    if min(shape, default=0) < 0 or skip + math.prod(shape) * found.itemsize != info.file_size:
        raise ValueError(f"the size of {member.key} does not match its shape {list(shape)}")
    values: Load = partial(member.load, dtype)
    if stored and found.isnative and not fortran:
        values = Stretch(source, member.start + skip, dtype, math.prod(shape))
    return Incoming(member.key, dtype, shape, values, note, member)


def list_arrays(source: Source) -> Listing:
    refuse_foreign(source)
    with _reading(source), source.file() as file, zipfile.ZipFile(file) as archive:
        members = [info for info in archive.infolist() if not info.is_dir()]
        if other := next((i.filename for i in members if not i.filename.endswith(".npy")), None):
            raise DataError(f"this is a zip archive but no .npz: it holds {other}", "magic")
        arrays = {array.key: array for array in (_describe(source, info) for info in members)}
        if len(arrays) < len(members):
            raise ValueError("two arrays have one name")
    return arrays


class NpzSink(ArraysSink):
    def write_arrays(self, arrays: list[Outgoing], out: Output) -> None:
        members = [_member(array) for array in arrays]
        file = Outlet(out)
        with zipfile.ZipFile(cast(IO[bytes], file), "w") as archive:
            try:
                for array, (info, header) in zip(arrays, members, strict=True):
                    with archive.open(info, "w") as member:
                        member.write(header)
                        for piece in array.pieces():
                            member.write(piece)
            except BaseException:
                # Closing writes the directory, which would make a piped part look whole.
                file.out = None
                raise


def _member(array: Outgoing) -> tuple[zipfile.ZipInfo, bytes]:
    builtin = array.dtype.numpy.isbuiltin == 1
    stored = array.dtype.numpy if builtin else np.dtype(f"V{array.dtype.itemsize}")
    header = io.BytesIO()
    described = {"descr": stored.str, "fortran_order": False, "shape": array.shape}
    npy.write_array_header_1_0(header, described)
    # The date is ZipInfo's default, so that the same arrays give the same bytes.
    info = zipfile.ZipInfo(f"{array.key}.npy")
    info.file_size = header.tell() + array.nbytes
    note = array.noting_dtype(plain(array.dtype) if builtin else None)
    info.comment = orjson.dumps(note) if note else b""
    if "\0" in array.key or ".." in array.key.replace("\\", "/").split("/"):
        raise refusal(array, "unpacking a zip member of this name is not safe; see --names")
    if max(len(info.comment), len(info.filename.encode())) > _MAX_TEXT_BYTES:
        raise refusal(array, "the name is too long for a zip member; see --names")
    return info, header.getvalue()
