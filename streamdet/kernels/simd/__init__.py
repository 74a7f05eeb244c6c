"""Explicit SIMD vectors for numba."""
