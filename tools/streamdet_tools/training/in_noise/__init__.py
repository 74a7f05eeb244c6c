"""`fit_in_noise`: the model of a clean signal mixed into noise."""
