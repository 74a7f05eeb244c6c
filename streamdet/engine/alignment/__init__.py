"""Assigns each sample its index: reordering, timestamp filtering and channel joining."""
