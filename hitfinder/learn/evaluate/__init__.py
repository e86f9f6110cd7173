"""Measuring a model on a user's frames: against labels, or by adding spots to misses."""
