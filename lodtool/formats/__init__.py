"""A reader and a sink for each file format, all over the same blocks of columns."""
