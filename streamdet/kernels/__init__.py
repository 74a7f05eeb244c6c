"""Compiled loops: arrays in, arrays out. No I/O, no validation, no model objects."""
