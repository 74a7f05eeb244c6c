"""Compilation, the kernel cache, state records and call replay: all use of numba's internals."""
