"""From samples to events: ordering, rules and the detector."""
