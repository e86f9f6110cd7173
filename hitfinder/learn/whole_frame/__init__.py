"""Training the whole-frame networks."""
