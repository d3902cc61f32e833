"""The baseline: check and inflate a Fluid file's chunks on every core, and parse nothing.

No reader can do less. `python benchmarks/floor.py FILE`
"""

import mmap
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

from cramjam import snappy as codec
from isal.isal_zlib import crc32


def chunk_groups(data):
    at, group, since = 0, [], 0
    while at < len(data):
        checksum, snappy, size = struct.unpack_from("<3I", data, at + 8)
        group.append((data[at + 20 : at + 20 + size], checksum, snappy))
        at += 20 + size
        if at - since >= 1 << 16 or at == len(data):
            yield group
            group, since = [], at


def read(group):
    block = bytearray(1 << 15)
    for payload, checksum, snappy in group:
        assert crc32(payload) == checksum
        at = 7 if snappy else len(payload)
        while at < len(payload):
            start = at + 7
            packed, at = payload[at], start + (payload[at + 1] << 8 | payload[at + 2])
            if packed:
                codec.decompress_raw_into(payload[start:at], block)
            else:
                block[: at - start] = payload[start:at]


if __name__ == "__main__":
    with open(sys.argv[1], "rb") as file, ThreadPoolExecutor(os.cpu_count()) as pool:
        whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        list(pool.map(read, list(chunk_groups(whole))))
