"""Fit operating modes: accepted and named states, stops and gates."""
