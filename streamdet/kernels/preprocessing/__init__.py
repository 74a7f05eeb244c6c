"""Kernels of the transforms, and tests of sample validity."""
