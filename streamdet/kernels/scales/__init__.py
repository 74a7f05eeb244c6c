"""The scale monitor: block statistics at geometrically spaced scales, against normal ones."""
