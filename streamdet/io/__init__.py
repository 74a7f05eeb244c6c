"""Sample validation, batches, and the file container."""
