"""Training conditional KDEs: statistics, then bandwidths, then condensing."""
