"""Run monitoring: metrics, logs, plots, the live page and the report."""
