"""Places, transfers between them, and the CUDA kernels."""
