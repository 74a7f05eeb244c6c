"""Event benchmarks: the alarms that default settings raise on public recordings.

docs/sensors.md gives the protocols. This package uses only streamdet's public API, so that it can
measure any version.
"""
