"""Self-calibration: learning the noise model, beam centre and bad pixels from the frames."""
