"""Training the default model on simulated frames."""
