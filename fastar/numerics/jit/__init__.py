"""The layer over Numba: compile options, the disk cache, threads and explicit SIMD vectors."""
