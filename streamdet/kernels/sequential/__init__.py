"""Kernels of the sequential tests, which turn one feature into a statistic."""
