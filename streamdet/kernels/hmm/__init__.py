"""Kernels of hidden-filter HMMs. An AR model is the case of one state."""
