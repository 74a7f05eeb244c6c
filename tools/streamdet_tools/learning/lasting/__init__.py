"""Learn lasting targets: their models, how episodes are named, and the recall to expect."""
