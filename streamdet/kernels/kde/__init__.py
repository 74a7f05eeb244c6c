"""Kernels of conditional kernel density estimates."""
