"""Files: range reads, atomic outputs, the chunk index, spans of work and the worker pool."""
