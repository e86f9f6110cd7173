"""The simulator, training and evaluation."""
