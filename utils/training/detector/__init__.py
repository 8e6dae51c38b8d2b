"""The detector's trainer: a cascade of networks, each trained on the false positives of the earlier ones."""
