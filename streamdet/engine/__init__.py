"""The streaming engine: from sources, through detectors, to sinks."""
