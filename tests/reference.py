"""A slow Fluid RecordIO codec for tests, which shares no code with lodtool."""

import struct
import zlib
from pathlib import Path

import cramjam
import fastcrc
import numpy as np

DTYPE_IDS = {"bool": 0, "int16": 1, "int32": 2, "int64": 3, "float16": 4, "float32": 5}
DTYPE_IDS |= {"float64": 6, "uint8": 20, "int8": 21, "bfloat16": 22, "complex64": 23}
DTYPE_IDS |= {"complex128": 24, "float8_e4m3fn": 32, "float8_e5m2": 33}
DTYPE_IDS |= {"uint16": 36, "uint32": 37, "uint64": 38}


def u32(*numbers):
    return struct.pack(f"<{len(numbers)}I", *numbers)


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def tensor(data, lod=(), desc=None):
    """A LoDTensor's stream. The LoD may be invalid."""
    data = np.asarray(data)
    if desc is None:
        desc = bytes([8, DTYPE_IDS[data.dtype.name]])
        desc += b"".join(b"\x10" + varint(dim) for dim in data.shape)
    stream = struct.pack("<IQ", 0, len(lod))
    for level in lod:
        stream += struct.pack(f"<Q{len(level)}q", 8 * len(level), *level)
    return stream + u32(0, len(desc)) + desc + data.tobytes()


def record(*tensors):
    """From streams, or from anything with `data` and `lod`."""
    streams = [t if isinstance(t, bytes) else tensor(t.data, t.lod) for t in tensors]
    return u32(len(streams)) + b"".join(streams)


def _block_checksum(data):
    crc = fastcrc.crc32.iscsi(data)
    return (crc // 2**15 + crc % 2**15 * 2**17 + 0xA282EAD8) % 2**32


def snappy_stream(payload, block=32768):
    stream = [b"snappy\0"]
    for start in range(0, len(payload), block):
        plain = payload[start : start + block]
        body = bytes(cramjam.snappy.compress_raw(plain))
        packed = len(body) < len(plain) - len(plain) // 8
        body = body if packed else plain
        stream.append(struct.pack(">BHI", packed, len(body), _block_checksum(plain)) + body)
    return b"".join(stream)


def framed(records):
    return b"".join(u32(len(one)) + one for one in records)


def sealed(stored, count, snappy=True):
    return u32(0x01020304, count, zlib.crc32(stored), snappy, len(stored)) + stored


def chunk(records, snappy=True, block=32768):
    payload = framed(records)
    return sealed(snappy_stream(payload, block) if snappy else payload, len(records), snappy)


def write(path, records, snappy=True, per_chunk=1000, block=32768):
    groups = (records[at : at + per_chunk] for at in range(0, len(records), per_chunk))
    Path(path).write_bytes(b"".join(chunk(group, snappy, block) for group in groups))
    return Path(path)


def _inflate(stored):
    assert stored[:7] == b"snappy\0"
    at, plain = 7, []
    while at < len(stored):
        packed, size, checksum = struct.unpack_from(">BHI", stored, at)
        assert packed < 2 and 0 < size <= 32768
        body = stored[at + 7 : at + 7 + size]
        plain.append(bytes(cramjam.snappy.decompress_raw(body)) if packed else body)
        assert plain[-1] and _block_checksum(plain[-1]) == checksum
        at += 7 + size
    return b"".join(plain)


def read(path):
    """The records of a file, asserting that it keeps to what Fluid's own reader accepts."""
    data, at, records, codecs = Path(path).read_bytes(), 0, [], set()
    while at < len(data):
        magic, count, checksum, codec, size = struct.unpack_from("<5I", data, at)
        stored = data[at + 20 : at + 20 + size]
        codecs.add(codec)
        assert magic == 0x01020304 and count and codecs in ({0}, {1})
        assert len(stored) == size and zlib.crc32(stored) == checksum
        payload, inside = _inflate(stored) if codec else stored, 0
        for _ in range(count):
            start = inside + 4
            inside = start + int.from_bytes(payload[inside:start], "little")
            records.append(payload[start:inside])
        assert inside == len(payload)
        at += 20 + size
    return records
