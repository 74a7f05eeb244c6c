"""Learn brief targets. docs/detectors.md describes the method."""
