"""Relate the timestamps of rows to a grid of samples."""
