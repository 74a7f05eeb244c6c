"""Brief targets: block statistics, their density ratio over a window, and its peaks."""
