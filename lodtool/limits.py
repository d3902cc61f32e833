"""The largest input that lodtool accepts. docs/formats.md states these for users."""

MAX_RANK = 9
MAX_LEVELS = 64
MAX_FIELDS = 65_536
MAX_DESC_BYTES = 1 << 16
# A dim of 0 makes any other dims free to store, but not free to iterate over.
MAX_EMPTY_ELEMENTS = 1 << 24
# The formats' own lengths are u32. This leaves room for the headers of stored blocks.
MAX_RECORD_BYTES = (1 << 32) - (1 << 20)
# For compressed `go` and `elasticdl` chunks, which are inflated whole.
MAX_INFLATED_BYTES = 1 << 30
MAX_LINE_BYTES = 1 << 30
