"""Timing each stage and the whole job, through every interface."""
