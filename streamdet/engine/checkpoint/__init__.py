"""The state file: its contents, storage and schedule."""
