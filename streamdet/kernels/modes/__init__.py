"""Operating modes: states of a stream that are accepted as normal, or that have a name."""
