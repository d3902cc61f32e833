"""A stand-in for a GPU: the shipped kernels on the host, behind a strict imitation of CuPy."""
