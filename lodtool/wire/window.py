"""A reusable buffer for inflated bytes. Fresh memory costs more to touch than Snappy to inflate."""

import mmap
import sys
import threading
from contextlib import suppress

# Free bytes that always follow the contents, so that a parser may read a wide word at any position.
SLACK = 64


def _allocate(size: int) -> memoryview:
    """Memory that costs nothing until it is touched, and then little."""
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if size >= 4 << 20 and sys.platform == "linux":
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Window:
    """`data[:fill]` is the contents. `data` is replaced when the window grows."""

    def __init__(self) -> None:
        self.data = memoryview(bytearray(SLACK))
        self.fill = 0

    def reserve(self, size: int) -> None:
        """Make room for `size` more bytes."""
        if (needed := self.fill + size + SLACK) > len(self.data):
            grown = _allocate(max(needed, len(self.data) * 3 // 2))
            grown[: self.fill] = self.data[: self.fill]
            self.data = grown

    def append(self, data: bytes | memoryview) -> None:
        self.reserve(len(data))
        self.data[self.fill : self.fill + len(data)] = data
        self.fill += len(data)

    def discard(self, size: int) -> None:
        """Drop the first `size` bytes."""
        if size:
            self.data[: self.fill - size] = self.data[size : self.fill]
            self.fill -= size


_windows = threading.local()


def thread_window(purpose: str) -> Window:
    """This thread's window for `purpose`, emptied. One that a huge record has grown is let go."""
    window: Window | None = getattr(_windows, purpose, None)
    if window is None or len(window.data) > 64 << 20:
        window = Window()
        setattr(_windows, purpose, window)
    window.fill = 0
    return window
