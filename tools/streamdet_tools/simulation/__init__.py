"""Simulated signals with known properties."""
