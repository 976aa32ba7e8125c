"""Traces that are kept: archives, sketches and the pytest plugin."""
