"""Sizes as people write them."""

import re

from lodtool.errors import UsageError

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.I)


def parse_size(size: int | str) -> int:
    """Bytes from text such as `256MB` (10^6) or `1GiB` (2^30)."""
    if isinstance(size, int):
        return size
    match = _SIZE.fullmatch(size.strip())
    if not match:
        raise UsageError(f"{size!r} is not a size such as 500kB, 256MB or 1GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return round(float(match[1]) * int((1024 if match[3] else 1000) ** power))
