"""Reads a source's payloads, and decodes them into validated messages."""
