"""Runs: a supervisor and its workers, for a stream (`live`) or for files (`replay`)."""
