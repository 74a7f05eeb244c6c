"""Fixtures, reference implementations and servers that the tests share."""
