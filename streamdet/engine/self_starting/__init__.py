"""Self-starting detectors, which give each stream a detector for its own sample rate."""
