"""A local page for labelling frames by keyboard."""
