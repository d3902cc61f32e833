"""How the files of a model start. Telling them apart needs neither NumPy nor protobuf."""

import re

_JSON_PROGRAM = re.compile(rb'\s*\{\s*"(base_code|program)"\s*:\s*\{\s*"(magic|regions)"')
# A ProgramDesc opens with its first block, and that with its index of 0.
_PROTOBUF_PROGRAM = re.compile(rb"\x0a[\x80-\xff]{0,4}[\x00-\x7f]\x08\x00")
_MESSAGE_TAGS = (b"\x10", b"\x18", b"\x20", b"\x22")


def is_program(head: bytes) -> bool:
    return bool(_JSON_PROGRAM.match(head) or _PROTOBUF_PROGRAM.match(head))


def is_message(head: bytes) -> bool:
    """A VariableMessage opens with its name, and then its type, dtype or dims."""
    if len(head) < 3 or head[0] != 0x0A or not 0 < head[1] < 0x80:
        return False
    name, tag = head[2 : 2 + head[1]], head[2 + head[1] : 3 + head[1]]
    return name.isascii() and name.decode().isprintable() and tag in _MESSAGE_TAGS


def is_safetensors(head: bytes) -> bool:
    """The length of a header that is far below 4 GiB, and its first key."""
    return any(head[:4]) and head[4:10] in (b'\0\0\0\0{"', b"\0\0\0\0{}")


def is_npz(head: bytes) -> bool:
    """A zip whose first member is a .npy file."""
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(b"PK\x03\x04") and name.endswith(b".npy")
