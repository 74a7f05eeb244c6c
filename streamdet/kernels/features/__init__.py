"""Kernels that turn samples and scores into feature values, which are NaN where undefined."""
