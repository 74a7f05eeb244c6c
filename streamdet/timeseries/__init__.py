"""From a table of rows, in a file or a DataFrame, to named channels on one time axis."""
