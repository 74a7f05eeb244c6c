"""Delivers events to sinks."""
