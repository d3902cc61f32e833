"""An output as the file object that a library's writer wants."""

import io
from typing import Any

from lodtool.storage.outputs import Output


class Outlet(io.RawIOBase):
    """Set `out` to None after a failure: a footer would make the part look whole."""

    def __init__(self, out: Output) -> None:
        self.out: Output | None = out

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        view = memoryview(data).cast("B")
        if self.out:
            self.out.write(view)
        return len(view)
