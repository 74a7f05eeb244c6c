"""Building a detector from recordings."""
