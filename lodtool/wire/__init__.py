"""Byte layouts. Nothing here opens a file; any input parses or raises `DataError`."""
