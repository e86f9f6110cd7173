"""What happens to a frame, whichever interface delivered it: calibration, verdict and retention."""
