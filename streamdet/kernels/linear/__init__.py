"""Kernels of linear Gaussian regression."""
