"""Text descriptions, figures and HTML reports of models, detectors and detections."""
