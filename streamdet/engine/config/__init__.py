"""The types of the engine's settings."""
