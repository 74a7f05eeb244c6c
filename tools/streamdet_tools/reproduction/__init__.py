"""Reproduce the tables and figures of the two papers, and compare with the published values."""
