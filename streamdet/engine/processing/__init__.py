"""Each detector's streams, their state, and scoring them in batches."""
