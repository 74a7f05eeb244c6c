"""The episode tracker: from the statistics of all tests to starts, labels and ends."""
